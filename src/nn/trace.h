#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "params/block.h"

/// Layers: each has its parameters, its forward pass, and the bytes and FLOPs that this costs.
///
/// A block is a function from `Value` to `Value` that calls layers. Given a tensor, the layers compute. Given
/// only a size, they record their costs in a `Trace`. So a model is written once for training, for the memory
/// plan and for the FLOP count.
namespace dstrain::nn {

class Trace;

/// The size of a matrix of activations. A pixel is a row.
struct Size {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  double real_rows = 0;  ///< The rows that count for FLOPs: those of `Extent`, with no padding.
};

/// What layers take and return: a tensor and its `pass`, or in a trace only a size.
struct Value {
  at::Tensor tensor;
  const params::Pass* pass = nullptr;

  Trace* trace = nullptr;
  Size size;
  int order = 0;  ///< Among the outputs of its block's operations, from 1. The block's input is 0.

  /// Another tensor of the same pass.
  [[nodiscard]] Value with(at::Tensor other) const { return {std::move(other), pass}; }
};

enum class Backend : std::uint8_t { kCpu, kGpu, kGpuWithoutFlashAttention };

/// What a micro-batch's memory depends on, besides the model.
struct Conditions {
  params::BatchShape shape;
  DType dtype = DType::kFloat32;
  Backend backend = Backend::kCpu;
  bool training = false;
};

/// What the FLOPs of a batch grow with. An image counts as one token.
struct Extent {
  double tokens = 0;
  double labels = 0;
  double pairs_of_tokens = 0;  ///< Within a sample.
};

/// What one block allocates for one micro-batch, in bytes. Its input belongs to the block before.
struct BlockFootprint {
  std::int64_t output = 0;
  std::int64_t kept = 0;             ///< From forward until backward, with the output.
  std::int64_t recompute_cache = 0;  ///< What is kept beside the output even under recomputation.
  std::int64_t peak = 0;       ///< At its fullest moment in either direction, with what it has kept by then.
  std::int64_t workspace = 0;  ///< An allowance for what a GPU's library takes beside `peak`.
  std::int64_t sent = 0;       ///< To other ranks in forward. Backward sends as much again.
  std::int64_t narrow = 0;  ///< Its operations' outputs that are at most half of its own, as in a bottleneck.
};

/// What one operation allocates, in bytes.
struct Allocations {
  /// Whether it keeps its input for backward. The previous operation's output stands for that input, since
  /// after a branch that output is held too.
  bool keeps_input = false;
  bool keeps_output = false;  ///< For backward, whether or not the next operation does.
  bool frees_input = false;   ///< Outside training, nothing holds on to the input afterwards.
  std::int64_t keeps = 0;     ///< For backward, beside its input and its output.
  std::int64_t forward = 0;   ///< The most that it has allocated at once, if that is more than its output.
  std::int64_t backward = 0;  ///< The same, beside what it kept and its output's gradient.
};

inline constexpr std::int64_t kFloatBytes = bytes_of(DType::kFloat32);

/// Adds up the costs of one block's operations.
class Trace {
 public:
  Trace(const Conditions& given_conditions, const Extent& given_extent)
      : conditions(given_conditions), extent(given_extent), element_bytes(bytes_of(conditions.dtype)) {}

  /// Records an operation, and returns its output.
  Value record(const Size& output, const Allocations& allocations) {
    const std::int64_t forward = std::max(allocations.forward, bytes(output));
    footprint.peak = std::max(footprint.peak, footprint.kept + footprint.output + forward);
    const bool is_input_kept =
        std::exchange(is_output_kept_, allocations.keeps_output) || allocations.keeps_input;
    if (conditions.training ? is_input_kept : !allocations.frees_input) footprint.kept += footprint.output;
    footprint.output = outputs_.emplace_back(bytes(output));
    if (conditions.training) footprint.kept += allocations.keeps;
    backward_peak_ = std::max(backward_peak_, footprint.kept + footprint.output + allocations.backward);
    return {.trace = this, .size = output, .order = static_cast<int>(outputs_.size())};
  }

  /// Counts a product of the forward pass. `frozen`: its second factor needs no gradient.
  void count(double multiply_adds, bool frozen = false) {
    forward_flops += 2 * multiply_adds;
    if (!frozen) wgrad_flops += 2 * multiply_adds;
  }
  /// Counts each tensor of `weight` as applied to `rows` vectors.
  void count(const params::Param& weight, double rows) {
    for (const params::TensorSpec& tensor : weight.tensors)
      count(static_cast<double>(tensor.count()) * rows, tensor.frozen);
  }

  /// The footprint, once all of the block's operations are recorded.
  [[nodiscard]] BlockFootprint finish() const {
    BlockFootprint whole = footprint;
    // Throughout backward the engine holds the block's output and that output's gradient.
    if (conditions.training) whole.peak = std::max(whole.peak, backward_peak_ + 2 * whole.output);
    whole.kept += whole.output;
    for (const std::int64_t output : outputs_) whole.narrow += 2 * output <= whole.output ? output : 0;
    return whole;
  }

  [[nodiscard]] bool on_cpu() const { return conditions.backend == Backend::kCpu; }
  [[nodiscard]] bool is_fp32() const { return element_bytes == kFloatBytes; }
  [[nodiscard]] std::int64_t bytes(const Size& size) const { return size.rows * size.width * element_bytes; }

  Conditions conditions;
  Extent extent;
  std::int64_t element_bytes;
  BlockFootprint footprint;  ///< So far.
  double forward_flops = 0;
  double wgrad_flops = 0;  ///< Of the gradients of each product's second factor, unless that is frozen.
  std::vector<const params::Param*> projections;  ///< The weights that an adapter could be added to.

 private:
  std::vector<std::int64_t> outputs_;  ///< Of each operation so far.
  bool is_output_kept_ = false;
  std::int64_t backward_peak_ = 0;
};

}  // namespace dstrain::nn
