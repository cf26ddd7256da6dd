#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/splits/data_file.h"

namespace dstrain::data {

/// Labelled colour images of 32 x 32 pixels, in memory.
struct Images {
  static constexpr int kSide = 32;
  static constexpr int kBytes = 3 * kSide * kSide;  ///< A red, a green and a blue plane.

  struct Source {
    std::string name;
    std::int64_t count = 0;
  };

  std::vector<std::uint8_t> pixels;  ///< [images, kBytes]
  std::vector<std::uint8_t> labels;
  std::vector<Source> sources;           ///< In the order of their images.
  std::vector<std::string> class_names;  ///< By label.

  [[nodiscard]] std::int64_t size() const { return std::ssize(labels); }
  /// Such as "data_batch_2.bin record 17". Records are counted from 1.
  [[nodiscard]] std::string name_of(std::int64_t index) const;
  [[nodiscard]] std::uint64_t fingerprint() const;
};

/// A folder, or the subfolder that an archive unpacks into, gives CIFAR-10's data_batch_*.bin and
/// test_batch.bin, or if it has none, CIFAR-100's train.bin and test.bin.
extern const DataFormat kCifarFormat;

/// Whether `source` is a folder with such files.
bool holds_cifar(const fs::path& source);

/// Reads at least one image from files in the binary format of CIFAR-10 or of CIFAR-100, which may be gzip.
/// CIFAR-100's classes are the fine ones, named by the fine_label_names.txt beside it. No files give
/// synthetic noisy stripes, whose colour and direction are the class. Throws InputError.
Images read_cifar(std::span<const DataFile> files, Split split, std::optional<std::int64_t> max_images);

}  // namespace dstrain::data
