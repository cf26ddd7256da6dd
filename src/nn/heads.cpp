#include "nn/heads.h"

#include <algorithm>

#include "ops/differentiable.h"
#include "ops/gemm.h"
#include "ops/images.h"

namespace dstrain::nn {
namespace {

/// A number of classes that suits the tiles of a GPU's matrix products.
constexpr std::int64_t kVocabularyMultiple = 64;

void pad_classes(const Linear& output, std::int64_t multiple) {
  output.weight->row_multiple = multiple;
  if (output.bias != nullptr) output.bias->row_multiple = multiple;
}

/// A head's last layer, which has an output for each class.
Linear class_layer(const Scope& scope, std::int64_t width, std::int64_t classes,
                   const LinearOptions& options) {
  const Linear output(scope, width, classes, options);
  pad_classes(output, kernels::kPack);
  for (const params::Param* param : {output.weight, output.bias}) {
    if (param != nullptr) scope.network().class_tensors.insert(param->tensors.front().name);
  }
  return output;
}

Value trace_cross_entropy(const Value& x, const Linear& output) {
  Trace& trace = *x.trace;
  const auto [rows, width, real_rows] = x.size;
  trace.count(*output.weight, real_rows);
  const bool training = trace.conditions.training;
  const std::int64_t classes = kernels::round_up(output.width, output.weight->row_multiple);
  const std::int64_t chunk =
      training ? rows : std::min({rows, ops::kLogitRowsAtOnce, ops::rows_in_chunk(classes)});
  const std::int64_t logits = trace.bytes({chunk, classes});
  return trace.record(
      {}, {.keeps_input = true, .keeps = logits, .forward = logits, .backward = trace.bytes(x.size)});
}

Value trace_deferred_cross_entropy(const Value& x, const Linear& output) {
  Trace& trace = *x.trace;
  trace.count(*output.weight, x.size.real_rows);
  const std::int64_t classes = kernels::round_up(output.width, output.weight->row_multiple);
  const std::int64_t logits = trace.bytes({std::min(x.size.rows, ops::rows_in_chunk(classes)), classes});
  return trace.record({}, {.keeps_input = true, .backward = logits + trace.bytes(x.size)});
}

/// Whether x is in training, in a batch that lists its rows with a target.
bool trains_on_listed_rows(const Value& x) {
  if (x.trace != nullptr) return x.trace->conditions.training && x.trace->conditions.shape.label_rows > 0;
  return x.pass->training && x.pass->shape.label_rows > 0;
}

/// The rows of x that have a target.
Value labelled_rows(const Value& x) {
  if (x.trace != nullptr) {
    const Size out{x.trace->conditions.shape.label_rows, x.size.width, x.trace->extent.labels};
    return x.trace->record(out, {.backward = x.trace->bytes(x.size)});
  }
  const ops::PackedBatch batch(*x.pass);
  const auto forward = [&]() -> ops::Result {
    return {{ops::gather_rows(x.tensor, batch.label_rows(), batch.shape().label_rows)},
            [=](const ops::Tensors& grads) -> ops::Tensors {
              return {ops::gather_rows(grads[0], batch.field(ops::PackedBatch::kLabelIndices),
                                       batch.shape().rows)};
            }};
  };
  return x.with(ops::differentiable({x.tensor}, forward).front());
}

}  // namespace

Forward token_head(const Scope& scope, HeadRows rows, const Forward& transform, const Linear& output) {
  pad_classes(output, kVocabularyMultiple);
  scope.network().token_logits = [=](const at::Tensor& x) {
    return ops::linear_forward(transform({x}).tensor, *output.weight, output.bias);
  };
  return [=](const Value& x) {
    const bool is_listed = rows == HeadRows::kLabelled || trains_on_listed_rows(x);
    const Value y = transform(is_listed ? labelled_rows(x) : x);
    if (x.trace != nullptr) return trace_cross_entropy(y, output);
    const ops::PackedBatch batch(*x.pass);
    const std::int32_t* targets = is_listed ? batch.label_targets() : batch.field(ops::PackedBatch::kTargets);
    return x.with(ops::cross_entropy(y.tensor, output, targets));
  };
}

Forward chunked_token_head(const Scope& scope, const Forward& transform, const Linear& output) {
  const Forward of_all = token_head(scope, HeadRows::kAll, transform, output);
  scope.network().defers_losses = true;
  return [=](const Value& x) {
    // What a task scores has a loss for every row.
    if (!(x.trace != nullptr ? x.trace->conditions.training : x.pass->training)) return of_all(x);
    const bool is_listed = trains_on_listed_rows(x);
    const Value y = transform(is_listed ? labelled_rows(x) : x);
    if (x.trace != nullptr) return trace_deferred_cross_entropy(y, output);
    const ops::PackedBatch batch(*x.pass);
    const std::int32_t* targets = is_listed ? batch.label_targets() : batch.field(ops::PackedBatch::kTargets);
    return x.with(ops::deferred_cross_entropy(y.tensor, output, targets));
  };
}

Forward span_head(const Scope& scope, std::int64_t width) {
  return [output = Linear(scope, width, 2)](const Value& x) {
    if (x.trace != nullptr) {
      x.trace->count(*output.weight, x.size.real_rows);
      return x.trace->record({}, {.keeps_input = true, .backward = x.trace->bytes(x.size)});
    }
    return x.with(x.pass->training ? ops::span_losses(x.tensor, output, ops::PackedBatch(*x.pass))
                                   : ops::span_logits(x.tensor, output));
  };
}

Forward image_head(const Scope& scope, std::int64_t channels, std::int64_t classes) {
  const Linear output = class_layer(scope, channels, classes, {.deviation = 0.01F});
  return [=](const Value& x) {
    if (x.trace != nullptr) {
      const Size pooled{x.trace->conditions.shape.rows, x.size.width, x.trace->extent.tokens};
      return trace_cross_entropy(x.trace->record(pooled, {.backward = x.trace->bytes(x.size)}), output);
    }
    const at::Tensor pooled = x.tensor.mean({1, 2});
    return x.with(x.pass->training ? ops::cross_entropy(pooled, output, ops::ImageBatch(*x.pass).labels())
                                   : ops::linear_forward(pooled, *output.weight, output.bias));
  };
}

}  // namespace dstrain::nn
