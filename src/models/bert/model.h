#pragma once

#include "models/bert/types.h"
#include "models/model.h"
#include "models/transformer_options.h"

namespace dstrain::models::bert {

enum class Head : std::uint8_t { kSpan, kMaskedLm, kTextClass, kTokenClass };

struct Options : TransformerOptions {
  Type type;
  Head head = Head::kSpan;
  std::int64_t vocabulary = 0;
  std::int64_t classes = 0;
  std::int64_t token_types = 2;  ///< 0 for a model without them.
  /// The row of the position embedding for a text's first token. RoBERTa's follows that of its padding.
  std::int32_t first_position = 0;
  double norm_eps = 1e-12;
  double attention_dropout = dropout;
  double head_dropout = 0;  ///< Before the head's last layer.
  kernels::Gelu gelu = kernels::Gelu::kExact;
  bool ties_embeddings = true;  ///< Whether a file's masked-language output layer is the word embedding.
  bool may_lack_pooler = true;  ///< False for the weights of a classifier, which has been trained with it.

  [[nodiscard]] bool is(const Type& other) const { return type.kind == other.kind; }
};

Model build(const Options& options);

}  // namespace dstrain::models::bert
