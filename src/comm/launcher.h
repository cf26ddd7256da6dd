#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace dstrain::comm {

/// What the environment says of the program that started this process. Read it before MPI starts, which may
/// set such variables itself.
class Launcher {
 public:
  Launcher();

  /// Whether this may be one of several processes that belong together.
  [[nodiscard]] bool may_have_peers() const { return may_have_peers_; }
  /// Whether MPI is sure to find them. It is not in a shell that `srun --pty` started, which has all of a
  /// step's variables, nor under a launcher that speaks another protocol than PMIx.
  [[nodiscard]] bool serves_mpi() const { return serves_mpi_; }

  /// Throws InputError if MPI found another number of ranks than were started. Each process would then train
  /// the whole job alone.
  void check_world_size(int ranks) const;

 private:
  struct Count {
    const char* variable;
    std::int64_t processes;
    const char* advice;
  };

  bool may_have_peers_ = false;
  bool serves_mpi_ = false;
  std::optional<Count> count_;
};

}  // namespace dstrain::comm
