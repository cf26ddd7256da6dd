#pragma once

#include <cstdint>
#include <span>

#include "base/error.h"
#include "comm/tensors.h"
#include "params/block.h"

namespace dstrain::ops {

/// A micro-batch of images, as an int32 buffer of labels and of indices into the data set. If that is not on
/// the device, the images' bytes follow. Rows beyond the last real image are fillers, whose activations and
/// gradients are zero throughout.
class ImageBatch {
 public:
  struct Image {
    std::int32_t index = -1;  ///< In its data set, which `Pass::data` is if there is any.
    std::int32_t label = -1;
  };

  /// `image_bytes` is 0 for images that are on the device.
  static std::int64_t buffer_size(const params::BatchShape& shape, std::int64_t image_bytes = 0) {
    return 2 * shape.rows + 1 + kernels::divide_up(shape.rows * image_bytes, sizeof(std::int32_t));
  }
  /// Where the image of `row` goes.
  static std::span<std::uint8_t> pixels_in(std::span<std::int32_t> buffer, const params::BatchShape& shape,
                                           std::int64_t row, std::int64_t image_bytes) {
    DS_ASSERT(row < shape.rows && std::ssize(buffer) >= buffer_size(shape, image_bytes));
    return {reinterpret_cast<std::uint8_t*>(&buffer[buffer_size(shape)]) + row * image_bytes,
            static_cast<std::size_t>(image_bytes)};
  }
  static void write(const params::BatchShape& shape, std::span<const Image> images,
                    std::span<std::int32_t> buffer) {
    DS_ASSERT(std::ssize(images) <= shape.rows && std::ssize(buffer) >= buffer_size(shape));
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      const Image image = row < std::ssize(images) ? images[row] : Image{};
      buffer[row] = image.label;
      buffer[shape.rows + row] = image.index;
    }
    buffer[2 * shape.rows] = static_cast<std::int32_t>(images.size());
  }

  explicit ImageBatch(const params::Pass& pass)
      : buffer_(data_of<std::int32_t>(pass.inputs)), rows_(pass.shape.rows) {}

  // On the device.
  [[nodiscard]] const std::int32_t* labels() const { return buffer_; }
  [[nodiscard]] const std::int32_t* indices() const { return buffer_ + rows_; }
  [[nodiscard]] const std::int32_t* real_count() const { return buffer_ + 2 * rows_; }
  [[nodiscard]] const std::uint8_t* pixels() const {
    return reinterpret_cast<const std::uint8_t*>(real_count() + 1);
  }

 private:
  const std::int32_t* buffer_;
  std::int64_t rows_;
};

}  // namespace dstrain::ops
