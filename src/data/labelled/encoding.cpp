#include "data/labelled/encoding.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"

namespace dstrain::data {
namespace {

using tokenizer::Ids;
using tokenizer::Role;

void extend(Ids& ids, std::span<const std::int32_t> more) { ids.insert(ids.end(), more.begin(), more.end()); }

/// Cuts the longer text until both fit or they are as long as each other, and then both. The longer keeps an
/// odd token, or else the second.
void cut_longest_first(Ids& first, Ids& second, std::size_t room) {
  Ids& shorter = first.size() > second.size() ? second : first;
  Ids& longer = first.size() > second.size() ? first : second;
  shorter.resize(std::min(shorter.size(), room / 2));
  longer.resize(room - shorter.size());
}

/// Words [first, end) of a sentence.
struct WordRange {
  std::size_t first = 0;
  std::size_t end = 0;
};

/// Adds words to `range` on the left and then on the right, while it has at most `most` tokens. `starts` has
/// the tokens before each word, and then all.
void widen(WordRange& range, std::span<const std::size_t> starts, std::size_t most, bool leftwards) {
  while (leftwards && range.first > 0 && starts[range.end] - starts[range.first - 1] <= most) --range.first;
  while (!leftwards && range.end + 1 < starts.size() && starts[range.end + 1] - starts[range.first] <= most)
    ++range.end;
}

}  // namespace

SampleEncoder::SampleEncoder(Kind kind, Tokenizer tokenizer, std::int64_t max_length)
    : kind_(kind),
      tokenizer_(std::move(tokenizer)),
      max_length_(max_length),
      single_(kind == Kind::kLastToken ? tokenizer_.single_template() : encoder_sample(tokenizer_)),
      pair_(kind == Kind::kLastToken ? tokenizer_.pair_template() : encoder_pair(tokenizer_)),
      filler_(tokenizer_.id_of(kind == Kind::kLastToken ? Role::kPad : Role::kUnknown).value_or(0)) {
  if (max_length_ < std::max(single_.size(), pair_.size()) + 2)
    throw InputError(
        "data.max_length is {}, which leaves no room beside the tokenizer's special tokens; raise it",
        max_length_);
}

std::vector<LabelledSample> SampleEncoder::encode(std::span<const std::string> texts) const {
  return kind_ == Kind::kWords ? encode_words(texts) : std::vector{encode_texts(texts)};
}

LabelledSample SampleEncoder::encode_texts(std::span<const std::string> texts) const {
  const bool is_pair = texts.size() > 1 && !texts[1].empty();
  const Template& frame = is_pair ? pair_ : single_;
  const auto room = static_cast<std::size_t>(max_length_ - frame.size());
  Ids first = tokenizer_.ids_of(texts[0]);
  Ids second = is_pair ? tokenizer_.ids_of(texts[1]) : Ids();
  LabelledSample sample{.ids = frame.before, .is_cut = first.size() + second.size() > room};
  if (sample.is_cut) cut_longest_first(first, second, room);
  Ids& ids = sample.ids;
  extend(ids, first);
  extend(ids, frame.between);
  const auto second_segment = static_cast<std::int32_t>(ids.size()) - frame.second_type_lead;
  extend(ids, second);
  extend(ids, frame.after);
  // Transformers takes these for padding. No earlier token sees them.
  while (kind_ == Kind::kLastToken && !ids.empty() && ids.back() == filler_) ids.pop_back();
  if (ids.empty()) ids.push_back(filler_);
  const auto count = static_cast<std::int32_t>(ids.size());
  sample.second_segment = frame.has_second_type ? second_segment : count;
  sample.rows = {kind_ == Kind::kLastToken ? count - 1 : 0};
  return sample;
}

// Where a sentence is split, an eighth of a sample on either side is context, and has no labels.
std::vector<LabelledSample> SampleEncoder::encode_words(std::span<const std::string> words) const {
  const auto room = static_cast<std::size_t>(max_length_ - single_.size());
  const std::size_t margin = room / 8;
  Ids ids;
  std::vector<std::size_t> starts = {0};
  for (const std::string& word : words) {
    const Ids own = tokenizer_.ids_of(" " + word);
    extend(ids, own.empty() ? std::span(&filler_, 1) : std::span(own).first(std::min(own.size(), room)));
    starts.push_back(ids.size());
  }
  std::vector<LabelledSample> samples;
  for (WordRange labelled; labelled.end < words.size();) {
    labelled = {labelled.end, labelled.end + 1};
    widen(labelled, starts, ids.size() <= room ? room : room - 2 * margin, /*leftwards=*/false);
    WordRange seen = labelled;
    widen(seen, starts, room - margin, /*leftwards=*/true);
    widen(seen, starts, room, /*leftwards=*/false);
    LabelledSample& sample =
        samples.emplace_back(LabelledSample{.ids = single_.before, .is_cut = ids.size() > room});
    for (std::size_t word = labelled.first; word < labelled.end; ++word)
      sample.rows.push_back(static_cast<std::int32_t>(sample.ids.size() + starts[word] - starts[seen.first]));
    extend(sample.ids, std::span(ids).subspan(starts[seen.first], starts[seen.end] - starts[seen.first]));
    extend(sample.ids, single_.after);
    sample.second_segment = static_cast<std::int32_t>(sample.ids.size());
  }
  return samples;
}

std::uint64_t SampleEncoder::fingerprint() const {
  return hash_text(fmt::format("{} {} {} {} {} {}", static_cast<int>(kind_), tokenizer_.fingerprint(),
                               max_length_, fingerprint_of(single_), fingerprint_of(pair_), filler_));
}

Tokenizer tokenizer_for(SampleEncoder::Kind kind, const Tokenizer& tokenizer) {
  if (kind == SampleEncoder::Kind::kWords && tokenizer.ids_of(" a") != tokenizer.ids_of("a"))
    return tokenizer.with_settings({{"add_prefix_space", true}});
  if (kind != SampleEncoder::Kind::kLastToken || tokenizer.named_tokens().contains("pad_token"))
    return tokenizer;
  const std::optional<std::int32_t> pad = tokenizer.id_of(Role::kPad);
  return tokenizer.with_settings(
      {{"pad_token",
        tokenizer.token_of(pad && tokenizer.is_special(*pad) ? *pad : end_of_text_id(tokenizer))}});
}

}  // namespace dstrain::data
