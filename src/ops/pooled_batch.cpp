#include "ops/pooled_batch.h"

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace dstrain::ops {
namespace {

std::int64_t pooled_offset(const params::BatchShape& shape) {
  return kernels::round_up(PackedBatch::buffer_size(shape), 4);
}

}  // namespace

params::BatchShape PooledBatch::pooled_shape(const params::BatchShape& shape) {
  const std::int64_t rows = kernels::round_up(shape.samples, kernels::kPack);
  return {.rows = rows, .samples = rows, .length = 1};
}

std::int64_t PooledBatch::buffer_size(const params::BatchShape& shape) {
  return pooled_offset(shape) + PackedBatch::buffer_size(pooled_shape(shape));
}

void PooledBatch::write(const params::BatchShape& shape, std::span<const PackedBatch::Sequence> sequences,
                        std::span<std::int32_t> buffer) {
  DS_ASSERT(shape.ragged && shape.label_rows == 0);
  PackedBatch::write(shape, sequences, buffer);
  const std::span places = buffer.subspan(PackedBatch::kLabelIndices * shape.rows, shape.rows);
  std::ranges::fill(places, -1);
  std::vector<std::int32_t> rows(sequences.size());
  std::vector<PackedBatch::Sequence> pooled;
  for (std::size_t first_row = 0; const PackedBatch::Sequence& sequence : sequences) {
    DS_ASSERT(!sequence.targets.empty());
    std::int32_t& row = rows[pooled.size()];
    row = static_cast<std::int32_t>(first_row + sequence.targets.size() - 1);
    places[row] = static_cast<std::int32_t>(pooled.size());
    pooled.push_back({.tokens = {&row, 1}, .sample = sequence.sample, .targets = sequence.targets.last(1)});
    first_row += sequence.tokens.size();
  }
  PackedBatch::write(pooled_shape(shape), pooled, buffer.subspan(pooled_offset(shape)));
}

params::Pass PooledBatch::pooled_pass(params::Pass pass) {
  pass.inputs = pass.inputs.slice(0, pooled_offset(pass.shape));
  pass.shape = pooled_shape(pass.shape);
  return pass;
}

}  // namespace dstrain::ops
