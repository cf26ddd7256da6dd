// Bpe's `load` and `save`: the files of a Hugging Face tokenizer folder.

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "data/bpe.h"
#include "data/bpe_tables.h"
#include "data/json_file.h"
#include "data/text_file.h"

namespace dstrain::data {
namespace {

constexpr std::int64_t kMaxFileBytes = std::int64_t{64} << 20U;
constexpr std::string_view kAdvice = "set data.tokenizer to a folder with GPT-2's vocab.json and merges.txt";

bool is_present(const fs::path& path) {
  // A broken link in the Hugging Face cache is to be reported, not passed over.
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

std::optional<JsonNode> read_json(const fs::path& path) {
  if (!is_present(path)) return std::nullopt;
  return JsonNode::parse(read_text_file(path, kMaxFileBytes), path.string(),
                         "it should be as Transformers saves it for a GPT-2 tokenizer");
}

[[noreturn]] void refuse(const JsonNode& setting, std::string_view value) {
  throw InputError(
      "{} is {}, so this is not GPT-2's kind of tokenizer, and dstrain would get its ids wrong; {}",
      setting.place(), value, kAdvice);
}

void require_flag(const JsonNode& parent, std::string_view key, bool needed) {
  if (const auto flag = parent.find(key); flag && flag->boolean() != needed)
    refuse(*flag, needed ? "false" : "true");
}

void require_text(const JsonNode& parent, std::string_view key, std::string_view needed) {
  if (const auto text = parent.find(key); text && text->text() != needed)
    refuse(*text, json_quote(text->text()));
}

/// Other models have a vocab.json and a merges.txt too, but cut or change the text in other ways first.
void check_pipeline(const JsonNode& root) {
  const JsonNode model = root.at("model");
  require_text(model, "type", "BPE");
  require_text(model, "continuing_subword_prefix", "");
  require_text(model, "end_of_word_suffix", "");
  require_flag(model, "ignore_merges", false);
  if (const auto normalizer = root.find("normalizer")) refuse(*normalizer, "set");
  const auto splitter = root.find("pre_tokenizer");
  if (!splitter) refuse(root, "without a pre_tokenizer");
  require_text(*splitter, "type", "ByteLevel");
  require_flag(*splitter, "add_prefix_space", false);
  require_flag(*splitter, "use_regex", true);
}

/// Gathers tokens and merges from the files, and checks that they belong together.
class RuleBook {
 public:
  explicit RuleBook(fs::path source) : source_(std::move(source)) {}

  void add_token(const std::string& token, std::int64_t id, const JsonNode& place) {
    if (token.empty()) throw InputError("{} is an empty token; {}", place.place(), kAdvice);
    if (const auto [known, added] = ids_.emplace(token, id); !added && known->second != id) {
      throw InputError("{} gives {} the id {}, but it already has the id {}; {}", place.place(),
                       json_quote(token), id, known->second, kAdvice);
    }
  }

  /// `entry` describes a token that Transformers matches before it splits the text into words.
  void add_literal(const JsonNode& entry, std::int64_t id) {
    for (const std::string_view key : {"lstrip", "rstrip", "single_word"}) require_flag(entry, key, false);
    const auto normalized = entry.find("normalized");
    add_literal(entry.at("content").text(), id, normalized && normalized->boolean() ? 1 : 0, entry);
  }

  void add_literal(const std::string& token, std::int64_t id, std::int32_t pass, const JsonNode& place) {
    add_token(token, id, place);
    passes_.emplace(static_cast<std::int32_t>(id), pass);
  }

  /// Ends the tokens. Merges follow.
  void number_tokens() {
    rules_.vocabulary.resize(ids_.size());
    for (const auto& [token, id] : ids_) {
      if (id < 0 || id >= std::ssize(ids_) || !rules_.vocabulary[id].empty()) {
        throw InputError("{}: {} has the id {}, but the ids must be 0 to {}, each once; {}", source_.string(),
                         json_quote(token), id, ids_.size() - 1, kAdvice);
      }
      rules_.vocabulary[id] = token;
    }
    for (int byte = 0; std::int32_t& id : rules_.byte_ids) id = required(spell_byte(byte++), "every byte");
    rules_.end_of_text = required(std::string(Bpe::kEndOfText), "the end of a text");
    passes_.emplace(rules_.end_of_text, 0);
    for (const auto& [id, pass] : passes_) rules_.literals.push_back({.id = id, .pass = pass});
  }

  /// `line` is two tokens and a space between. Returns false if they or their union are unknown.
  bool add_merge(std::string_view line) {
    const std::size_t space = line.find(' ');
    if (space == std::string_view::npos) return false;
    const std::string left(line.substr(0, space));
    const std::string right(line.substr(space + 1));
    const std::array found{ids_.find(left), ids_.find(right), ids_.find(left + right)};
    if (std::ranges::count(found, ids_.end()) != 0) return false;
    const auto id = [&](std::size_t i) { return static_cast<std::int32_t>(found.at(i)->second); };
    rules_.merges.push_back({.left = id(0), .right = id(1), .result = id(2)});
    return true;
  }

  /// A list of merges that is cut short would work, and give other ids.
  BpeRules finish(const fs::path& merges_source) && {
    std::vector<bool> reachable(rules_.vocabulary.size());
    for (const std::int32_t id : rules_.byte_ids) reachable[id] = true;
    for (const BpeRules::Literal literal : rules_.literals) reachable[literal.id] = true;
    for (const BpeRules::Merge& merge : rules_.merges) reachable[merge.result] = true;
    for (std::size_t id = 0; const std::string& token : rules_.vocabulary) {
      const bool marker = token.starts_with('<') || token.starts_with('[');
      if (reachable[id++] || marker) continue;
      throw InputError(
          "{} has {} merges, and none makes the token {}; it is cut short, or belongs to another "
          "vocabulary. Fetch it again",
          merges_source.string(), rules_.merges.size(), json_quote(token));
    }
    return std::move(rules_);
  }

 private:
  [[nodiscard]] std::int32_t required(const std::string& token, std::string_view purpose) const {
    if (const auto found = ids_.find(token); found != ids_.end())
      return static_cast<std::int32_t>(found->second);
    throw InputError(
        "{} lacks {}, so it is not a byte-level vocabulary like GPT-2's, with a token for {}; {}",
        source_.string(), json_quote(token), purpose, kAdvice);
  }

  fs::path source_;
  std::unordered_map<std::string, std::int64_t> ids_;
  std::unordered_map<std::int32_t, std::int32_t> passes_;  ///< Of the literals, by id.
  BpeRules rules_;
};

/// Each release of Transformers has kept them in another place.
void read_literals(const fs::path& folder, const std::optional<JsonNode>& whole,
                   const std::optional<JsonNode>& config, RuleBook& book) {
  if (const auto added = whole ? whole->find("added_tokens") : std::nullopt) {
    for (const JsonNode& entry : added->elements()) book.add_literal(entry, entry.at("id").integer());
  }
  if (const auto added = config ? config->find("added_tokens_decoder") : std::nullopt) {
    for (const auto& [id, entry] : added->members()) {
      book.add_literal(entry, JsonNode::parse(json_quote(id), entry.place(), std::string(kAdvice)).integer());
    }
  }
  if (const auto added = read_json(folder / "added_tokens.json")) {
    for (const auto& [token, id] : added->members()) book.add_literal(token, id.integer(), 1, id);
  }
}

[[noreturn]] void refuse_merge(std::string_view place, std::string_view line) {
  throw InputError(
      "{}: {} is not two tokens that make a third of the vocabulary; the merges are damaged, or "
      "belong to another vocabulary. Fetch the tokenizer again",
      place, json_quote(line.substr(0, 80)));
}

void read_merges_txt(const fs::path& path, RuleBook& book) {
  std::string text = read_text_file(path, kMaxFileBytes);
  mend_line_ends(text);
  for (std::size_t begin = 0, number = 1; begin < text.size(); ++number) {
    const std::size_t end = std::min(text.find('\n', begin), text.size());
    std::string_view line = std::string_view(text).substr(begin, end - begin);
    line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
    begin = end + 1;
    if (line.empty() || line.starts_with("#version")) continue;
    if (!book.add_merge(line)) refuse_merge(fmt::format("{}:{}", path.string(), number), line);
  }
}

/// tokenizer.json has a merge as ["a", "b"], and had it as "a b" in earlier releases.
std::string line_of(const JsonNode& merge, bool as_list) {
  if (!as_list) return merge.text();
  std::string line;
  for (const JsonNode& token : merge.elements()) line.append(line.empty() ? "" : " ").append(token.text());
  return line;
}

bool is_list(const JsonNode& node) try { return !node.elements().empty(); } catch (const InputError&) {
  return false;
}

void read_merge_list(const std::vector<JsonNode>& merges, RuleBook& book) {
  const bool as_lists = !merges.empty() && is_list(merges.front());
  for (const JsonNode& merge : merges) {
    if (const std::string line = line_of(merge, as_lists); !book.add_merge(line))
      refuse_merge(merge.place(), line);
  }
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  if (is_present(folder / "vocab.txt")) {
    throw InputError(
        "{} holds a WordPiece vocabulary (vocab.txt), which is BERT's kind, and GPT needs a "
        "byte-level BPE; {}",
        folder.string(), kAdvice);
  }
  if (is_present(folder / "tokenizer.model") || is_present(folder / "spiece.model")) {
    throw InputError("{} holds a SentencePiece model, and GPT needs a byte-level BPE; {}", folder.string(),
                     kAdvice);
  }
  throw InputError("there is no {}; {}",
                   (folder / (is_present(folder / "vocab.json") ? "merges.txt" : "vocab.json")).string(),
                   kAdvice);
}

}  // namespace

Bpe Bpe::load(const fs::path& folder) {
  const bool has_pair = is_present(folder / "vocab.json") && is_present(folder / "merges.txt");
  const auto whole = read_json(folder / "tokenizer.json");
  if (!has_pair && !whole) refuse_folder(folder);
  if (whole) check_pipeline(*whole);
  const auto config = read_json(folder / "tokenizer_config.json");
  if (config) require_flag(*config, "add_prefix_space", false);
  if (const auto name = config && !whole ? config->find("tokenizer_class") : std::nullopt) {
    if (!name->text().starts_with("GPT2Tokenizer")) refuse(*name, json_quote(name->text()));
  }

  const fs::path source = folder / (has_pair ? "vocab.json" : "tokenizer.json");
  RuleBook book(source);
  const JsonNode vocabulary = has_pair ? *read_json(source) : whole->at("model").at("vocab");
  for (const auto& [token, id] : vocabulary.members()) book.add_token(token, id.integer(), id);
  read_literals(folder, whole, config, book);
  book.number_tokens();
  if (has_pair) {
    read_merges_txt(folder / "merges.txt", book);
  } else {
    read_merge_list(whole->at("model").at("merges").elements(), book);
  }
  return Bpe(
      std::make_shared<const BpeTables>(std::move(book).finish(has_pair ? folder / "merges.txt" : source)));
}

void Bpe::save(const fs::path& folder, std::int64_t positions) const {
  const std::vector<std::string>& tokens = tables_->vocabulary;
  std::string vocabulary;
  for (std::size_t id = 0; id < tokens.size(); ++id) {
    vocabulary += fmt::format("{}{}: {}", id == 0 ? "" : ", ", json_quote(tokens[id]), id);
  }
  std::string merges = "#version: 0.2\n";
  for (const BpeRules::Merge& merge : tables_->merges) {
    merges += fmt::format("{} {}\n", tokens[merge.left], tokens[merge.right]);
  }
  std::string literals;
  for (const auto [id, pass] : tables_->literals) {
    literals += fmt::format(R"({}"{}": {{"content": {}, "normalized": {}, "special": {}}})",
                            literals.empty() ? "" : ", ", id, json_quote(tokens[id]), pass == 1,
                            id == tables_->end_of_text);
  }
  write_file_atomically(folder / "vocab.json", fmt::format("{{{}}}\n", vocabulary));
  write_file_atomically(folder / "merges.txt", merges);
  write_file_atomically(folder / "tokenizer_config.json",
                        fmt::format("{{\n"
                                    "  \"tokenizer_class\": \"GPT2Tokenizer\",\n"
                                    "  \"model_max_length\": {},\n"
                                    "  \"added_tokens_decoder\": {{{}}}\n"
                                    "}}\n",
                                    positions, literals));
}

}  // namespace dstrain::data
