#include "ops/layers.h"

#include "base/error.h"
#include "kernels/add_norm.h"
#include "kernels/cross_entropy.h"
#include "kernels/embedding.h"
#include "kernels/rows.h"
#include "kernels/span_head.h"
#include "ops/arguments.h"
#include "ops/column_sums.h"
#include "ops/differentiable.h"
#include "ops/gemm.h"

namespace dstrain::ops {
namespace {

Tensors add_norm_backward(const AddNorm& parts, bool has_residual, const at::Tensor& sum,
                          const at::Tensor& statistics, const Tensors& grads) {
  const at::Tensor& sum_grad = grads.front();
  const at::Tensor out_grad = grads.size() > 1 ? grads.back() : at::Tensor();
  const at::Tensor& given = out_grad.defined() ? out_grad : sum_grad;
  // Without a norm the sum's gradient is complete as it comes, and without dropout it is x's too.
  const at::Tensor whole_grad = out_grad.defined() ? at::empty_like(given) : sum_grad;
  const bool drops = parts.dropout.threshold != 0;
  const at::Tensor x_grad = drops ? at::empty_like(given) : whole_grad;
  const int width = width_of(given);
  const kernels::Strips strips =
      out_grad.defined()
          ? sum_columns(given, kernels::Cover::kWholeRows,
                        {{parts.norm.weight, width}, {parts.norm.bias, width}, {parts.bias, width}})
          : sum_columns(given, kernels::Cover::kTiles, {{parts.bias, width}});
  if (out_grad.defined() || drops || strips.pitch > 0) {
    kernels::launch(stream_of(given), kernels::AddNormBackward{.dtype = dtype_of(given),
                                                               .width = width,
                                                               .out_grad = data_of(out_grad),
                                                               .sum_grad = data_of(sum_grad),
                                                               .sum = data_of(sum),
                                                               .statistics = data_of<float>(statistics),
                                                               .norm_weight = value_of(parts.norm.weight),
                                                               .dropout = parts.dropout,
                                                               .out_dropout = parts.out_dropout,
                                                               .residual_grad = data_of(whole_grad),
                                                               .x_grad = drops ? data_of(x_grad) : nullptr,
                                                               .strips = strips,
                                                               .centres = parts.norm.centres});
  }
  return has_residual ? Tensors{x_grad, whole_grad} : Tensors{x_grad};
}

void add_to_table(const Lookup& lookup, const PackedBatch& batch, const at::Tensor& grad) {
  if (!lookup.table->grad.defined()) return;
  lookup.table->prepare_to_add();
  const at::Tensor carries =
      floats_like(grad, {kernels::divide_up(grad.size(0), kernels::EmbeddingBackward::kRun), grad.size(1)});
  kernels::launch(stream_of(grad), kernels::EmbeddingBackward{
                                       .dtype = dtype_of(grad),
                                       .rows = grad.size(0),
                                       .width = width_of(grad),
                                       .out_grad = data_of(grad),
                                       .ids = batch.field(lookup.ids),
                                       .rows_by_id = batch.rows_sorted_by(lookup.ids),
                                       .carries = data_of<float>(carries),
                                       .table_grad = buffer_of(lookup.table->grad.slice(0, lookup.first_row)),
                                       .padding_id = lookup.padding_id});
}

/// Writes the losses of the rows of x. Returns the logits, or if it `differentiates` their scaled gradient.
at::Tensor score_rows(const at::Tensor& x, const Linear& head, const std::int32_t* targets, float* losses,
                      bool differentiates) {
  at::Tensor logits = linear_forward(x, *head.weight, head.bias);
  kernels::launch(stream_of(x), kernels::CrossEntropy{
                                    .dtype = dtype_of(x),
                                    .rows = logits.size(0),
                                    .classes = static_cast<int>(head.weight->tensors.front().shape.front()),
                                    .pitch = width_of(logits),
                                    .logits = data_of(logits),
                                    .targets = targets,
                                    .losses = losses,
                                    .differentiates = differentiates});
  return logits;
}

/// What turns the result of `score_rows` into the gradient of the logits.
at::Tensor logits_factor(const at::Tensor& losses_grad) {
  return losses_grad.narrow(0, 0, 1) / kernels::CrossEntropy::kGradientScale;
}

/// Issues `dgrad`, the product of the logits' gradient with the weight, and adds to the head's gradients.
at::Tensor head_backward(const at::Tensor& x, const Linear& head, Product dgrad, const at::Tensor& factor) {
  dgrad.factor = factor;
  if (head.bias != nullptr && head.bias->grad.defined()) {
    multiply_into(head.bias->grad.view({1, -1}), at::ones({1, x.size(0)}, x.options()), dgrad.a,
                  head.bias->gradient_out().add, factor);
  }
  return linear_backward(*head.weight, x, dgrad);
}

}  // namespace

Normed add_norm(const at::Tensor& x, const AddNorm& parts) {
  const bool has_residual = parts.residual.defined();
  const bool has_norm = parts.norm.weight != nullptr;
  const bool adds = has_residual || parts.bias != nullptr || parts.dropout.threshold != 0;
  const Tensors outputs =
      differentiable(has_residual ? Tensors{x, parts.residual} : Tensors{x}, [&]() -> Result {
        const at::Tensor sum = adds ? at::empty_like(x) : x;
        const at::Tensor out = has_norm ? at::empty_like(x) : at::Tensor();
        const at::Tensor statistics = has_norm ? floats_like(x, {x.size(0), 2}) : at::Tensor();
        kernels::launch(stream_of(x), kernels::AddNormForward{.dtype = dtype_of(x),
                                                              .rows = x.size(0),
                                                              .width = width_of(x),
                                                              .x = data_of(x),
                                                              .bias = value_of(parts.bias),
                                                              .residual = data_of(parts.residual),
                                                              .dropout = parts.dropout,
                                                              .sum = adds ? data_of(sum) : nullptr,
                                                              .norm_weight = value_of(parts.norm.weight),
                                                              .norm_bias = value_of(parts.norm.bias),
                                                              .eps = parts.norm.eps,
                                                              .out_dropout = parts.out_dropout,
                                                              .out = data_of(out),
                                                              .statistics = data_of<float>(statistics),
                                                              .centres = parts.norm.centres});
        AddNorm saved = parts;
        saved.residual.reset();
        return {has_norm ? Tensors{sum, out} : Tensors{sum}, [=](const Tensors& grads) {
                  return add_norm_backward(saved, has_residual, sum, statistics, grads);
                }};
      });
  return {outputs.front(), has_norm ? outputs.back() : at::Tensor()};
}

at::Tensor embed(const at::Tensor& placeholder, const std::vector<Lookup>& lookups,
                 const PackedBatch& batch) {
  DS_ASSERT(lookups.size() <= kernels::kMaxEmbeddingTables);
  const auto forward = [&]() -> Result {
    const at::Tensor& table = lookups.front().table->value;
    const at::Tensor out = at::empty({batch.shape().rows, table.size(1)}, table.options());
    kernels::EmbeddingForward kernel{
        .dtype = dtype_of(out), .rows = out.size(0), .width = width_of(out), .out = data_of(out)};
    for (std::size_t i = 0; i < lookups.size(); ++i) {
      kernel.lookups[i] = {data_of(lookups[i].table->value[lookups[i].first_row]),
                           batch.field(lookups[i].ids)};
    }
    kernels::launch(stream_of(out), kernel);
    return {{out}, [=](const Tensors& grads) {
              for (const Lookup& lookup : lookups) add_to_table(lookup, batch, grads[0]);
              return Tensors(1);
            }};
  };
  return differentiable({placeholder}, forward).front();
}

at::Tensor gather_rows(const at::Tensor& source, const std::int32_t* index, std::int64_t rows) {
  at::Tensor out = at::empty({rows, source.size(1)}, source.options());
  kernels::launch(stream_of(out),
                  kernels::GatherRows{dtype_of(out), rows, width_of(out), data_of(source),
                                      static_cast<std::int32_t>(source.size(0)), index, data_of(out)});
  return out;
}

at::Tensor cross_entropy(const at::Tensor& x, const Linear& head, const std::int32_t* targets) {
  const auto forward = [&]() -> Result {
    const std::int64_t step =
        x.requires_grad() ? x.size(0) : std::min(kLogitRowsAtOnce, rows_in_chunk(head.weight->value.size(0)));
    const at::Tensor losses = floats_like(x, {x.size(0)});
    at::Tensor logits;
    for (std::int64_t first = 0; const at::Tensor& part : x.detach().split(step)) {
      logits.reset();
      logits = score_rows(part, head, targets + first, data_of<float>(losses) + first, x.requires_grad());
      first += step;
    }
    return {{losses}, [=](const Tensors& grads) -> Tensors {
              return {head_backward(x, head, dgrad_product(logits, *head.weight), logits_factor(grads[0]))};
            }};
  };
  return differentiable({x}, forward).front();
}

// Each chunk reads the weight twice and adds to its gradient, which fewer rows would not repay.
std::int64_t rows_in_chunk(std::int64_t classes) {
  constexpr std::int64_t kLogitsInChunk = std::int64_t{1} << 27U;
  constexpr std::int64_t kRowMultiple = 512;
  return std::max<std::int64_t>(1, kLogitsInChunk / classes / kRowMultiple) * kRowMultiple;
}

at::Tensor deferred_cross_entropy(const at::Tensor& x, const Linear& head, const std::int32_t* targets) {
  const auto forward = [&]() -> Result {
    const at::Tensor losses = floats_like(x, {x.size(0)}).zero_();
    return {{losses}, [=](const Tensors& grads) -> Tensors {
              const std::int64_t step = rows_in_chunk(head.weight->value.size(0));
              const at::Tensor factor = logits_factor(grads[0]);
              const at::Tensor x_grad = at::empty_like(x);
              for (std::int64_t first = 0; const at::Tensor& part : x.detach().split(step)) {
                const at::Tensor logits_grad = score_rows(
                    part, head, targets + first, data_of<float>(losses) + first, /*differentiates=*/true);
                head_backward(
                    part, head,
                    {.out = x_grad.slice(0, first, first + step), .a = logits_grad, .b = head.weight->value},
                    factor);
                first += step;
              }
              return {x_grad};
            }};
  };
  return differentiable({x}, forward).front();
}

at::Tensor span_logits(const at::Tensor& x, const Linear& head) {
  at::Tensor logits = floats_like(x, {2, x.size(0)});
  kernels::launch(stream_of(x), kernels::SpanLogitsForward{dtype_of(x), x.size(0), width_of(x), data_of(x),
                                                           value_of(head.weight), value_of(head.bias),
                                                           data_of<float>(logits)});
  return logits;
}

at::Tensor span_losses(const at::Tensor& x, const Linear& head, const PackedBatch& batch) {
  const auto forward = [&]() -> Result {
    const at::Tensor logits = span_logits(x, head);
    const at::Tensor losses = floats_like(x, {batch.sequence_count()});
    kernels::launch(stream_of(x), kernels::SpanLoss{x.size(0), batch.sequence_count(),
                                                    data_of<std::int32_t>(batch.starts()), batch.labels(),
                                                    data_of<float>(logits), data_of<float>(losses)});
    return {{losses}, [=](const Tensors& grads) -> Tensors {
              const at::Tensor x_grad = at::empty_like(x);
              const kernels::Strips strips = sum_columns(
                  x, kernels::Cover::kTiles, {{head.weight, 2 * width_of(x)}, {head.bias, kernels::kPack}});
              kernels::launch(stream_of(x), kernels::SpanLogitsBackward{.dtype = dtype_of(x),
                                                                        .width = width_of(x),
                                                                        .x = data_of(x),
                                                                        .weight = value_of(head.weight),
                                                                        .logits_grad = data_of<float>(logits),
                                                                        .factor = data_of<float>(grads[0]),
                                                                        .x_grad = data_of(x_grad),
                                                                        .strips = strips});
              return {x_grad};
            }};
  };
  return differentiable({x}, forward).front();
}

}  // namespace dstrain::ops
