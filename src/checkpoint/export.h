#pragma once

#include "checkpoint/reader.h"

namespace dstrain::checkpoint {

/// One of these that another tokenizer left in a model's folder would be read with the model's own, or in
/// their place.
inline constexpr const char* kTokenizerFiles[] = {"tokenizer.json",
                                                  "tokenizer_config.json",
                                                  "special_tokens_map.json",
                                                  "added_tokens.json",
                                                  "vocab.txt",
                                                  "vocab.json",
                                                  "merges.txt"};

/// Writes the weights of a verified checkpoint, its config.json and its tokenizer into `folder`, as
/// Transformers reads them, holding a few megabytes at a time. Throws InputError rather than replace a file.
void export_model(const Reader& checkpoint, const fs::path& folder);

}  // namespace dstrain::checkpoint
