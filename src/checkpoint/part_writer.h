#pragma once

#include <span>

#include "checkpoint/checksum.h"
#include "checkpoint/tensor_spec.h"

namespace dstrain::checkpoint {

/// Writes one rank's safetensors file from front to back, and sums it on the way. Throws SystemError naming
/// the file and the cause.
class PartWriter {
 public:
  PartWriter(const fs::path& path, std::span<const TensorSpec> tensors);

  /// The next elements, in the order of `tensors`.
  void write(std::span<const float> values);
  /// Waits for the disk. Every element must have been written.
  FileSum commit();

 private:
  void append(std::span<const std::byte> bytes);

  AtomicFile file_;
  Checksum checksum_;
  std::int64_t elements_left_ = 0;
};

}  // namespace dstrain::checkpoint
