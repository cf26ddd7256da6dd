#pragma once

#include "base/json_file.h"
#include "tokenizer/token.h"

namespace dstrain::tokenizer {

/// The "post_processor" of tokenizer.json: the tokens that go around the texts of a sample.
struct PostProcessor {
  /// Throws InputError, naming any step that is not implemented.
  static PostProcessor read(const JsonNode& description);
  /// [CLS] A [SEP] B [SEP]
  static PostProcessor bert(std::int32_t cls, std::int32_t sep);
  /// <s> A </s> </s> B </s>
  static PostProcessor roberta(std::int32_t cls, std::int32_t sep);

  Template single;
  Template pair;
};

}  // namespace dstrain::tokenizer
