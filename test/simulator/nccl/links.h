#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace dstrain::simulator {

/// One rank's end of the connections between the ranks of one ncclCommInitRank: a ring buffer in shared
/// memory for each direction of each pair. Communicators that are split off use the same ones, so ranks that
/// take two communicators in different orders are seen to disagree, as they would deadlock on GPUs.
class Links {
 public:
  struct Transfer {
    int peer;
    bool sends;
    std::byte* data;  ///< Null to compare the calls and move nothing.
    std::size_t bytes;
  };

  /// Waits for all ranks.
  Links(const std::string& name, int rank, int size);

  /// Makes the transfers, in order for each peer and direction. Each message names its `call` and its size,
  /// and its receiver fails if it expects another.
  void exchange(const std::string& call, std::span<const Transfer> transfers);
  /// Whether another rank is in an exchange that needs this one.
  [[nodiscard]] bool is_awaited() const;
  /// From now on, a rank that waits for this one fails.
  void leave();

 private:
  struct Member;
  struct Ring;
  class Lane;

  [[nodiscard]] Ring& ring(int from, int to) const;

  int rank_;
  int size_;
  Member* members_;
  Ring* rings_;
};

}  // namespace dstrain::simulator
