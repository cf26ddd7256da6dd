#pragma once

#include "nn/linear.h"

/// The layers that end a model. In training each returns fp32 losses, and otherwise what its task scores.
namespace dstrain::nn {

/// Which rows a head computes. Where few have a target, as in masked-language modelling, the rest are best
/// left out. In training they always are, if the batch lists the others.
enum class HeadRows : std::uint8_t { kAll, kLabelled };

/// Predicts tokens: the cross-entropy of output(transform(x)) with each row's target, in and out of training.
/// It sets `Network::token_logits`. `transform` must treat each row alone, and have no dropout.
Forward token_head(const Scope& scope, HeadRows rows, const Forward& transform, const Linear& output);

/// The same for a large vocabulary: the logits exist a chunk at a time, and only for the rows with a target
/// if the batch lists those. It sets `Network::defers_losses`.
Forward chunked_token_head(const Scope& scope, const Forward& transform, const Linear& output);

/// Finds where an answer starts and ends. Outside training it returns the [2, rows] logits.
Forward span_head(const Scope& scope, std::int64_t width);

/// Classifies each row. Outside training it returns the [rows, padded classes] logits.
Forward token_class_head(const Scope& scope, std::int64_t width, std::int64_t classes);

/// Classifies each sequence of an `ops::PooledBatch` by transform(its pooled row). Outside training it
/// returns the [padded samples, padded classes] logits.
Forward text_class_head(const Scope& scope, std::int64_t width, std::int64_t classes,
                        const Forward& transform, const LinearOptions& options = {});

/// Tanh or ReLU. It is not fused with anything, and is meant for the few rows of a head.
class Activation {
 public:
  enum Kind : std::uint8_t { kTanh, kRelu };

  Activation(const Scope& scope, Kind kind);

  [[nodiscard]] Value operator()(const Sum& x) const;

 private:
  Kind kind_;
};

/// Classifies each image by the mean of its pixels. Outside training it returns the [images, padded classes]
/// logits.
Forward image_head(const Scope& scope, std::int64_t channels, std::int64_t classes);

}  // namespace dstrain::nn
