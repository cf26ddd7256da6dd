// Ids and offsets are compared with Hugging Face's in test_wordpiece.py.

#include "data/wordpiece.h"

#include "support/support.h"

namespace dstrain::data {
namespace {

using test::input_error_of;
using test::ScratchFolder;

std::vector<std::int32_t> ids_of(const WordPiece& tokenizer, std::string_view text) {
  std::vector<std::int32_t> ids;
  for (const Token& token : tokenizer.encode(text)) ids.push_back(token.id);
  return ids;
}

TEST_CASE("without a config, the vocabulary tells the casing") {
  const ScratchFolder folder;
  folder.write("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n<S>\nparis\n");
  CHECK(ids_of(WordPiece::load(folder.path()), "Páris") == std::vector{4});
  folder.write("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n<S>\nparis\nParis\n");
  CHECK(ids_of(WordPiece::load(folder.path()), "Paris Páris") == std::vector{5, 0});
  folder.write("tokenizer_config.json", R"({"do_lower_case": true})");
  CHECK(ids_of(WordPiece::load(folder.path()), "Paris Páris") == std::vector{4, 4});
}

TEST_CASE("a vocabulary saved on Windows or an old Mac is the same vocabulary") {
  const ScratchFolder folder;
  folder.write("vocab.txt", "\xEF\xBB\xBF[UNK]\r\n[CLS]\r\n[SEP]\r\nword\r\n\r\n");
  const WordPiece loaded = WordPiece::load(folder.path());
  CHECK(loaded.vocabulary_size() == 4);
  CHECK(loaded.fingerprint() == WordPiece({"[UNK]", "[CLS]", "[SEP]", "word"}, {}, "").fingerprint());
  folder.write("vocab.txt", "[UNK]\r[CLS]\r[SEP]\rword\r");
  CHECK(WordPiece::load(folder.path()).fingerprint() == loaded.fingerprint());
}

TEST_CASE("a bad tokenizer folder is refused with the file and the cause") {
  const ScratchFolder folder;
  const auto error = [&] { return input_error_of([&] { WordPiece::load(folder.path()); }); };
  CHECK_CONTAINS(error(), "vocab.txt; set data.tokenizer");
  folder.write("tokenizer.json", R"({"model": {"type": "BPE"}})");
  CHECK_CONTAINS(error(), "tokenizer.json: model.type is \"BPE\"");
  folder.write("tokenizer.json", R"({"model": {"vocab": {"a": 0, "b": 7}}})");
  CHECK_CONTAINS(error(), "tokenizer.json: model.vocab.\"b\" is 7");
  folder.write("vocab.txt", "");
  CHECK_CONTAINS(error(), "vocab.txt has 0 tokens");
  folder.write("vocab.txt", "[UNK]\n[CLS]\n");
  CHECK_CONTAINS(error(), "[SEP] is not among them");
  folder.write("tokenizer_config.json", R"({"do_lower_case": "yes"})");
  CHECK_CONTAINS(error(), "tokenizer_config.json: do_lower_case is a string, where true or false is needed");
}

}  // namespace
}  // namespace dstrain::data
