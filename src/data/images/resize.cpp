// Resampling as Pillow does it: one direction at a time, each rounded to bytes, with a filter that widens
// as the image shrinks and weights in fixed point.

#include "data/images/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace dstrain::data {
namespace {

constexpr int kWeightBits = 22;

/// Along one axis, `length` pixels from `begin` are scaled to `scaled`, and those from `first` on are stored.
struct Axis {
  std::int64_t begin;
  std::int64_t length;
  std::int64_t scaled;
  std::int64_t first;
};

Axis axis_of(std::int64_t length, std::int64_t shorter, const Resize& resize) {
  const std::int64_t stored = resize.stored_side();
  if (resize.rule == Resize::Rule::kCentralSquare) return {(length - shorter) / 2, shorter, stored, 0};
  if (resize.stretches()) return {0, length, stored, 0};
  const std::int64_t scaled = stored * length / shorter;
  // Rounded so that the centre of the stored square is the centre of the whole.
  return {0, length, scaled, (scaled - resize.side) / 2 - (stored - resize.side) / 2};
}

/// The triangle, or Keys' cubic with a = -0.5.
double weight_at(Resize::Filter filter, double distance) {
  const double x = std::abs(distance);
  if (filter == Resize::Filter::kBilinear) return std::max(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/// The weights of the consecutive pixels that make one pixel.
struct Taps {
  std::int64_t first;
  std::vector<std::int32_t> weights;

  /// Filters the pixels that lie `stride` bytes apart from `pixel` on.
  [[nodiscard]] std::array<std::uint8_t, Picture::kChannels> apply(const std::uint8_t* pixel,
                                                                   std::int64_t stride) const {
    std::array<std::int32_t, Picture::kChannels> sums{};
    for (const std::int32_t weight : weights) {
      for (int i = 0; i < Picture::kChannels; ++i) sums[i] += weight * pixel[i];
      pixel += stride;
    }
    std::array<std::uint8_t, Picture::kChannels> rounded{};
    for (int i = 0; i < Picture::kChannels; ++i)
      rounded[i] = std::clamp((sums[i] + (1 << (kWeightBits - 1))) >> kWeightBits, 0, 255);
    return rounded;
  }
};

std::vector<Taps> taps_along(const Axis& axis, const Resize& resize) {
  const double ratio = static_cast<double>(axis.length) / static_cast<double>(axis.scaled);
  const double widening = std::max(ratio, 1.0);
  const double reach = (resize.filter == Resize::Filter::kBilinear ? 1 : 2) * widening;
  std::vector<Taps> all;
  for (std::int64_t pixel = axis.first; pixel < axis.first + resize.stored_side(); ++pixel) {
    const double centre = (static_cast<double>(pixel) + 0.5) * ratio;
    const std::int64_t first = std::max<std::int64_t>(std::llround(centre - reach), 0);
    const std::int64_t end = std::min<std::int64_t>(std::llround(centre + reach), axis.length);
    std::vector<double> weights;
    double sum = 0;
    for (std::int64_t source = first; source < end; ++source) {
      const double distance = (static_cast<double>(source) - centre + 0.5) * (1 / widening);
      sum += weights.emplace_back(weight_at(resize.filter, distance));
    }
    Taps& taps = all.emplace_back(Taps{axis.begin + first});
    for (const double weight : weights)
      taps.weights.push_back(static_cast<std::int32_t>(std::lround(weight / sum * (1 << kWeightBits))));
  }
  return all;
}

enum class Direction : std::uint8_t { kAcross, kDown };

/// Scales `picture` in one direction, in which it lacks the first `lacked` pixels of the image. In the other
/// it keeps `count` pixels from `first` on.
Picture scale(const Picture& picture, Direction direction, const std::vector<Taps>& taps, std::int64_t lacked,
              std::int64_t first, std::int64_t count) {
  const bool is_down = direction == Direction::kDown;
  Picture scaled{is_down ? count : std::ssize(taps), is_down ? std::ssize(taps) : count};
  scaled.pixels.resize(scaled.offset_of(scaled.height));
  const std::int64_t stride = is_down ? picture.offset_of(1) : Picture::kChannels;
  for (std::int64_t row = 0; row < scaled.height; ++row) {
    for (std::int64_t column = 0; column < scaled.width; ++column) {
      const Taps& own = taps[is_down ? row : column];
      const std::int64_t start = is_down ? picture.offset_of(own.first - lacked, first + column)
                                         : picture.offset_of(first + row, own.first - lacked);
      std::ranges::copy(own.apply(&picture.pixels[start], stride),
                        &scaled.pixels[scaled.offset_of(row, column)]);
    }
  }
  return scaled;
}

}  // namespace

void resize_image(const Picture& picture, const Resize& resize, std::span<std::uint8_t> planes) {
  DS_ASSERT(std::ssize(planes) == resize.stored_bytes());
  const std::int64_t side = resize.stored_side();
  const std::int64_t shorter = std::min(picture.width, picture.height);
  const Axis across = axis_of(picture.width, shorter, resize);
  const Axis down = axis_of(picture.height, shorter, resize);
  // Pillow 13 goes down first where that loses over twice as many pixels. The order changes the rounding.
  const bool down_first =
      down.length - down.scaled > 2 * std::max<std::int64_t>(across.length - across.scaled, 0);
  const std::vector<Taps> early = taps_along(down_first ? down : across, resize);
  const std::vector<Taps> late = taps_along(down_first ? across : down, resize);

  using enum Direction;
  const std::int64_t first = late.front().first;
  const std::int64_t count = late.back().first + std::ssize(late.back().weights) - first;
  const Picture half = scale(picture, down_first ? kDown : kAcross, early, 0, first, count);
  const Picture square = scale(half, down_first ? kAcross : kDown, late, first, 0, side);
  for (std::int64_t pixel = 0; pixel < side * side; ++pixel) {
    for (int colour = 0; colour < 3; ++colour)
      planes[colour * side * side + pixel] = square.pixels[pixel * Picture::kChannels + colour];
  }
}

}  // namespace dstrain::data
