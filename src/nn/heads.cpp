#include "nn/heads.h"

#include <algorithm>

#include "ops/differentiable.h"
#include "ops/gemm.h"
#include "ops/images.h"
#include "ops/pooled_batch.h"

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

/// The `count` rows of x that `rows` lists. The batch's kLabelIndices give each row's place among them.
at::Tensor listed_rows(const Value& x, const std::int32_t* rows, std::int64_t count) {
  const ops::PackedBatch batch(*x.pass);
  const auto forward = [&]() -> ops::Result {
    return {{ops::gather_rows(x.tensor, rows, count)}, [=](const ops::Tensors& grads) -> ops::Tensors {
              return {ops::gather_rows(grads[0], batch.field(ops::PackedBatch::kLabelIndices),
                                       batch.shape().rows)};
            }};
  };
  return ops::differentiable({x.tensor}, forward).front();
}

Value trace_listed_rows(const Value& x, std::int64_t count) {
  return x.trace->record({count, x.size.width, x.trace->extent.labels}, {.backward = x.trace->bytes(x.size)});
}

/// The rows of x that have a target.
Value labelled_rows(const Value& x) {
  if (x.trace != nullptr) return trace_listed_rows(x, x.trace->conditions.shape.label_rows);
  return x.with(listed_rows(x, ops::PackedBatch(*x.pass).label_rows(), x.pass->shape.label_rows));
}

/// In training the loss of each row's target, and otherwise its logits.
at::Tensor classify_rows(const Value& x, const Linear& output) {
  if (!x.pass->training) return ops::linear_forward(x.tensor, *output.weight, output.bias);
  return ops::cross_entropy(x.tensor, output, ops::PackedBatch(*x.pass).field(ops::PackedBatch::kTargets));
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

Forward token_class_head(const Scope& scope, std::int64_t width, std::int64_t classes) {
  return [output = class_layer(scope, width, classes, {})](const Value& x) {
    return x.trace != nullptr ? trace_cross_entropy(x, output) : x.with(classify_rows(x, output));
  };
}

Forward text_class_head(const Scope& scope, std::int64_t width, std::int64_t classes,
                        const Forward& transform, const LinearOptions& options) {
  return [=, output = class_layer(scope, width, classes, options)](const Value& x) {
    if (x.trace != nullptr) {
      const std::int64_t count = ops::PooledBatch::pooled_shape(x.trace->conditions.shape).rows;
      return trace_cross_entropy(transform(trace_listed_rows(x, count)), output);
    }
    const params::Pass pass = ops::PooledBatch::pooled_pass(*x.pass);
    const std::int32_t* rows = ops::PackedBatch(pass).field(ops::PackedBatch::kTokens);
    return x.with(classify_rows(transform({listed_rows(x, rows, pass.shape.rows), &pass}), output));
  };
}

Activation::Activation(const Scope& scope, Kind kind) : kind_(kind) {
  if (kind == kRelu) scope.network().is_smooth = false;
}

Value Activation::operator()(const Sum& x) const {
  const Value z = x.compute();
  if (z.trace != nullptr)
    return z.trace->record(z.size,
                           {.keeps_output = true, .frees_input = true, .backward = z.trace->bytes(z.size)});
  return z.with(kind_ == kTanh ? z.tensor.tanh() : z.tensor.relu());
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
