#pragma once

#include "kernels/launch.h"

/// Max-pooling of channels-last maps over 3 x 3 pixels, with a stride of 2 and a padding of 1.
namespace dstrain::kernels {

/// The shape of the input, [images, side, side, channels].
struct PooledMaps {
  DType dtype;
  std::int64_t images;
  int side;
  int channels;

  [[nodiscard]] constexpr int out_side() const { return (side + 1) / 2; }
};

/// Of equal values the first wins, and a NaN always does, as in PyTorch.
struct MaxPoolForward {
  PooledMaps maps;
  const void* x;
  void* out;
  /// If given, receives for each output which of its window's nine pixels won. Backward reads that in place
  /// of x, which is 8 or 16 times as large.
  std::uint8_t* winners;
};
DS_KERNEL(MaxPoolForward);

/// Each pixel sums over the up to four windows that it is in, so there are no atomics.
struct MaxPoolBackward {
  PooledMaps maps;
  const std::uint8_t* winners;
  const void* grad;  ///< The output's gradient.
  /// If given, a second part of that gradient. It counts where the bits of any `added_mask` are set.
  const void* added;
  const std::uint8_t* added_mask;
  void* x_grad;
};
DS_KERNEL(MaxPoolBackward);

}  // namespace dstrain::kernels
