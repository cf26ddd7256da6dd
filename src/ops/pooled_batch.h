#pragma once

#include "ops/packed_batch.h"

namespace dstrain::ops {

/// A `PackedBatch` for a head that looks at one row of each sequence: the last that has a target.
///
/// Its buffer goes on with a second `PackedBatch`, in which each of those rows is a sequence of one token,
/// whose id is the row's number. The head's layers run on that as on any batch, so their dropout too depends
/// on the sample and not on its row.
struct PooledBatch {
  static params::BatchShape pooled_shape(const params::BatchShape& shape);
  static std::int64_t buffer_size(const params::BatchShape& shape);
  /// `shape` is ragged. The first batch's kLabelIndices hold each row's place in the second.
  static void write(const params::BatchShape& shape, std::span<const PackedBatch::Sequence> sequences,
                    std::span<std::int32_t> buffer);
  /// The same pass, with the second batch as its inputs.
  static params::Pass pooled_pass(params::Pass pass);
};

}  // namespace dstrain::ops
