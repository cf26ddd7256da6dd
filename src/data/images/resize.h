#pragma once

#include <cstdint>
#include <span>

#include "data/images/picture.h"

namespace dstrain::data {

/// How an image of any size becomes the square that is stored of it. A model sees the centre of that square
/// in evaluation, and a random crop of it in training.
struct Resize {
  /// By Pillow's numbers.
  enum class Filter : std::uint8_t { kBilinear = 2, kBicubic = 3 };
  enum class Rule : std::uint8_t {
    kCentralSquare,  ///< Cuts out the central square, and scales that.
    /// Transformers' ConvNextImageProcessor, which its ResNets use. It scales the shorter edge to `side /
    /// crop_pct` and cuts out the centre, but from `kStretchedSide` on it stretches the whole image.
    kConvNext,
  };
  static constexpr int kStretchedSide = 384;
  static constexpr int kMinSide = 16;
  static constexpr int kMaxSide = 1024;

  Rule rule = Rule::kCentralSquare;
  int side = 32;  ///< Of what the model sees.
  double crop_pct = 1;
  Filter filter = Filter::kBilinear;

  [[nodiscard]] bool stretches() const { return rule == Rule::kConvNext && side >= kStretchedSide; }
  [[nodiscard]] int stored_side() const { return stretches() ? side : static_cast<int>(side / crop_pct); }
  [[nodiscard]] std::int64_t stored_bytes() const { return std::int64_t{3} * stored_side() * stored_side(); }

  bool operator==(const Resize&) const = default;
};

/// Writes the stored square as a red, a green and a blue plane, with the values that Pillow's `resize` gives.
/// It computes only that square, so a long thin image costs no more than another.
void resize_image(const Picture& picture, const Resize& resize, std::span<std::uint8_t> planes);

}  // namespace dstrain::data
