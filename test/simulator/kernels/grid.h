#pragma once

#include <cstddef>
#include <vector>

#include "simulator/device/work.h"
#include "simulator/kernels/host_kernel.h"

namespace dstrain::simulator {

/// One launch of one of dstrain's kernels, with a copy of its arguments. It runs on the device's thread.
class Grid {
 public:
  Grid(const HostKernel& kernel, Dim blocks, Dim threads, void* const* arguments);

  [[nodiscard]] std::int64_t block_count() const { return blocks_.count(); }
  /// Runs all blocks, the last first: a GPU promises no order, and authors think in the other one.
  [[nodiscard]] Accesses run() const;
  /// Estimates the bytes that it would move from a few of its blocks, whose writes are then undone.
  [[nodiscard]] std::int64_t sample_bytes() const;

 private:
  void load() const;
  void run_block(std::int64_t index) const;

  const HostKernel* kernel_;
  Dim blocks_;
  Dim threads_;
  std::vector<std::vector<std::byte>> arguments_;
};

}  // namespace dstrain::simulator
