#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "tokenizer/characters.h"
#include "tokenizer/pipeline.h"

namespace dstrain::tokenizer {
namespace {

AddedTokenFinder finder_of(const Pipeline& pipeline, bool normalized) {
  std::vector<AddedToken> tokens;
  for (AddedToken token : pipeline.added_tokens) {
    if (token.is_normalized != normalized || (token.is_special && pipeline.splits_special_tokens)) continue;
    if (normalized) token.content = pipeline.normalizer.apply(token.content);
    tokens.push_back(std::move(token));
  }
  return AddedTokenFinder(std::move(tokens));
}

bool is_inside_character(std::string_view text, std::size_t offset) {
  return offset < text.size() && (static_cast<unsigned char>(text[offset]) & 0xC0U) == 0x80U;
}

Ids ids_in(const std::vector<Token>& tokens) {
  Ids ids(tokens.size());
  std::ranges::transform(tokens, ids.begin(), &Token::id);
  return ids;
}

}  // namespace

struct Tokenizer::State {
  explicit State(Files read)
      : files(std::move(read)),
        steps(Pipeline::read(files)),
        raw_tokens(finder_of(steps, /*normalized=*/false)),
        normalized_tokens(finder_of(steps, /*normalized=*/true)) {
    for (const AddedToken& token : steps.added_tokens) added_by_id[token.id] = &token;
    id_count = std::max(steps.model->vocabulary().id_count(), steps.added_vocabulary.id_count());
    for (const Template* frame : {&steps.post_processor.single, &steps.post_processor.pair}) {
      for (const Ids* ids : {&frame->before, &frame->between, &frame->after}) {
        for (const std::int32_t id : *ids) id_count = std::max(id_count, id + 1);
      }
    }
  }

  /// The offsets may lie inside characters.
  [[nodiscard]] std::vector<Token> encode(const Piece& whole) const {
    DS_ASSERT(std::cmp_less(whole.text.size(), std::numeric_limits<std::int32_t>::max()));
    std::vector<Token> tokens;
    const TakePiece encode_word = [&](const Piece& word) {
      const std::size_t first = tokens.size();
      steps.model->encode(word.text, tokens);
      for (Token& token : std::span(tokens).subspan(first)) {
        const Span origin = word.origin(token.begin, token.end);
        token = {token.id, origin.begin, origin.end};
      }
    };
    const TakePiece split_words = [&](const Piece& piece) { steps.pre_tokenizer.split(piece, encode_word); };
    raw_tokens.split(whole, tokens, [&](const Piece& piece) {
      if (steps.normalizer.is_identity()) return normalized_tokens.split(piece, tokens, split_words);
      normalized_tokens.split(steps.normalizer.apply(piece).piece(), tokens, split_words);
    });
    return tokens;
  }

  /// Whether any text with these neighbours has the ids of its two halves.
  [[nodiscard]] bool can_cut(Neighbours cut) const {
    if (is_space(cut.before) || raw_tokens.may_reach(cut)) return false;
    const std::optional<Neighbours> normalized = steps.normalizer.across(cut);
    if (!normalized || normalized_tokens.may_reach(*normalized)) return false;
    const CutEffect effect = steps.pre_tokenizer.effect_at(*normalized);
    return effect.kind == CutEffect::Kind::kSplits ||
           (effect.kind == CutEffect::Kind::kSpans && steps.model->separates(effect.neighbours));
  }

  /// What the decoder is given for `id`. An added token is spelt as it is looked for.
  [[nodiscard]] std::string spelling_of(std::int32_t id) const {
    const auto added = added_by_id.find(id);
    if (added == added_by_id.end()) return std::string(steps.model->vocabulary().token_of(id));
    const AddedToken& token = *added->second;
    return token.is_normalized ? steps.normalizer.apply(token.content) : token.content;
  }

  Files files;
  Pipeline steps;
  AddedTokenFinder raw_tokens;
  AddedTokenFinder normalized_tokens;
  std::unordered_map<std::int32_t, const AddedToken*> added_by_id;
  std::int32_t id_count = 0;
};

Tokenizer::Tokenizer(Files files) : state_(std::make_shared<const State>(std::move(files))) {}

Tokenizer Tokenizer::load(const fs::path& folder) { return Tokenizer(Files(folder)); }

Tokenizer Tokenizer::of_files(Files::Contents contents, std::string_view source) {
  return Tokenizer(Files(source, std::move(contents)));
}

Tokenizer Tokenizer::with_settings(const nlohmann::json& settings) const {
  nlohmann::json all = state_->steps.config_additions;
  all.update(settings);
  return Tokenizer(state_->files.with_settings(all));
}

void Tokenizer::save(const fs::path& folder, std::int64_t positions) const {
  nlohmann::json settings = state_->steps.config_additions;
  if (!settings.empty() && !state_->files.has("tokenizer_config.json"))
    settings["model_max_length"] = positions;
  state_->files.with_settings(settings).save(folder);
}

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  std::vector<Token> tokens = state_->encode({text});
  for (Token& token : tokens) {
    while (token.begin > 0 && is_inside_character(text, token.begin)) --token.begin;
    while (is_inside_character(text, token.end)) ++token.end;
  }
  return tokens;
}

Ids Tokenizer::ids_of(std::string_view text) const { return ids_in(state_->encode({text})); }

std::size_t Tokenizer::last_cut(std::string_view text) const {
  std::optional<Neighbours> refused;  // A run of one character is asked about once.
  std::size_t cut = previous_code_point(text, text.size());
  for (; cut > 0; cut = previous_code_point(text, cut)) {
    const Neighbours neighbours{last_character_of(text.substr(0, cut)), first_character_of(text.substr(cut))};
    if (std::exchange(refused, neighbours) != neighbours && state_->can_cut(neighbours)) break;
  }
  return cut;
}

Ids Tokenizer::ids_after_cut(std::string_view text) const {
  // Metaspace knows the start of a text by the offset 0.
  return ids_in(state_->encode({.text = text, .offset = 1, .is_after_cut = true}));
}

const Template& Tokenizer::single_template() const { return state_->steps.post_processor.single; }

const Template& Tokenizer::pair_template() const { return state_->steps.post_processor.pair; }

std::int64_t Tokenizer::vocabulary_size() const { return state_->id_count; }

std::optional<std::int32_t> Tokenizer::id_of(std::string_view token) const {
  return state_->steps.id_of(token);
}

std::optional<std::int32_t> Tokenizer::id_of(Role role) const {
  const auto found = state_->steps.special_ids.find(role);
  return found == state_->steps.special_ids.end() ? std::nullopt : std::optional(found->second);
}

const std::map<std::string, std::string>& Tokenizer::named_tokens() const {
  return state_->steps.named_tokens;
}

bool Tokenizer::is_special(std::int32_t id) const {
  const auto added = state_->added_by_id.find(id);
  return added != state_->added_by_id.end() && added->second->is_special;
}

std::string_view Tokenizer::token_of(std::int32_t id) const {
  const std::string_view added = state_->steps.added_vocabulary.token_of(id);
  return added.empty() ? state_->steps.model->vocabulary().token_of(id) : added;
}

std::string Tokenizer::text_of(std::int32_t id) const {
  return state_->steps.decoder.decode_next(state_->spelling_of(id), state_->added_by_id.contains(id));
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids) const {
  std::vector<std::string> tokens;
  for (const std::int32_t id : ids) {
    if (std::string token = state_->spelling_of(id); !token.empty()) tokens.push_back(std::move(token));
  }
  return state_->steps.decoder.decode(std::move(tokens));
}

const std::string& Tokenizer::implied_class() const { return state_->steps.implied_class; }

const Files& Tokenizer::files() const { return state_->files; }

std::string Tokenizer::source() const { return state_->files.folder().string(); }

std::uint64_t Tokenizer::fingerprint() const {
  const Pipeline& steps = state_->steps;
  std::uint64_t added = 0;  // A sum, which no order changes.
  for (const AddedToken& token : steps.added_tokens) {
    added += hash_text(fmt::format("{} {} {} {} {} {} {}", token.id, token.is_normalized,
                                   token.is_single_word, token.strips_left, token.strips_right,
                                   token.is_special && steps.splits_special_tokens, token.content));
  }
  return hash_text(fmt::format("{} | {} | {} {} {}", steps.normalizer.describe(),
                               steps.pre_tokenizer.describe(), steps.model->fingerprint(),
                               steps.model->vocabulary().fingerprint(), added));
}

}  // namespace dstrain::tokenizer
