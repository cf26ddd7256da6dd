#include "nn/linear.h"

#include <algorithm>

#include "base/error.h"
#include "ops/feed_forward.h"
#include "params/adapter.h"

namespace dstrain::nn {
namespace {

/// Counts an adapter's products on a traced x, and adds what they allocate to its layer's `allocations`.
void trace_adapter(const params::Adapter& adapter, const Value& x, Allocations& allocations) {
  Trace& trace = *x.trace;
  trace.count(*adapter.a, x.size.real_rows);
  trace.count(*adapter.b, x.size.real_rows);
  const bool drops = adapter.dropout > 0 && trace.conditions.training;
  const std::int64_t dropped = drops ? trace.bytes(x.size) : 0;
  const std::int64_t inner = trace.bytes({x.size.rows, adapter.inner_width()});
  const std::int64_t spread_values = adapter.has_plain_b() ? 0 : adapter.width * adapter.inner_width();
  allocations.keeps_input = allocations.keeps_input || !drops;
  allocations.keeps = dropped + inner + spread_values * trace.element_bytes;
  allocations.forward += allocations.keeps;
  allocations.backward += std::max(inner, spread_values * kFloatBytes);
}

bool fuses(const Mlp& mlp, const Value& x) {
  return x.trace == nullptr && !mlp.up.weight->adapter && !mlp.down.weight->adapter &&
         ops::can_fuse_feed_forward(x.tensor, mlp.form);
}

}  // namespace

Linear::Linear(const Scope& scope, std::int64_t in, std::int64_t out, const LinearOptions& options)
    : Linear(scope, in, std::vector<Part>{{"", out}}, options) {}

Linear::Linear(const Scope& scope, std::int64_t in, const std::vector<Part>& parts,
               const LinearOptions& options) {
  DS_ASSERT(parts.size() == 1 || !options.transposed);  // Tensors stack along their first dimension.
  std::vector<params::TensorSpec> weights;
  std::vector<params::TensorSpec> biases;
  for (const auto& [name, out] : parts) {
    const std::string prefix = name.empty() ? "" : name + ".";
    weights.push_back({prefix + "weight",
                       options.transposed ? std::vector{in, out} : std::vector{out, in},
                       {.deviation = options.deviation},
                       params::TensorSpec::Role::kMatrix});
    biases.push_back({prefix + "bias", {out}});
    width += out;
  }
  weight = scope.add(weights);
  if (options.has_bias) bias = scope.add(biases);
  weight->transposed = options.transposed;
}

Branch Linear::operator()(const Value& x) const {
  if (x.trace != nullptr)
    return {{x.trace->record({x.size.rows, width, x.size.real_rows}, trace(x)), bias}, x};
  const ops::Branch result = ops::linear(x.tensor, weight, x.pass);
  return {{x.with(result.out), bias}, x.with(result.input)};
}

Allocations Linear::trace(const Value& x) const {
  x.trace->count(*weight, x.size.real_rows);
  x.trace->projections.push_back(weight);
  Allocations allocations{.keeps_input = weight->trains(),
                          .forward = x.trace->bytes({x.size.rows, width}),
                          .backward = x.trace->bytes(x.size)};
  if (weight->adapter) trace_adapter(*weight->adapter, x, allocations);
  return allocations;
}

Value gelu(const Sum& x, kernels::Gelu form) {
  const Sum sum = x.with_only_bias();
  const Value& z = sum.x;
  if (z.trace == nullptr) return z.with(ops::bias_gelu(z.tensor, sum.bias, form));
  return z.trace->record(z.size, {.keeps_input = true});
}

Branch Mlp::operator()(const Value& x) const {
  if (fuses(*this, x)) {
    const ops::Branch result = ops::feed_forward(x.tensor, up, down);
    return {{x.with(result.out), down.bias}, x.with(result.input)};
  }
  const Branch wide = up(x);
  return down(gelu(wide, form)).from(wide.input);
}

Value Mlp::add_to(const Value& residual, const Value& x, const Dropout& dropout) const {
  if (dropout.rate() == 0 && fuses(*this, x))
    return x.with(ops::feed_forward(x.tensor, up, down, residual.tensor).out);
  return (residual + dropout((*this)(x))).compute();
}

Branch GatedMlp::operator()(const Value& x) const {
  const Branch wide = gate_and_up(x);
  const Value z = wide.compute();
  const Size half{z.size.rows, z.size.width / 2, z.size.real_rows};
  return down(z.trace != nullptr ? z.trace->record(half, {.keeps_input = true, .frees_input = true})
                                 : z.with(ops::swiglu(z.tensor)))
      .from(wide.input);
}

Embedding::Embedding(const std::vector<Table>& tables, std::int64_t width, float deviation) : width_(width) {
  for (const Table& table : tables) {
    const params::TensorSpec weight{
        "weight", {table.rows, width}, {.deviation = deviation}, params::TensorSpec::Role::kEmbedding};
    lookups_.push_back({table.scope.add({weight}), table.ids, table.padding_id, table.first_row});
  }
}

Sum Embedding::operator()(const Value& placeholder) const {
  if (Trace* trace = placeholder.trace)
    return {trace->record({placeholder.size.rows, width_, placeholder.size.real_rows}, {})};
  return {placeholder.with(ops::embed(placeholder.tensor, lookups_, ops::PackedBatch(*placeholder.pass)))};
}

}  // namespace dstrain::nn
