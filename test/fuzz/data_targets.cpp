// Data, tokenizers and caches.

#include <fcntl.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "data/cache/cache_file.h"
#include "data/images/cifar.h"
#include "data/squad/dataset.h"
#include "data/squad/synthetic.h"
#include "data/text/documents.h"
#include "fuzz/targets.h"
#include "tokenizer/pattern/pattern.h"

namespace dstrain::fuzz {
namespace {

using namespace data;  // NOLINT(google-build-using-namespace)
using nlohmann::json;

constexpr std::string_view kSentence = "It's 42 caf\u00e9s,  [SEP] \u4e2d\u6587 ab<|endoftext|>\n";

std::string gzipped(std::string_view text) {
  const fs::path path = fresh_folder() / "seed.gz";
  gzFile file = gzopen(path.c_str(), "wb");
  DS_ASSERT(gzwrite(file, text.data(), text.size()) == std::ssize(text) && gzclose(file) == Z_OK);
  const MappedFile mapped(path);
  return {reinterpret_cast<const char*>(mapped.bytes().data()), mapped.bytes().size()};
}

std::string as_utf16(std::string_view ascii) {
  std::string bytes = "\xFF\xFE";
  for (const char c : ascii) bytes += {c, '\0'};
  return bytes;
}

std::vector<std::string> documents_in(const fs::path& path) {
  struct Collector : DocumentSink {
    void begin_document() override { documents.emplace_back(); }
    void append(std::string_view text) override {
      std::ignore = json(text).dump();  // Throws unless these are whole, valid characters.
      documents.back() += text;
    }
    std::vector<std::string> documents;
  } collector;
  DocumentFile({path}, {"text"}).read(collector);
  return collector.documents;
}

void run_text(std::string_view input) { documents_in(as_file(input, "corpus.txt")); }

std::vector<std::string> text_seeds() {
  const std::string wiki = "<doc id=\"1\" title=\"A\">\nOne &amp; two\r\n</doc>\n<doc id=\"2\">\n</doc>\n";
  return {std::string(kSentence), "\xEF\xBB\xBFone\r\n\xE4\xB8", wiki, gzipped(wiki),
          as_utf16(wiki),         "{\"text\": \"a\"}\n"};
}

/// A record that nlohmann/json reads must give the same text.
void run_json_lines(std::string_view input) {
  const std::vector<std::string> documents = documents_in(as_file(input, "corpus.jsonl"));
  if (input.find("revid") != std::string_view::npos) return;  // WikiExtractor's entities are decoded.
  const bool repeats_key = input.find("\"text\"") != input.rfind("\"text\"");
  // The library takes a NUL for the end.
  if (repeats_key || input.find('\0') != std::string_view::npos) return;
  const json record = json::parse(input, nullptr, /*allow_exceptions=*/false);
  if (record.contains("text") && record["text"].is_string())
    DS_ASSERT(documents == std::vector{record["text"].get<std::string>()});
}

std::vector<std::string> json_lines_seeds() {
  return {R"({"id": -1.5e3, "meta": {"a": [true, null, "x"]}, "text": "a\n\"\u00e9\ud83d\ude00"})",
          R"({"revid": "1", "text": "a &amp; b &#xE9; &"})",
          "{\"text\": \"\\ud83d\", \"score\": NaN}\r\n\n{\"text\": null}\n"};
}

/// A data file, then predictions for it.
void run_squad(std::string_view input) {
  static const Tokenizer kTokenizer = synthetic_tokenizer();
  constexpr int kLength = 16;
  const std::vector<std::string_view> parts = parts_of(input, 2);
  const Split split = parts[1].empty() ? Split::kTrain : Split::kEval;
  const SquadDataset dataset = SquadDataset::of(
      parse_squad({{"squad.json", std::string(parts[0])}}, split, {}), kTokenizer,
      {.max_length = kLength, .doc_stride = 4, .max_query_length = 6, .max_answer_length = 4});
  std::vector<AnswerSpan> spans;
  for (std::int64_t index = 0; index < dataset.size(); ++index) {
    const Window window = dataset.window(index);
    DS_ASSERT(0 <= window.start_label && window.start_label <= window.end_label);
    DS_ASSERT(window.end_label < std::ssize(window.ids) && window.ids.size() <= kLength);
    const std::vector<float> logits(window.ids.begin(), window.ids.end());
    spans.push_back(dataset.best_span(index, logits, logits));
  }
  DS_ASSERT(dataset.score(dataset.predictions(spans)).missing == 0 || split == Split::kTrain);
  if (split == Split::kEval)
    DS_ASSERT(dataset.score(read_predictions(as_file(parts[1], "predictions.json"))).f1 <= 100);
}

std::vector<std::string> squad_seeds() {
  const std::string text = R"({"version": "v2.0", "data": [{"paragraphs": [{"context":
    "caf\u00e9 \ud83d\ude00 someone found something in north harbor once . it was quiet .", "qas": [
    {"id": "a", "question": "where?", "answers": [{"text": "north harbor", "answer_start": 34}]},
    {"id": 2, "question": "who?", "answers": [], "is_impossible": true}]}]}]})";
  return {text, as_utf16(text), joined({text, R"({"a": "the harbor", "2": ""})"})};
}

/// A corpus is tokenised in pieces, so a cut must change no id.
void check_tokens(const Tokenizer& tokenizer, std::string_view bytes) {
  const std::string text = decode_text(std::string(bytes), "text");
  for (const tokenizer::Token& token : tokenizer.encode(text)) {
    DS_ASSERT(0 <= token.id && token.id < tokenizer.vocabulary_size());
    DS_ASSERT(0 <= token.begin && token.begin <= token.end && token.end <= std::ssize(text));
  }
  const std::size_t cut = tokenizer.last_cut(text);
  std::vector<std::int32_t> pieces = tokenizer.ids_of(text.substr(0, cut));
  std::ranges::copy(cut > 0 ? tokenizer.ids_after_cut(text.substr(cut)) : tokenizer.ids_of(text),
                    std::back_inserter(pieces));
  DS_ASSERT(pieces == tokenizer.ids_of(text));
  std::ignore = json(tokenizer.decode(pieces)).dump();  // Throws unless it is valid UTF-8.
}

void run_wordpiece(std::string_view input) {
  check_tokens(Tokenizer::load(as_folder(input, {"text", "vocab.txt", "tokenizer_config.json",
                                                 "tokenizer.json", "special_tokens_map.json"})),
               parts_of(input, 1)[0]);
}

std::vector<std::string> wordpiece_seeds() {
  return {
      joined({kSentence, "[PAD]\n[UNK]\n[CLS]\n[SEP]\r\nit\n'\ns\ncafe\n##s\n\u4e2d\n",
              R"({"do_lower_case": true, "strip_accents": null})"}),
      joined({kSentence, "",
              R"({"tokenize_chinese_chars": false, "added_tokens_decoder": {"1": {"content": "x"}}})",
              R"({"added_tokens": [{"content": "caf\u00e9s,", "lstrip": true, "single_word": true}],
               "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]},
               "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, {"type": "Digits"}]},
               "post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [2]}},
                 "single": [{"Sequence": {"id": "A", "type_id": 0}}],
                 "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "s", "type_id": 0}},
                          {"Sequence": {"id": "B", "type_id": 1}}]},
               "model": {"type": "WordPiece", "unk_token": "?", "vocab": {"?": 0, "[CLS]": 1, "[SEP]": 2, "it": 5}}})"}),
      joined({kSentence, "<unk>\n<s>\n</s>\nit\n", "", "",
              R"({"cls_token": {"content": "<s>", "rstrip": true}, "additional_special_tokens": ["ab"]})"})};
}

void run_bpe(std::string_view input) {
  check_tokens(Tokenizer::load(as_folder(input, {"text", "merges.txt", "tokenizer_config.json",
                                                 "added_tokens.json", "vocab.json", "tokenizer.json"})),
               parts_of(input, 1)[0]);
}

std::vector<std::string> bpe_seeds() {
  const fs::path& folder = fresh_folder();
  byte_tokenizer().save(folder, /*positions=*/512);
  json vocabulary = json::parse(content_of(folder / "vocab.json"));
  vocabulary["ab"] = 257;
  vocabulary["\u0120ab"] = 258;
  const std::string whole = R"({"added_tokens": [{"id": 259, "content": "42 c", "normalized": true}],
    "pre_tokenizer": {"type": "ByteLevel"}, "model": {"merges": [["a", "b"], ["\u0120", "ab"]], "vocab": )" +
                            vocabulary.dump() + "}}";
  const std::string fallback = R"({"added_tokens": [{"content": "ab<", "normalized": true}],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "_"},
      {"type": "Replace", "pattern": {"Regex": "[,4]"}, "content": "ab"}]},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": false},
      {"type": "Split", "pattern": {"String": "SEP"}, "behavior": "MergedWithNext", "invert": false}]},
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "_"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"byte_fallback": true, "unk_token": "?", "fuse_unk": true, "merges": ["a b", "_ ab"],
      "vocab": {"?": 0, "<0xC3>": 1, "<0xA9>": 2, "_": 3, "a": 4, "b": 5, "ab": 6, "_ab": 7}}})";
  return {joined({kSentence, "", "", "", "", fallback}),
          joined({kSentence, "#version: 0.2\na b\r\n\u0120 ab\n",
                  content_of(folder / "tokenizer_config.json"), R"({"s, ": 259})", vocabulary.dump()}),
          joined({kSentence, "", "", "", "", whole})};
}

/// A regular expression, then a text. Wherever the pattern allows a cut, the halves have the same matches.
void run_pattern(std::string_view input) {
  const std::vector<std::string_view> parts = parts_of(input, 2);
  const tokenizer::Pattern pattern(
      JsonNode::parse(R"({"Regex": )" + json_quote(parts[0]) + "}", "pattern", ""));
  const std::string text = decode_text(std::string(parts[1].substr(0, 256)), "text");
  const auto ends_in = [&](std::size_t begin, std::size_t end, std::vector<std::size_t> ends = {}) {
    for (const tokenizer::Span match : pattern.find_all(text.substr(begin, end - begin))) {
      DS_ASSERT(match.begin < match.end && begin + match.end <= end);
      ends.insert(ends.end(), {begin + match.begin, begin + match.end});
    }
    return ends;
  };
  const std::vector<std::size_t> whole = ends_in(0, text.size());
  tokenizer::Neighbours cut;
  for (std::size_t at = 0, next = 0; at < text.size(); at = next) {
    cut = {cut.after, next_code_point(text, next)};
    if (at == 0 || !(pattern.begins_match(cut) || pattern.ignores(cut))) continue;
    DS_ASSERT(ends_in(at, text.size(), ends_in(0, at)) == whole);
    DS_ASSERT(pattern.begins_match(cut) == (std::ranges::count(whole, at) > 0));
  }
}

std::vector<std::string> pattern_seeds() {
  return {joined({R"((?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\w]++|\s*[\r\n]+|\s+(?!\S))",
                  kSentence}),
          joined({R"(^I|(?<=[a-f\x{e9}]|\u4e2d).\b|(?>\d{2}?\S)+?$|(?:a|b(?=<)){1,2}+|\n\z)", kSentence})};
}

void run_cifar(std::string_view input) {
  const std::array sources{DataFile{as_file(input, "data_batch_1.bin")}};
  const Images images = read_cifar(sources, Split::kTrain, {});
  DS_ASSERT(std::ssize(images.pixels) == images.size() * Images::kBytes &&
            std::ranges::max(images.labels) < images.class_names.size());
}

std::vector<std::string> cifar_seeds() {
  const std::string record(1 + Images::kBytes, '\3');
  return {record, gzipped(record + record), record + '\3'};
}

/// The index gets a checksum that fits, so that its numbers are believed. The records within the tables are
/// not examined: a checksum vouches for them.
void run_cache(std::string_view input) {
  constexpr std::size_t kBlock = 4096;
  std::string bytes(input);
  if (bytes.size() >= kBlock) {
    const std::uint64_t checksum = hash_text(input.substr(input.size() - kBlock, kBlock - sizeof checksum),
                                             ~std::uint64_t{0} + (input.size() / kBlock) - 1);
    std::memcpy(&bytes[bytes.size() - sizeof checksum], &checksum, sizeof checksum);
  }
  const fs::path path = as_file(bytes, "text.cache");
  const CacheFile file(Descriptor(open(path.c_str(), O_RDONLY)), path, /*key=*/0);
  for (std::size_t table = 0; table < TableIndex().size(); ++table)
    std::ignore = file.read<char>(table, 0, file.info(table).bytes);
  file.verify();
}

std::vector<std::string> cache_seeds() {
  const fs::path path = as_file("", "seed.cache");
  const Descriptor file(open(path.c_str(), O_WRONLY));
  CacheWriter writer(file, path, /*key=*/0);
  writer.write_tables(std::string_view(), kSentence);
  writer.finish();
  return {content_of(path)};
}

}  // namespace

std::vector<Target> data_targets() {
  return {{"text", run_text, text_seeds},    {"json_lines", run_json_lines, json_lines_seeds},
          {"squad", run_squad, squad_seeds}, {"wordpiece", run_wordpiece, wordpiece_seeds},
          {"bpe", run_bpe, bpe_seeds},       {"cifar", run_cifar, cifar_seeds},
          {"cache", run_cache, cache_seeds}, {"pattern", run_pattern, pattern_seeds}};
}

}  // namespace dstrain::fuzz
