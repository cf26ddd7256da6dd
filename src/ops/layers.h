#pragma once

#include "ops/projections.h"

/// The differentiable operations that the layers of src/nn run. Activations are [rows, width] in the model's
/// type. Backward writes each parameter's gradient straight into `Param::grad`. Any bias may be null, but for
/// the span head's.
namespace dstrain::ops {

struct Norm {
  Param* weight = nullptr;
  Param* bias = nullptr;
  float eps = 0;
  bool centres = true;  ///< False for RMSNorm.
};

/// sum = residual + dropout(x + bias);  normed = out_dropout(norm(sum)). Whatever is not given is left out.
struct AddNorm {
  Param* bias = nullptr;
  kernels::Dropout dropout;
  at::Tensor residual;
  Norm norm;
  kernels::Dropout out_dropout;
};
struct Normed {
  at::Tensor sum;
  at::Tensor normed;  ///< Undefined without a norm.
};
Normed add_norm(const at::Tensor& x, const AddNorm& parts);

struct Lookup {
  Param* table;
  PackedBatch::Field ids;        ///< kTokens, kPositions or kTypes.
  std::int32_t padding_id = -1;  ///< An id whose row gets no gradient.
  std::int32_t first_row = 0;    ///< That of the id 0.
};

/// The sum of a row from each table. `placeholder` is the first block's input.
at::Tensor embed(const at::Tensor& placeholder, const std::vector<Lookup>& lookups, const PackedBatch& batch);

/// Row i is row `index[i]` of `source`, modulo its rows, or zeros where that is negative. Not differentiable.
at::Tensor gather_rows(const at::Tensor& source, const std::int32_t* index, std::int64_t rows);

/// How many rows' logits `cross_entropy` computes at once, which bounds the memory of evaluation. Training
/// takes all the rows, since it keeps their logits anyway.
inline constexpr std::int64_t kLogitRowsAtOnce = 1024;

/// fp32 [rows]: each row's cross-entropy over the classes of `head`, whose rows are padded to a multiple of 8
/// or more, and 0 where its target is negative. Their gradients must all be equal. `targets` is on the
/// device.
///
/// The logits exist only in the model's type, and their gradient takes their place.
at::Tensor cross_entropy(const at::Tensor& x, const Linear& head, const std::int32_t* targets);

/// How many rows' logits `deferred_cross_entropy` holds at once.
std::int64_t rows_in_chunk(std::int64_t classes);

/// The same for training, in the memory of one chunk of logits. The losses are 0 until backward, which knows
/// their gradient, and so is done with a chunk as soon as it has computed it.
at::Tensor deferred_cross_entropy(const at::Tensor& x, const Linear& head, const std::int32_t* targets);

/// fp32 [2, rows]: each token's logits for starting and for ending the answer. Not differentiable.
at::Tensor span_logits(const at::Tensor& x, const Linear& head);

/// fp32 [sequences]: the cross-entropy of each sequence's labelled span. Their gradients must all be equal.
at::Tensor span_losses(const at::Tensor& x, const Linear& head, const PackedBatch& batch);

}  // namespace dstrain::ops
