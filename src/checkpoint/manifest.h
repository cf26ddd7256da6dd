#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checksum.h"
#include "checkpoint/tensor_entry.h"

/// A checkpoint's manifest.json: the run's state, where each tensor lies, and each file's checksum.
/// docs/checkpoints.md has the format.
namespace dstrain::checkpoint {

inline constexpr std::string_view kFormatName = "dstrain checkpoint";
inline constexpr std::int64_t kFormatVersion = 1;
inline constexpr std::string_view kManifestFile = "manifest.json";
inline constexpr std::string_view kRunConfigFile = "config.resolved.json";

/// The safetensors file that rank number `part` writes.
std::string part_file(std::int64_t part);

// The names of the tensors in a part.
/// An empty `moment` stands for the master weights. Those are in the parts of DiLoCo's first `worker` alone.
std::string key_of(std::string_view moment, std::string_view tensor, std::int64_t worker = 0);
/// An optimizer's other state, of which each rank has its own or all have the same.
std::string key_of_extra(std::string_view name, bool per_rank);

/// Consecutive elements of a tensor that lie in one part.
struct Slice {
  std::int64_t part = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;

  bool operator==(const Slice&) const = default;
};

/// How a tensor is spread over the parts: `head` elements in `first_part`, and `each` more in every
/// `part_step`th part after it. Being a rule and not a list, it is no longer for a thousand ranks than for
/// two.
struct Cut {
  std::int64_t first_part = 0;
  std::int64_t part_step = 1;
  std::int64_t head = 1;
  std::int64_t each = 1;

  bool operator==(const Cut&) const = default;
};

struct SavedTensor {
  std::string name;
  Shape shape;
  bool has_moments = false;  ///< Frozen tensors and statistics have none.
  Cut cut;

  [[nodiscard]] Slice slice_with(std::int64_t element) const;
  [[nodiscard]] std::optional<Slice> slice_in(std::int64_t part) const;
  /// The tensor's own if the slice is all of it, and otherwise flat.
  [[nodiscard]] Shape shape_of(const Slice& slice) const;

  bool operator==(const SavedTensor&) const = default;
};

/// All that a run carries from step to step, apart from tensors. The samples and the masks of a step follow
/// from its number, and the rate from the count of updates.
struct RunState {
  std::int64_t step = 0;
  std::int64_t updates = 0;
  std::int64_t inherited_updates = 0;  ///< Those that the moments had seen before this run.
  std::int64_t samples = 0;
  std::int64_t tokens = 0;
  // The counters of the loss scaler and of the divergence check.
  std::int64_t clean_in_a_row = 0;
  std::int64_t skipped_in_a_row = 0;
  std::int64_t bad_losses_in_a_row = 0;
  std::int64_t hysteresis_left = 0;
  double loss_scale = 1;
  double highest_lr = 0;  ///< Among the updates applied.
  /// Whether a 1-bit optimizer has begun to compress, and so has stopped updating the variance.
  bool frozen_variance = false;
  double first_loss = 0;               ///< The first that was finite; 0 if that is not known.
  std::int64_t blown_up_in_a_row = 0;  ///< Steps whose loss was far above that one.
  std::vector<RunState> workers;       ///< The counters of each of DiLoCo's, if it has several.

  bool operator==(const RunState&) const = default;
};

struct Manifest {
  RunState state;
  std::uint64_t data_fingerprint = 0;
  std::int64_t ranks = 1;  ///< And so parts.
  std::int64_t ep_size = 1;
  std::int64_t group_size = 0;  ///< Of hybrid sharding. 0 without it.
  std::string optimizer;        ///< Whose moments they are.
  std::vector<std::string> moments;
  std::vector<SavedTensor> tensors;                              ///< In the model's order.
  std::map<std::string, std::int64_t, std::less<>> extra_parts;  ///< Where each shared extra state is.
  std::map<std::string, FileSum> files;                          ///< All but the manifest.

  [[nodiscard]] std::int64_t worker_count() const {
    return std::max<std::int64_t>(1, std::ssize(state.workers));
  }
  [[nodiscard]] std::vector<TensorEntry> tensor_entries() const;
  bool operator==(const Manifest&) const = default;
};

std::string to_json(const Manifest& manifest);

/// Throws InputError if a checkpoint of this model on this many ranks could not be read back.
void refuse_oversized(const Manifest& manifest);

/// Reads the manifest in `folder`. Checks its checksum, and that its numbers agree with each other, so that
/// no read goes out of bounds. Throws InputError naming the file.
Manifest read_manifest(const fs::path& folder);

/// Throws InputError if the checkpoint comes from a later release. That is not damage: going back to an older
/// checkpoint would throw work away.
void refuse_newer_format(const fs::path& folder);

}  // namespace dstrain::checkpoint
