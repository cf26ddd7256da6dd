// Corpora and masking. test_text.py compares ids with Transformers'.

#include <zlib.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/hash.h"
#include "data/fixture.h"
#include "data/parallel.h"
#include "data/squad/synthetic.h"
#include "data/text/corpus.h"
#include "data/text/masking.h"
#include "support/support.h"

namespace dstrain::data {
namespace {

using namespace std::literals;
using test::input_error_of;
using test::ScratchFolder;
using Ids = std::vector<std::int32_t>;

std::string repeat(std::string_view text, std::size_t count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

/// The text of a corpus of byte_tokenizer(), with | for a separator.
std::string text_of(const Corpus& corpus) {
  std::string text;
  for (const std::int32_t id : corpus.tokens(0, corpus.size()))
    text += id == 256 ? '|' : static_cast<char>(id);
  return text;
}

/// Changes one byte in place.
void flip(const fs::path& path, std::int64_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset).get();
  file.seekp(offset).put(static_cast<char>(byte ^ 1));
}

/// What this process has read with system calls, which leaves out mapped files.
std::int64_t bytes_read_so_far() {
  std::string name;
  std::int64_t count = 0;
  std::ifstream("/proc/self/io") >> name >> count;
  return count;
}

struct Fixture {
  ScratchFolder scratch;
  config::Data options{.train = {scratch.path() / "data"}, .cache_dir = scratch.path() / "cache"};

  void write(const fs::path& name, std::string_view content) const { scratch.write("data" / name, content); }

  [[nodiscard]] Corpus open(CacheUse use = CacheUse::kRun,
                            std::optional<std::int64_t> max_tokens = {}) const {
    return open_with(byte_tokenizer(), Split::kTrain, use, max_tokens);
  }
  [[nodiscard]] Corpus open_with(const Tokenizer& tokenizer, Split split = Split::kTrain,
                                 CacheUse use = CacheUse::kRun,
                                 std::optional<std::int64_t> max_tokens = {}) const {
    return Corpus::open(split, test::files_of(options.train, kCorpusFormat, split), tokenizer,
                        encoder_documents(tokenizer), options, {.use = use, .prepare_command = "prepare it"},
                        max_tokens);
  }
  [[nodiscard]] std::string read(Split split = Split::kTrain) const {
    return text_of(open_with(byte_tokenizer(), split));
  }
  [[nodiscard]] std::string error() const {
    return input_error_of([&] { static_cast<void>(open()); });
  }
};

std::string read_one(std::string_view content, const fs::path& name = "file") {
  const Fixture fixture;
  fixture.write(name, content);
  return fixture.read();
}

std::string corpus_error(std::string_view content, const fs::path& name = "file") {
  return input_error_of([&] { read_one(content, name); });
}

std::string gzip(std::string_view content) {
  const ScratchFolder scratch;
  const fs::path path = scratch.path() / "packed";
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, content.data(), content.size());
  gzclose(file);
  const MappedFile packed(path);
  return {reinterpret_cast<const char*>(packed.bytes().data()), packed.bytes().size()};
}

TEST_CASE("the format is told from the content, and prose stays prose") {
  CHECK(read_one(R"( {"a": [1, {"text": "no"}, -2.5e3, null], "text": "x\t\"\u00e9\ud83d\ude00\/"} )"
                 "\r\n\n\xEF\xBB\xBF"
                 R"({"text":"half \ud83d"})") == "x\t\"\u00E9\U0001F600/|half \uFFFD");
  CHECK(read_one("\n<doc id=\"1\" title=\"A\">\r\nA\r\n</doc>\n<doc id=\"2\">b</doc>") == "A\n|b");
  for (const std::string_view prose : {"{Enter Hamlet}\n", "{\"text\": 1} is what it said\nto me",
                                       "{\"So\" he said}", "<doc> is a tag, as is </doc>", "<unk> x",
                                       "<?xml version=\"1.0\"?>", "[1] a note", "BZh9 PAR1 PK", "a\rb\n\r"}) {
    CHECK(read_one(prose) == prose);
  }
  CHECK(read_one("a\r\rb\r") == "a\n\nb\n");
  CHECK(read_one("{\"text\": \"a\"}\r{\"text\": \"b\"}\r") == "a|b");
  CHECK(read_one("a\0b and so on"s) == "a\0b and so on"s);
  CHECK(read_one("\xFE\xFF\0a\xD8\x3D\0b\0\r\0\n\0"s) == "a\uFFFDb\n\uFFFD");
}

TEST_CASE("a record may hold what Python writes beyond JSON, and a text of many pieces") {
  CHECK(read_one(R"({"a": [NaN, -Infinity], "\udc00": 1, "text": "NaN \\ud83d \ude00\ud83d\ud83d\ude00"})") ==
        "NaN \\ud83d \uFFFD\uFFFD\U0001F600");
  CHECK(read_one("{\"text\": NaN}\n{\"text\": \"one\"}") == "one");
  CHECK_CONTAINS(corpus_error("{\"text\": \"a\"}\0{\"text\": \"b\"}"s, "a.jsonl"), "not valid JSON");
  CHECK(read_one(R"({"revid": 1, "text": ")" + repeat("\u4E2D&lt; ", 20000) + "\"}") ==
        repeat("\u4E2D< ", 20000));
  // Only the top level's first text counts, whatever other strings hold.
  CHECK(read_one(R"({"a": {"text": "b"}, "c": "text", "d": "\"text\": {[", "text" : "ee", "text": "f"})") ==
        "ee");
  CHECK(read_one(R"({"text": ")" + repeat(R"(\ud83d\ude00\" \\)", 20000) + "\"}") ==
        repeat("\U0001F600\" \\", 20000));
}

TEST_CASE("a table's documents are its text column, or its only one") {
  CHECK(read_one("id,Text\n1,one\n2,\"two, three\"\n", "a.csv") == "one|two, three");
  CHECK(read_one("body\none, two\n\nthree\n", "a.tsv") == "one, two|three");
  CHECK(read_one(",body\n0,one\n1,two\n", "a.csv") == "one|two");
  CHECK(read_one(R"( [{"text": "one"}, {"text": null}, {"text": "two"}])", "a.json") == "one|two");
  CHECK(read_one("{\"body\": \"one\"}\n{\"body\": \"two\"}") == "one|two");
  CHECK(read_one("{\"id\": 1, \"TEXT\": \"one\"}\n{\"Text\": \"no\", \"text\": \"two\"}") == "one|two");
  CHECK(read_one("id,text\n1,one\n", "a.txt") == "id,text\n1,one\n");
  CHECK_CONTAINS(corpus_error("Tickets\nid,body\n1,one\n2,two\n", "a.csv"),
                 R"(a.csv:3: there is no column "text", only "id", "body")");
  CHECK_CONTAINS(corpus_error("messages\n[]\n", "a.csv"), "set model.task to chat");
}

TEST_CASE("a word over the limit is refused") {
  CHECK_CONTAINS(
      corpus_error(gzip(R"({"text": ")") + repeat(gzip(std::string(1 << 20, 'a')), 257), "a.jsonl"),
      "a.jsonl:1: the record has a field or a word larger than the limit of 256");
}

TEST_CASE("WikiExtractor's entities are decoded, once, and no other text's") {
  const std::string escaped = "AT&amp;T &lt;b&gt; &amp;lt; &#233;&#x4E2D; R&D; &#0; &#xD800; &nbsp; &am";
  const std::string plain = "AT&T <b> &lt; \u00E9\u4E2D R&D; &#0; &#xD800; &nbsp; &am";
  CHECK(read_one("<doc id=\"1\">" + escaped + "</doc><doc id=\"2\">p;</doc>") == plain + "|p;");
  CHECK(read_one(R"({"id": "1", "revid": "2", "url": "u", "title": "T", "text": ")" + escaped + "\"}") ==
        plain);
  CHECK(read_one(R"({"text": ")" + escaped + "\"}") == escaped);
  CHECK(read_one(escaped) == escaped);
  // The file is read in windows, which cut some of these in two.
  CHECK(read_one("<doc id=\"1\">" + repeat("&amp;x ", 40000) + "</doc>") == repeat("&x ", 40000));
}

TEST_CASE("text in another encoding is refused, and a few broken characters are not") {
  CHECK_CONTAINS(corpus_error(repeat("un caf\xE9 cr\xE8me\n", 100)),
                 "file:1: this is the first of 200 places");
  CHECK(read_one(repeat("caf\xE9 ", 99)) == repeat("caf\uFFFD ", 99));
  CHECK(read_one(repeat("\u4E2D\u6587\xE4 ", 500)) == repeat("\u4E2D\u6587\uFFFD ", 500));
}

TEST_CASE_FIXTURE(Fixture,
                  "a decoder's documents each get the tokenizer's template, and one end token between") {
  write("a", "x");
  write("b", "x x");
  const auto stream = [&](const std::string& config) {
    const Tokenizer tokenizer = test::wordpiece_of({"[UNK]", "[CLS]", "[SEP]", "x", "<end>"}, config);
    const Corpus corpus = Corpus::open(Split::kTrain, test::files_of(options.train, kCorpusFormat), tokenizer,
                                       decoder_documents(tokenizer), options, {}, {});
    return corpus.tokens(0, corpus.size());
  };
  CHECK(stream("{}") == Ids{1, 3, 2, 1, 3, 3, 2});
  CHECK(stream(R"({"eos_token": "<end>"})") == Ids{1, 3, 2, 4, 1, 3, 3, 2});
}

TEST_CASE_FIXTURE(Fixture, "documents without text get no separator") {
  write("a", "");
  write("b", R"({"text": ""})"
             "\n"
             R"({"text": "one"})"
             "\n"
             R"({"text": " \n"})"
             "\n"
             R"({"text": null})");
  write("c", repeat(" \n", 200000));
  write("d", "<doc id=\"1\">\n\n</doc>\n<doc id=\"2\">\n two</doc>\n");
  write("e", repeat(" \n", 200000) + "three");
  write("f", "\xEF\xBB\xBF\n");
  CHECK(read() == "one| two|" + repeat(" \n", 200000) + "three");
  CHECK(open().document_count() == 3);
}

TEST_CASE("a flawed file is refused, with its line and the way out") {
  const std::string good = R"({"text": "fine"})"
                           "\n";
  CHECK_CONTAINS(corpus_error(repeat(good, 9000) + R"({"text": "cut)"),
                 "file:9001: not valid JSON: the file ends");
  CHECK_CONTAINS(corpus_error(R"({"text": "cut)"
                              "\n" +
                              good),
                 "file:1: not valid JSON: the line ends");
  for (const std::string line :
       {R"({"text": "a" "b": 1})", R"({"text": "a",})", R"({"text": "\x"})", "prose", R"({"text": "\u12"})",
        R"({"text": "a"} x)", R"({"a": [1 2]})", R"({"a": nope})"}) {
    CHECK_CONTAINS(corpus_error(good + line), "file:2: not valid JSON");
  }
  CHECK_CONTAINS(
      corpus_error(R"({"id": 1, "body": "x"})"),
      R"(file:1: there is no column "text", only "id", "body"; name the right one in data.columns.text)");
  CHECK_CONTAINS(corpus_error(good + R"({"text": ["x"]})"),
                 R"(file:2: the column "text" has a list, where a string is needed)");
  CHECK_CONTAINS(corpus_error(good + R"({"a": )" + repeat("[", 100000)),
                 "nested deeper than the limit of 64");
  CHECK_CONTAINS(corpus_error(good + R"({"id": "2"})"), R"(file:2: there is no column "text", only "id")");
  CHECK_CONTAINS(corpus_error("ARROW1\0 and then long documents"s, "a.data"), "an Arrow table");
  CHECK_CONTAINS(corpus_error("{'text': 'x'}", "a.JSONL"), "a.JSONL:1: not valid JSON");
  CHECK_CONTAINS(corpus_error("<doc id=\"1\">\ntext\n</do"), "file:3: the file ends inside a <doc>");
  CHECK_CONTAINS(corpus_error("<doc id=\"1\">\ntext\n</doc>\nstray"), "file:4: there is text outside");
  CHECK_CONTAINS(corpus_error("<mediawiki xmlns=\"x\">\n<siteinfo>"), "`wikiextractor ");

  const std::string packed = gzip(repeat(good, 9000));
  CHECK_CONTAINS(corpus_error(packed.substr(0, packed.size() - 3)), "the gzip stream is truncated");
  CHECK_CONTAINS(corpus_error(packed + packed.substr(0, 40)), "the gzip stream is truncated");
  CHECK_CONTAINS(corpus_error(packed.substr(0, packed.size() - 8) + "12345678"),
                 "the gzip stream is damaged");
  for (const auto& [name, advice] : {std::pair("a.xml.bz2", "bunzip2"),
                                     {"a.xz", "unxz"},
                                     {"a.jsonl.zst", "unzstd"},
                                     {"a.ZIP", "unzip"},
                                     {"a.arrow", "to_parquet"},
                                     {"a.tar.gz", "tar xf"}}) {
    CHECK_CONTAINS(corpus_error("whatever it holds", name), advice);
  }
  // Under any other name they are refused for their bytes.
  std::string numbers;
  for (int i = 0; i < 2000; ++i) numbers += std::to_string(i * i);
  CHECK_CONTAINS(corpus_error(gzip(gzip(numbers))), "an archive or other binary data");
  const std::string long_text = repeat("\u4E2D", 30000);
  CHECK_CONTAINS(corpus_error("name" + std::string(2000, '\0') + long_text),
                 "file:1: this is the first of 2,000");
  CHECK_CONTAINS(corpus_error(gzip("name" + std::string(253, '\0') + "ustar" + long_text)), "tar xf");
  CHECK_CONTAINS(corpus_error(repeat("a\0"s, 20)), "binary data");
  CHECK_CONTAINS(corpus_error(" \n\n"), "the corpus is empty");
  CHECK_CONTAINS(corpus_error("a"), "only one token");
}

TEST_CASE_FIXTURE(Fixture, "a folder is read in order of name, less what is not its text") {
  for (const char* name : {"b/2", "b/10", "a.txt", "c", ".hidden", ".git/x", "README.md", "c.gz"})
    write(name, name);
  fs::create_directory_symlink("..", scratch.path() / "data/b/loop");
  CHECK(read() == "a.txt|b/10|b/2|c");
  options.train = {scratch.path() / "data/c", scratch.path() / "data/b/2", scratch.path() / "data/README.md"};
  CHECK(read() == "c|b/2|README.md");
  fs::create_symlink("nowhere", scratch.path() / "data/b/broken");
  options.train = {scratch.path() / "data"};
  CHECK_CONTAINS(error(), "cannot read " + (scratch.path() / "data/b/broken").string());
  options.train = {"/dev/null"};
  CHECK_CONTAINS(error(), "a pipe or a device");
}

TEST_CASE_FIXTURE(Fixture, "a folder's held-out files are not trained on") {
  for (const char* name : {"wiki.train.tokens", "train/0", "wiki.test.tokens", "contest"}) write(name, name);
  CHECK(read(Split::kTrain) == "contest|train/0|wiki.train.tokens");
  CHECK(read(Split::kEval) == "wiki.test.tokens");
  write("wiki.validation.00", "valid");
  CHECK(read(Split::kEval) == "valid");
  for (const char* name : {"b1", "b2", "b3", "b4"}) write(name, name);
  CHECK(read(Split::kTrain) == "b1|b2|b3|b4|contest|train/0|wiki.train.tokens");
}

TEST_CASE("missing WikiText comes with the command that fetches it") {
  const auto error = [](const std::string& path) {
    return input_error_of([&] { test::files_of({path}, kCorpusFormat, Split::kEval); });
  };
  CHECK_CONTAINS(error("/no such/wikitext-103"),
                 "`scripts/download wikitext103 --dir '/no such/wikitext-103'`");
  CHECK_CONTAINS(error("nowhere/wiki.valid.tokens"), "`scripts/download wikitext2 --dir nowhere`");
  CHECK_CONTAINS(error("nowhere"), "data.eval: nowhere does not exist; correct the path");
  CHECK(test::files_of({"synthetic"}, kCorpusFormat).empty());
}

TEST_CASE_FIXTURE(Fixture, "the cache follows the content, and not the paths") {
  write("a", "one");
  write("b", "two");
  const CacheStatus first = open().cache();
  CHECK(first.built);
  fs::rename(scratch.path() / "data", scratch.path() / "moved");
  fs::rename(options.cache_dir, scratch.path() / "moved cache");
  options = {.train = {scratch.path() / "moved"},
             .cache_dir = scratch.path() / "moved cache",
             .require_cache = true};
  CHECK_FALSE(open().cache().built);
  CHECK(open().cache().file.filename() == first.file.filename());

  scratch.write("moved/a", "on");
  scratch.write("moved/b", "etwo");
  CHECK_CONTAINS(error(), "data.require_cache is true, but there is no cache");
  CHECK_CONTAINS(error(), "`prepare it`");
  CHECK(open(CacheUse::kPrepare).cache().built);
  CHECK(read() == "on|etwo");
  CHECK_CONTAINS(input_error_of([&] { static_cast<void>(open_with(synthetic_tokenizer())); }), "no cache");
}

TEST_CASE_FIXTURE(Fixture,
                  "gzipping a corpus keeps its cache, and no way of saving it changes its fingerprint") {
  const std::string text = repeat("some words\n", 300000);
  for (const std::optional<std::int64_t> cap : {std::optional<std::int64_t>(), {100}}) {
    write("a", text);
    const Corpus plain = open(CacheUse::kRun, cap);
    write("a", gzip(text));
    CHECK(open(CacheUse::kRun, cap).cache().file == plain.cache().file);
    write("a", "\xEF\xBB\xBF" + repeat("some words\r\n", 300000));
    CHECK(open(CacheUse::kRun, cap).fingerprint() == plain.fingerprint());
    write("a", "S" + text.substr(1));
    CHECK(open(CacheUse::kRun, cap).fingerprint() != plain.fingerprint());
  }
}

TEST_CASE_FIXTURE(Fixture, "a cap on the tokens may stop short of damage in a gzip stream") {
  for (const std::string start : {"one ", "two "}) {
    const std::string packed = gzip(start + repeat("some words\n", 90000));
    write("a", packed.substr(0, packed.size() - 3));
    CHECK(text_of(open(CacheUse::kRun, 4)) == start);
    CHECK_CONTAINS(error(), "the gzip stream is truncated");
  }
}

TEST_CASE_FIXTURE(Fixture,
                  "a fingerprint is the hash that runs have recorded: the tokens, 4,088 bytes at a time") {
  write("a", repeat("a", 3000));
  const std::string stored = repeat("a\0"s, 3000);
  CHECK(open().fingerprint() == hash_text(stored.substr(4088), hash_text(stored.substr(0, 4088))));
}

TEST_CASE_FIXTURE(Fixture, "a name that changes how a file is read changes its cache") {
  write("x.txt", "\xEF\xBB\xBF\xEF\xBB\xBF{\"text\": \"one\"}");
  CHECK(read() == "\xEF\xBB\xBF{\"text\": \"one\"}");
  fs::rename(scratch.path() / "data/x.txt", scratch.path() / "data/x.jsonl");
  CHECK(read() == "one");
}

TEST_CASE_FIXTURE(Fixture, "a damaged cache is built again, and damage under a running job is noticed") {
  const std::string text = repeat("some words ", 4000);
  write("a", text);
  const fs::path file = open().cache().file;
  const std::int64_t size = fs::file_size(file);
  CHECK(size < 2.3 * text.size());
  const auto check_rebuilt = [&] {
    options.require_cache = true;
    CHECK_CONTAINS(error(), "the cache " + file.string());
    options.require_cache = false;
    CHECK(open().cache().built);
    CHECK(read() == text);
  };
  for (const std::int64_t offset : {0L, 4095L, size / 2, size - 8192, size - 4096, size - 50, size - 1}) {
    flip(file, offset);
    check_rebuilt();
  }
  for (const std::int64_t length : {0L, size - 4096, size - 1, size + 1, size + 4096}) {
    fs::resize_file(file, length);
    check_rebuilt();
  }
  const Corpus corpus = open();
  flip(file, 5000);
  CHECK(corpus.tokens(0, 4) == Ids{'s', 'o', 'm', 'e'});
  CHECK_CONTAINS(input_error_of([&] { static_cast<void>(corpus.tokens(2000, 100)); }), "is damaged");
  fs::resize_file(file, 0);
  CHECK_CONTAINS(input_error_of([&] { static_cast<void>(corpus.tokens(0, 4)); }), "cut short while in use");
}

TEST_CASE_FIXTURE(Fixture, "inspecting leaves nothing, and an unwritable cache stops only prepare") {
  write("a", "text");
  CHECK(text_of(open(CacheUse::kInspect)) == "text");
  CHECK_FALSE(fs::exists(options.cache_dir));
  options.cache_dir = scratch.write("a file", "") / "cache";
  CHECK(read() == "text");
  CHECK(open().cache().file.empty());
  CHECK_THROWS_WITH(static_cast<void>(open(CacheUse::kPrepare)), doctest::Contains("Set data.cache_dir"));
}

TEST_CASE_FIXTURE(Fixture, "a large corpus is not read again until it changes") {
  write("a", R"({"text": "one", "padding": ")" + repeat(repeat("x", 1024), 17 << 10) + "\"}");
  std::this_thread::sleep_for(50ms);  // A file that has only just changed is not trusted to stay so.
  CHECK(read() == "one");
  const std::int64_t before = bytes_read_so_far();
  CHECK(read() == "one");
  CHECK(bytes_read_so_far() - before < 100000);

  const fs::path path = scratch.path() / "data/a";
  const auto modified = fs::last_write_time(path);
  flip(path, 10);
  fs::last_write_time(path, modified);
  CHECK(read() == "nne");
}

TEST_CASE_FIXTURE(Fixture, "max_tokens keeps the start of the stream, and reads little more") {
  const std::string start = R"({"text": "one"})"
                            "\n"
                            R"({"text": "two"})"
                            "\n";
  write("a", start +
                 repeat(R"({"text": "some more words"})"
                        "\n",
                        12000) +
                 "broken");
  write("b", repeat(repeat("x ", 1024), 6 << 10));
  const std::int64_t before = bytes_read_so_far();
  const Corpus corpus = open(CacheUse::kRun, 6);
  CHECK(bytes_read_so_far() - before < 4 << 20);
  CHECK(text_of(corpus) == "one|tw");
  CHECK(corpus.document_count() == 2);
  CHECK(text_of(open(CacheUse::kRun, 7)) == "one|two");
  CHECK_CONTAINS(error(), "a:12003: not valid JSON");

  // Tokens that lie far into the data are covered by the key too.
  for (const std::string word : {"far", "FAR"}) {
    write("a", R"({"padding": ")" + repeat("x", 2 << 20) + R"(", "text": ")" + word + "\"}");
    CHECK(text_of(open(CacheUse::kRun, 5)) == word + "|x");
  }
}

TEST_CASE_FIXTURE(Fixture, "a word of a mebibyte is tokenised whole, and an endless one in bounded parts") {
  const Tokenizer tokenizer =
      test::wordpiece_of({"[UNK]", "[CLS]", "[SEP]"});  // Each part becomes one [UNK].
  const auto parts_of = [&](std::size_t kibibytes) {
    write("a", repeat(repeat("a", 1024), kibibytes) + " b");
    return open_with(tokenizer).size() - 1;
  };
  CHECK(parts_of(1024) == 1);
  CHECK(parts_of(6000) == 5);
}

TEST_CASE_FIXTURE(Fixture, "a pattern that passes its limit on one document fails the corpus") {
  const Tokenizer tokenizer = Tokenizer::of_files({{"tokenizer.json", R"({
    "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "a*b|c"}, "behavior": "Isolated"},
    "model": {"vocab": {"</s>": 0, "c": 1}, "merges": []}})"}},
                                                  "");
  write("a", repeat("a", 4000));
  write("b", repeat(repeat("c", 1 << 10), (usable_core_count() + 2) << 8));  // More batches than are awaited.
  CHECK_CONTAINS(input_error_of([&] { static_cast<void>(open_with(tokenizer)); }), "backtracks too much");
}

TEST_CASE_FIXTURE(Fixture, "ids beyond 16 bits survive the cache") {
  std::vector<std::string> vocabulary{"[UNK]", "[CLS]", "[SEP]"};
  while (vocabulary.size() < 65537) vocabulary.push_back(std::to_string(vocabulary.size()));
  write("a", repeat("65536 65535 3 ", 1000));
  const Corpus corpus = open_with(test::wordpiece_of(vocabulary));
  CHECK(corpus.size() == 3000);
  CHECK(corpus.tokens(1020, 4) == Ids{65536, 65535, 3, 65536});
}

TEST_CASE_FIXTURE(Fixture, "the synthetic stories need no files, and those of evaluation are held out") {
  options = {
      .train = {"synthetic"}, .eval = {"synthetic"}, .cache_dir = options.cache_dir, .require_cache = true};
  const std::string training = "|" + read(Split::kTrain) + "|";
  for (const std::string& story : synthetic_stories(Split::kEval))
    CHECK_FALSE(test::contains(training, "|" + story + "|"));
  CHECK(read(Split::kEval).starts_with(synthetic_stories(Split::kEval).front() + "|"));
  const Tokenizer tokenizer = synthetic_tokenizer();
  const Corpus corpus = open_with(tokenizer);
  CHECK(std::ranges::count(corpus.tokens(0, corpus.size()), *tokenizer.id_of("[UNK]")) == 0);
  CHECK(corpus.document_count() == 4000);
  CHECK_FALSE(fs::exists(options.cache_dir));
}

TEST_CASE("masking chooses an exact number of the eligible positions") {
  const Masker masker(synthetic_tokenizer(), 0.15);  // [PAD], [UNK], [CLS], [SEP] and [MASK] are 0 to 4.
  for (const auto& [eligible, expected] : {std::pair(0, 0), {1, 1}, {9, 1}, {10, 2}, {126, 19}, {510, 77}}) {
    Ids ids{2, 0, 4, 3};
    ids.insert(ids.begin() + 1, eligible, 1);
    const MaskedSample sample = masker.mask(ids, eligible);
    CHECK(masker.count(ids) == expected);
    CHECK(std::ranges::count(sample.targets, 1) == expected);
    CHECK(std::ranges::count(sample.targets, -1) == std::ssize(ids) - expected);
  }
  const Tokenizer without = test::wordpiece_of({"[UNK]", "[CLS]", "[SEP]"});
  CHECK_CONTAINS(input_error_of([&] { Masker(without, 0.15); }), "no [MASK]");
}

TEST_CASE("masking follows BERT's shares, evenly over positions, and depends on the key alone") {
  const Tokenizer tokenizer = synthetic_tokenizer();
  const Masker masker(tokenizer, 0.25);
  Ids ids(40);
  std::iota(ids.begin(), ids.end(), 5);
  constexpr int kRounds = 5000;
  std::vector<int> chosen(ids.size());
  std::vector<int> shown(tokenizer.vocabulary_size());
  int kept = 0;
  for (int key = 0; key < kRounds; ++key) {
    const MaskedSample sample = masker.mask(ids, key);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if ((sample.targets[i] < 0 ? sample.ids[i] : sample.targets[i]) != ids[i])
        FAIL("position ", i, " is lost");
      if (sample.targets[i] < 0) continue;
      ++chosen[i];
      ++(sample.ids[i] == ids[i] ? kept : shown.at(sample.ids[i]));
    }
  }
  // Each bound is over four standard deviations.
  for (const int count : chosen) CHECK(std::abs(count - (kRounds / 4)) < 130);
  CHECK(std::abs(shown[4] - (8 * kRounds)) < 400);
  CHECK(std::abs(kept - kRounds) < 330);
  CHECK(shown[0] + shown[2] + shown[3] == 0);
  CHECK(std::ranges::count(shown, 0) == 3);
  CHECK(masker.mask(ids, 7).ids == Masker(tokenizer, 0.25).mask(ids, 7).ids);
}

}  // namespace
}  // namespace dstrain::data
