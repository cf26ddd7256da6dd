#pragma once

#include <cstdint>
#include <vector>

namespace dstrain::data {

/// A decoded image.
struct Picture {
  static constexpr int kChannels = 4;  ///< Red, green, blue and alpha.

  std::int64_t width = 0;
  std::int64_t height = 0;
  std::vector<std::uint8_t> pixels;  ///< [height, width, kChannels]

  [[nodiscard]] std::int64_t offset_of(std::int64_t row, std::int64_t column = 0) const {
    return (row * width + column) * kChannels;
  }
};

}  // namespace dstrain::data
