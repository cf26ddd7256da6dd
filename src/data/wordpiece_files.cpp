// WordPiece's `load` and `save`: the files of a Hugging Face tokenizer folder.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "data/json_file.h"
#include "data/text_file.h"
#include "data/wordpiece.h"

namespace dstrain::data {
namespace {

constexpr std::int64_t kMaxFileBytes = std::int64_t{64} << 20U;

bool is_present(const fs::path& path) {
  // A broken link in the Hugging Face cache is to be reported, not passed over.
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

JsonNode read_json(const fs::path& path) {
  return JsonNode::parse(read_text_file(path, kMaxFileBytes), path.string(),
                         "it should be as Transformers saves it for a BERT tokenizer");
}

std::vector<std::string> read_vocab_txt(const fs::path& path) {
  std::string text = read_text_file(path, kMaxFileBytes);
  mend_line_ends(text);
  std::vector<std::string> vocabulary;
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find('\n', begin), text.size());
    std::string& token = vocabulary.emplace_back(text, begin, end - begin);
    token.erase(token.find_last_not_of(" \t\r") + 1);
    begin = end + 1;
  }
  while (!vocabulary.empty() && vocabulary.back().empty()) vocabulary.pop_back();
  return vocabulary;
}

/// `token` is an entry of a list of tokens that Transformers matches before WordPiece sees the text.
void warn_if_added(const JsonNode& token) {
  const std::string content = token.at("content").text();
  if (std::ranges::count(WordPiece::kSpecialTokens, content) != 0) return;
  log::warn("{} adds the token {}, which dstrain will split like any other text", token.place(),
            json_quote(content));
}

/// Transformers 5 saves this file and no vocab.txt.
std::vector<std::string> read_tokenizer_json(const fs::path& path) {
  const JsonNode root = read_json(path);
  const JsonNode model = root.at("model");
  if (const auto type = model.find("type"); type && type->text() != "WordPiece") {
    throw InputError(
        "{} is {}, and BERT needs \"WordPiece\"; set data.tokenizer to the model's own tokenizer",
        type->place(), json_quote(type->text()));
  }
  if (model.find("merges")) {  // Older files have no type.
    throw InputError(
        "{} holds a BPE tokenizer, which is GPT-2's kind, and BERT needs WordPiece; set data.tokenizer to "
        "the model's own tokenizer",
        path.string());
  }
  if (const auto added = root.find("added_tokens")) std::ranges::for_each(added->elements(), warn_if_added);
  const auto entries = model.at("vocab").members();
  std::vector<std::string> vocabulary(entries.size());
  for (const auto& [token, node] : entries) {
    const std::int64_t id = node.integer();
    if (id < 0 || id >= std::ssize(vocabulary) || !vocabulary[id].empty()) {
      throw InputError(
          "{} is {}, but the ids must be 0 to {}, each once; put the model's vocab.txt beside it",
          node.place(), id, vocabulary.size() - 1);
    }
    vocabulary[id] = token;
  }
  return vocabulary;
}

/// An uncased vocabulary has capitals only in markers such as [CLS] and <S>.
bool is_uncased(const std::vector<std::string>& vocabulary) {
  return std::ranges::none_of(vocabulary, [](const std::string& token) {
    return !token.starts_with('[') && !token.starts_with('<') &&
           std::ranges::any_of(token, [](char c) { return 'A' <= c && c <= 'Z'; });
  });
}

WordPiece::Options read_options(const fs::path& path, bool uncased_vocabulary) {
  if (!is_present(path)) return {.lower_case = uncased_vocabulary, .strip_accents = uncased_vocabulary};
  const JsonNode root = read_json(path);
  if (const auto added = root.find("added_tokens_decoder")) {
    for (const auto& [id, token] : added->members()) warn_if_added(token);
  }
  const auto flag = [&](std::string_view key, bool otherwise) {
    const auto node = root.find(key);
    return node ? node->boolean() : otherwise;
  };
  const bool lower_case = flag("do_lower_case", uncased_vocabulary);
  return {.lower_case = lower_case,
          .strip_accents = flag("strip_accents", lower_case),
          .split_chinese = flag("tokenize_chinese_chars", true)};
}

}  // namespace

WordPiece WordPiece::load(const fs::path& folder) {
  const bool has_text = is_present(folder / "vocab.txt");
  if (!has_text && is_present(folder / "merges.txt")) {
    throw InputError(
        "{} holds a BPE tokenizer (merges.txt), which is GPT-2's kind, and BERT needs WordPiece; set "
        "data.tokenizer to the folder that holds the model's vocab.txt",
        folder.string());
  }
  const fs::path source = folder / (has_text ? "vocab.txt" : "tokenizer.json");
  if (!is_present(source)) {
    throw InputError("there is no {}; set data.tokenizer to the folder that holds the model's vocab.txt",
                     (folder / "vocab.txt").string());
  }
  std::vector<std::string> vocabulary = has_text ? read_vocab_txt(source) : read_tokenizer_json(source);
  const Options options = read_options(folder / "tokenizer_config.json", is_uncased(vocabulary));
  return {std::move(vocabulary), options, source.string()};
}

void WordPiece::save(const fs::path& folder, std::int64_t positions) const {
  std::string lines;
  for (const std::string& token : vocabulary_) lines.append(token).push_back('\n');
  write_file_atomically(folder / "vocab.txt", lines);
  write_file_atomically(
      folder / "tokenizer_config.json",
      fmt::format("{{\n"
                  "  \"tokenizer_class\": \"BertTokenizer\",\n"
                  "  \"model_max_length\": {},\n"
                  "  \"do_lower_case\": {},\n"
                  "  \"strip_accents\": {},\n"
                  "  \"tokenize_chinese_chars\": {}\n"
                  "}}\n",
                  positions, options_.lower_case, options_.strip_accents, options_.split_chinese));
}

}  // namespace dstrain::data
