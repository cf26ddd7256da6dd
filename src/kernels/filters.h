#pragma once

#include "kernels/launch.h"

namespace dstrain::kernels {

/// Copies the filters of several convolutions, or their gradients, between the order of the parameters,
/// [outputs, inputs, taps], and the channels-last order that the libraries want, [outputs, taps, inputs].
struct TransposeFilters {
  struct Filters {
    const void* from = nullptr;
    GradientOut to;
    int outputs = 0;  ///< Zero in an entry that is not used.
    int inputs = 0;
    int taps = 0;  ///< 1 or 9.
  };
  static constexpr int kMostEntries = 4;

  DType dtype;  ///< Of each `from`.
  bool to_channels_last;
  Filters entries[kMostEntries];
};
DS_KERNEL(TransposeFilters);

}  // namespace dstrain::kernels
