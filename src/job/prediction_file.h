#pragma once

#include "base/files.h"
#include "checkpoint/checksum.h"

namespace dstrain::job {

/// The file of `predict --output`, which appears whole or not at all. It takes the place only of an empty
/// file, or of one that is as an earlier `predict` wrote it, unless told to `overwrite`. The user's cache has
/// the checksums of those, so that nothing is left beside them.
class PredictionFile {
 public:
  /// Throws InputError if `path` is the `input`, or a file that may not be replaced.
  PredictionFile(const fs::path& path, const fs::path& input, bool overwrite);

  void write(std::string_view lines);
  void commit();

 private:
  void refuse_users_file() const;
  [[nodiscard]] fs::path record() const;

  fs::path name_;
  fs::path target_;  ///< Where any link leads.
  bool overwrite_;
  AtomicFile file_;
  checkpoint::Checksum checksum_;
};

}  // namespace dstrain::job
