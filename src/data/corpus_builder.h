#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/corpus_files.h"
#include "data/token_file.h"

namespace dstrain::data {

/// Raise it if ordinary text becomes other tokens. It is part of the data's fingerprint, so that would also
/// stop every earlier checkpoint from resuming.
constexpr int kCorpusVersion = 1;

/// What a corpus needs of a tokenizer.
struct Encoder {
  std::function<std::vector<std::int32_t>(std::string_view)> encode;
  std::function<std::size_t(std::string_view)> last_cut;
  std::int32_t separator = 0;
  std::int64_t vocabulary_size = 0;
  std::uint64_t fingerprint = 0;
};

/// Writes the first `max_tokens` tokens of `files`. This thread reads, and the other cores tokenise, in
/// memory that depends on their number alone. The result does not. Throws InputError.
CorpusFacts tokenise_files(std::span<const CorpusFile> files, Split split, const Encoder& encoder,
                           std::int64_t max_tokens, TokenWriter& writer);

/// The same for documents in memory.
CorpusFacts tokenise_texts(std::span<const std::string> documents, Split split, const Encoder& encoder,
                           std::int64_t max_tokens, TokenWriter& writer);

}  // namespace dstrain::data
