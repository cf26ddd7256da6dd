#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/cache/split_cache.h"
#include "data/chat/turns.h"
#include "data/table/table_reader.h"

namespace dstrain::data {

/// All that decides a split's samples, besides its files.
struct ChatSpec {
  Split split = Split::kTrain;
  const tokenizer::Tokenizer& tokenizer;
  const ChatTemplate& chat_template;
  const ChatOptions& options;
  std::int64_t max_chats = kNoLimit;
};

struct ChatStats {
  std::int64_t chats = 0;  ///< Read, with those that are left out.
  std::int64_t left_out = 0;
  RowPlace first_left_out;
  Replacements replacements;
};

struct ChatSample {
  std::int64_t first_token = 0;
  std::int32_t token_count = 0;
  std::int32_t label_count = 0;
  std::int64_t is_cut = 0;
  std::uint64_t group = 0;  ///< Chats that open alike are held out together.
  RowPlace place;
};

/// The tokenised chats of a split, which are read from their cache file as they are needed.
class ChatDataset {
 public:
  /// With no files they are sums, such as "What is 2 + 5?". Throws InputError, also if no chat has a label.
  ChatDataset(std::vector<DataFile> files, const ChatSpec& spec, const config::Data& options,
              const CacheRequest& request);

  /// The chats that data.eval_fraction leaves to `split`, or without it all. Throws InputError.
  [[nodiscard]] ChatDataset part(Split split, const config::Data& options) const;

  [[nodiscard]] std::span<const ChatSample> samples() const { return samples_; }
  [[nodiscard]] TokenizedChat read(std::int64_t index) const;
  /// "chats.jsonl:12".
  [[nodiscard]] std::string place_of(std::int64_t index) const;
  [[nodiscard]] const CacheStatus& cache() const { return tables_.status(); }
  /// A hash of the samples, wherever they were read from.
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  std::vector<DataFile> files_;
  SplitCache tables_;
  std::vector<ChatSample> samples_;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace dstrain::data
