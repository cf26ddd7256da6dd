#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

namespace dstrain::checkpoint {

/// Whether `folder` has a checkpoint's manifest, and no weights as Transformers writes them.
bool is_checkpoint(const fs::path& folder);

/// A checkpoint as whole tensors by name, however many ranks wrote it. It opens only the parts that it is
/// asked for. Everything throws InputError, naming the file at fault. For one thread at a time.
class Reader {
 public:
  /// Reads the manifest alone.
  explicit Reader(fs::path folder);

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// Null if there is none.
  [[nodiscard]] const SavedTensor* find(std::string_view tensor) const;
  /// The files that belong beside the weights in a model's folder.
  [[nodiscard]] std::vector<std::string> model_files() const;

  /// Checks files against the manifest, byte by byte. Ranks that share the work each give their `index` among
  /// `count`, and between them check every file once.
  void verify(std::int64_t index = 0, std::int64_t count = 1) const;
  /// The part of `verify` that takes no time: all but the safetensors files.
  void verify_small_files() const;

  /// Consecutive elements of a tensor that it has, or of one of that tensor's moments. Each of DiLoCo's
  /// workers has moments of its own, in its own parts.
  void read(std::string_view moment, std::string_view tensor, std::int64_t first_element,
            std::span<float> values, std::int64_t worker = 0) const;
  /// Whether one part has the tensor `key`, which must then be flat and this long.
  [[nodiscard]] bool has_extra(std::int64_t part, const std::string& key, std::int64_t count) const;
  void read_extra(std::int64_t part, const std::string& key, std::int64_t first_element,
                  std::span<float> values) const {
    open_part(part).read(key, first_element, values);
  }
  /// Closes the parts, since an open one keeps its disk space once it is removed. Reading opens them again.
  void close_parts() const { parts_.clear(); }

 private:
  [[nodiscard]] std::vector<std::string> small_files() const;
  [[nodiscard]] const SafetensorsReader& open_part(std::int64_t part) const;
  void verify_file(const std::string& name) const;
  void verify_slices(std::int64_t part) const;

  fs::path folder_;
  Manifest manifest_;
  std::map<std::string, std::size_t, std::less<>> tensor_index_;
  mutable std::map<std::int64_t, SafetensorsReader> parts_;
};

}  // namespace dstrain::checkpoint
