#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace dstrain::checkpoint {

/// A run's checkpoints folder. A checkpoint gets the name step-N by one rename, once all of it is on the
/// disk, and loses it by one rename before any of it is removed. So a crash at any point leaves only whole
/// checkpoints under that name. Whatever else is in the folder is left alone.
class Shelf {
 public:
  explicit Shelf(const fs::path& run) : folder_(run / "checkpoints") {}

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] fs::path path_of(std::int64_t step) const;
  /// Newest first. Throws InputError if the folder is there but cannot be read: that is not an empty one.
  [[nodiscard]] std::vector<std::int64_t> steps() const;

  /// Whether the run has published trained weights here. The record lies beside the folder, and outlasts it.
  [[nodiscard]] bool has_been_used() const;
  /// For a run that is meant to start again.
  void forget_use() const;

  /// Where the ranks of `launch` write a checkpoint. Stragglers from a dead job have another place.
  [[nodiscard]] fs::path draft_of(std::int64_t step, std::string_view launch) const;
  // These throw SystemError.
  void publish(std::int64_t step, std::string_view launch) const;
  /// Renames a checkpoint to `label`-step-N, where nothing looks for it and nothing rotates it away.
  void set_aside(std::int64_t step, std::string_view label) const;
  /// Makes it a draft again, for `remove_drafts`.
  void withdraw(std::int64_t step) const;

  /// Only while nothing is being written. A draft that will not go is tried again the next time.
  void remove_drafts() const;

 private:
  [[nodiscard]] fs::path record_of_use() const { return folder_.parent_path() / ".saved"; }

  fs::path folder_;
};

/// The newest checkpoint, if `folder` is a run or its checkpoints folder. For advice: it is not verified.
std::optional<fs::path> newest_checkpoint_in(const fs::path& folder);

struct Retention {
  std::int64_t keep_last = 1;  ///< 0: all.
  std::int64_t keep_every = 0;
  /// Checkpoints before this step have weights that went on to work. The newest of them stays, since later
  /// ones may yet turn out to be ruined.
  std::int64_t proven_before = 0;
};

/// Those of `steps`, which are newest first, that need not be kept.
std::vector<std::int64_t> expendable(std::span<const std::int64_t> steps, const Retention& retention);

}  // namespace dstrain::checkpoint
