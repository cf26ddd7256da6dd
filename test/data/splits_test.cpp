// Which files train and which are scored.

#include "data/splits/splits.h"

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <zlib.h>

#include "base/error.h"
#include "data/images/cifar.h"
#include "data/squad/reader.h"
#include "data/table/table_reader.h"
#include "data/text/corpus.h"
#include "support/support.h"

namespace dstrain::data {
namespace {

using Names = std::vector<std::string>;

/// A folder "d" in which each file holds its own name, and that is data.train and data.eval.
struct Folder {
  explicit Folder(const Names& names) {
    for (const std::string& name : names) scratch.write("d/" + name, name);
    config.data.train = config.data.eval = {at("")};
  }

  [[nodiscard]] std::string at(const std::string& name) const { return scratch.path() / "d" / name; }

  /// The files that it reads, or "refused".
  [[nodiscard]] std::string read(Split split, const DataFormat& format = kCorpusFormat) const try {
    Names names;
    for (const DataFile& file : list_files(split, format, config))
      names.push_back(file.path.lexically_relative(at("")));
    return fmt::to_string(fmt::join(names, " "));
  } catch (const InputError&) {
    return "refused";
  }

  [[nodiscard]] std::string error(Split split = Split::kTrain,
                                  const DataFormat& format = kCorpusFormat) const {
    return test::input_error_of([&] { list_files(split, format, config); });
  }

  test::ScratchFolder scratch;
  config::Config config;
};

/// "training | evaluation" for a folder that is named for both.
std::string split_of(const Names& names, const DataFormat& format = kCorpusFormat) {
  const Folder folder(names);
  return folder.read(Split::kTrain, format) + " | " + folder.read(Split::kEval, format);
}

std::string trained_alone(const Names& names) {
  Folder folder(names);
  folder.config.data.eval.clear();
  return folder.read(Split::kTrain);
}

TEST_CASE("a file that is plainly held out is scored, and the files beside it train") {
  CHECK(split_of({"corpus.txt", "valid.txt"}) == "corpus.txt | valid.txt");
  CHECK(split_of({"a.txt", "dev-setup.md", "test.txt"}) == "a.txt dev-setup.md | test.txt");
  CHECK(split_of({"extra.txt", "train.txt", "test.txt", "Val.TXT.gz"}) == "extra.txt train.txt | Val.TXT.gz");
  CHECK(split_of({"notes", "wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"}) ==
        "notes wiki.train.tokens | wiki.valid.tokens");
  CHECK(split_of({"a/1", "validation/train.txt", "validation/b/2"}) ==
        "a/1 | validation/b/2 validation/train.txt");
  CHECK(split_of({"en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz"}) ==
        "en/c4-train.00000-of-01024.json.gz | en/c4-validation.00000-of-00008.json.gz");
  CHECK(split_of({"corpus.txt", "corpus_valid.txt"}) == "corpus.txt | corpus_valid.txt");
  CHECK(split_of({"text8.train", "text8.test"}) == "text8.train | text8.test");
  CHECK(split_of({"StoriesTrain.txt", "StoriesValid.txt"}) == "StoriesTrain.txt | StoriesValid.txt");
  CHECK(split_of({"training/test-plan.md", "testing/b"}) == "training/test-plan.md | testing/b");
  CHECK(split_of({"books.txt", "held-out.txt"}) == "books.txt | held-out.txt");
  CHECK(split_of({"corpus.txt", "valid_en.txt", "test_en.txt"}) == "corpus.txt | valid_en.txt");
  CHECK(split_of({"train.txt", "validate.txt", "tests.txt"}) == "train.txt | validate.txt");
}

TEST_CASE("a pattern names files, and holds out as a folder does unless they are all of one split") {
  Folder folder({"a.md", "b.txt", ".c.md", "README.md", "valid.md", "x/d.md", "x/y/e.md", "x/y/f.bin",
                 "[1].txt", "test/g.md"});
  const auto read = [&](const std::string& train, const std::string& eval = "") {
    folder.config.data.train = {folder.at(train)};
    folder.config.data.eval = eval.empty() ? Names{} : Names{folder.at(eval)};
    return folder.read(Split::kTrain) + (eval.empty() ? "" : " | " + folder.read(Split::kEval));
  };
  CHECK(read("*.md", "*.md") == "a.md | valid.md");
  CHECK(read("**/*.md") == "a.md x/d.md x/y/e.md");
  CHECK(read("*/*.md", "*/*.md") == "x/d.md | test/g.md");
  CHECK(read("x/?") == "x/y/e.md x/y/f.bin");
  CHECK(read("[ab].*", "b*") == "a.md | b.txt");
  CHECK(read("val*") == "valid.md");
  CHECK(read("[1].txt") == "[1].txt");
  CHECK(read("*.txt", "*.txt") == "refused | refused");
  for (const char* pattern : {"*.csv", "nowhere/*.md"}) {
    CHECK(read(pattern) == "refused");
    CHECK_CONTAINS(folder.error(), "no file matches " + folder.at(pattern));
  }
}

TEST_CASE("a hub's folder gives its splits, and a table that is there in two formats is read once") {
  for (const DataFormat* format : {&kCorpusFormat, &kSquadFormat, &kTableFormat}) {
    CHECK(split_of({"README.md", "plain_text/train-00000-of-00001.parquet",
                    "plain_text/validation-00000-of-00001.parquet"},
                   *format) ==
          "plain_text/train-00000-of-00001.parquet | plain_text/validation-00000-of-00001.parquet");
    CHECK(split_of({"train.csv", "train.parquet", "test.jsonl.gz", "test.csv"}, *format) ==
          "train.csv | test.jsonl.gz");
  }
  CHECK(split_of({"train.json", "dev.json", "notes.csv", "log.jsonl"}, kSquadFormat) ==
        "train.json | dev.json");
}

TEST_CASE("the rule is the same for every task") {
  for (const DataFormat* format : {&kCorpusFormat, &kSquadFormat}) {
    CHECK(split_of({"train.json", "validation.json"}, *format) == "train.json | validation.json");
    CHECK(split_of({"a.json", "test/b.json"}, *format) == "a.json | test/b.json");
    CHECK(split_of({"trainset.json", "devset.json"}, *format) == "trainset.json | devset.json");
    CHECK(split_of({"train-en.json", "dev-de.json"}, *format) == "train-en.json | dev-de.json");
    CHECK(split_of({"train-v1.1.subset.json", "dev-v1.1.rebuilt.json"}, *format) ==
          "train-v1.1.subset.json | dev-v1.1.rebuilt.json");
    CHECK(split_of({"a.json", "b.json"}, *format) == "refused | refused");
  }
  Folder images({"data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"});
  CHECK(images.read(Split::kEval, kCifarFormat) == "test_batch.bin");
  images.config.data.eval = {images.at("data_batch_2.bin")};
  CHECK(images.read(Split::kTrain, kCifarFormat) == "data_batch_1.bin");
}

TEST_CASE("a folder of documents is read whole") {
  for (const Names& names :
       std::vector<Names>{{"dev-setup.md", "faq.md", "onboarding-training.md", "pricing.md", "test-plan.md"},
                          {"Emma.txt", "The Great Train Robbery.txt", "The Turing Test.txt",
                           "Train Dreams.txt", "Ulysses.txt"},
                          {"contest.txt", "input-validation.md", "testing.md", "unit-testing.md"},
                          {"dev-setup.md", "test-plan.md", "train-schedule.md"},
                          {"dev-tools/intro.md", "evaluation.md", "test-plan.md"}}) {
    CHECK(trained_alone(names) == fmt::to_string(fmt::join(names, " ")));
  }
}

TEST_CASE("what is not clear is refused, with the file and the ways out") {
  for (const Names& names : std::vector<Names>{{"books.txt", "wiki.valid.tokens"},
                                               {"train.txt", "notes.txt", "my_test_sentences.txt"},
                                               {"corpus.txt", "valid_corpus.txt"},
                                               {"books.txt", "plays_validation.txt"},
                                               {"train/a.txt", "train/test.txt"}}) {
    CHECK(trained_alone(names) == "refused");
    CHECK_CONTAINS(Folder(names).error(), names.back() + " is held out from training. Name the files");
  }
  CHECK_CONTAINS(Folder({"test.txt"}).error(), "has only held-out files");
  CHECK_CONTAINS(Folder({"train.txt"}).error(Split::kEval), "training files and no held-out one");
  CHECK_CONTAINS(Folder({"a", "b"}).error(), "cannot be told from the held-out ones");
}

TEST_CASE("a file that evaluation reads is not trained on, under any name") {
  Folder folder({"a", "b", "c", "sub/e"});
  folder.config.data.eval = {folder.at("sub/../b"), folder.at("sub")};
  CHECK(folder.read(Split::kTrain) == "a c");
  fs::create_symlink("b", folder.at("link"));
  fs::copy_file(folder.at("sub/e"), folder.at("copy"));
  CHECK(folder.read(Split::kTrain) == "a c");
  folder.config.data.eval = {folder.scratch.write("d/c.gz", "as if packed")};
  CHECK(folder.read(Split::kTrain) == "a b copy link sub/e");
}

TEST_CASE("a gzipped copy of what evaluation reads is not trained on") {
  Folder folder({"a", "my_dev.txt"});
  folder.config.data.eval = {folder.at("my_dev.txt")};
  for (const auto& [name, text] : {std::pair("copy.gz", "my_dev.txt"), {"other.gz", "my_dev.TXT"}}) {
    gzFile file = gzopen(folder.at(name).c_str(), "wb");
    gzputs(file, text);
    gzclose(file);
  }
  CHECK(folder.read(Split::kTrain) == "a other.gz");
}

TEST_CASE("only a file that is itself named for both is read by both") {
  Folder folder({"a", "b", "test.txt"});
  folder.config.data.train = folder.config.data.eval = {folder.at("test.txt")};
  CHECK(folder.read(Split::kTrain) == "test.txt");
  folder.config.data.eval = {folder.at("")};
  CHECK_CONTAINS(folder.error(), "data.eval reads all of that");
}

TEST_CASE("nothing that dstrain writes is data") {
  Folder folder({"a.json", "out/notes.json", "runs/x/config.resolved.json", "runs/x/summary.json",
                 "cache/notes/1", "text-0123456789abcdef.cache", "logs/tensorboard.owner", "logs/events",
                 "curves/loss.csv"});
  folder.config.data.eval.clear();
  folder.config.train.output_dir = folder.at("out");
  folder.config.data.cache_dir = folder.at("cache");
  folder.config.monitors.csv = folder.at("curves");
  CHECK(folder.read(Split::kTrain) == "a.json");

  Folder own(
      {"a.json", "summary.json", "summary.json.~1~", "metrics.jsonl", "model/config.json", "partial-1/x"});
  own.config.data.eval.clear();
  own.config.train.output_dir = own.at("");
  for (const DataFormat* format : {&kCorpusFormat, &kSquadFormat})
    CHECK(own.read(Split::kTrain, *format) == "a.json");
}

TEST_CASE("a named pipe is refused for every task, and never opened") {
  Folder folder({"a"});
  REQUIRE(mkfifo(folder.at("pipe.json").c_str(), 0600) == 0);
  folder.config.data.train = {folder.at("pipe.json")};
  for (const DataFormat* format : {&kCorpusFormat, &kSquadFormat, &kCifarFormat})
    CHECK_CONTAINS(folder.error(Split::kTrain, *format), "pipe.json is a pipe");
}

}  // namespace
}  // namespace dstrain::data
