#pragma once

#include "kernels/launch.h"

namespace dstrain::kernels {

/// From a stored image, which is a square of bytes for each colour, to what a network sees. Outside training
/// that is the stored image's centre.
struct ImageTransform {
  static constexpr int kColours = 3;

  /// What training takes of the stored image, at random.
  enum class Crop : std::uint8_t {
    kCentre,
    /// The centre, moved by up to an eighth of the side each way. What moves in has the mean colour.
    kShifted,
    /// A rectangle that has from 3/5 to all of the height, and is from 3/4 to 4/3 as wide as high, scaled
    /// bilinearly to the side.
    kResized,
  };

  int side;
  int stored_side;
  float mean[kColours];  ///< On a scale from 0 to 1.
  float deviation[kColours];
  Crop crop;
  bool mirrors;  ///< Every other image, in training.

  [[nodiscard]] constexpr std::int64_t stored_bytes() const {
    return std::int64_t{kColours} * stored_side * stored_side;
  }
};

/// Turns stored images into a network's input: channels last, normalised, and with the three colours padded
/// with zeros to `kPack` channels, which is what tensor cores need.
struct GatherImages {
  std::int64_t images;
  const std::uint8_t* data;  ///< [any, kColours, stored_side, stored_side]
  bool is_whole_set;         ///< Whether `indices` point into `data`. If not, it has just these images.
  /// [images], in their data set. A negative one is a filler, and gives zeros.
  const std::int32_t* indices;
  ImageTransform transform;
  /// Null for no augmentation, which is otherwise a function of (seed, step, index).
  const std::int64_t* step;
  std::uint64_t seed;
  Buffer out;  ///< [images, side, side, kPack]
};
DS_KERNEL(GatherImages);

}  // namespace dstrain::kernels
