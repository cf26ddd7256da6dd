#include "data/images/class_folders.h"

#include <fmt/ranges.h>

#include "support/support.h"

namespace dstrain::test {
namespace {

using data::Split;

/// A folder of empty files, since listing reads none.
class Photos {
 public:
  Photos(std::initializer_list<std::string> files) {
    for (const std::string& file : files) scratch_.write(file, "");
  }

  [[nodiscard]] const fs::path& path() const { return scratch_.path(); }

  /// Such as "cat:a.jpg dog:b.jpg".
  [[nodiscard]] std::string list(Split split, const std::vector<std::string>& known = {}) const {
    const auto found = data::list_class_folders(std::vector{path().string()}, split, known);
    if (!found) return "none";
    std::vector<std::string> words;
    words.reserve(found->files.size());
    for (std::size_t i = 0; i < found->files.size(); ++i)
      words.push_back(found->classes[found->labels[i]].name + ":" + found->files[i].path.filename().string());
    return fmt::format("{}", fmt::join(words, " "));
  }

  [[nodiscard]] std::string error(Split split) const {
    return input_error_of([&] { std::ignore = list(split); });
  }

 private:
  ScratchFolder scratch_;
};

TEST_CASE("classes take turns, and what a desktop adds to a folder is left out") {
  const Photos photos{"dog/b.JPG",
                      "dog/a.png",
                      "dog/2024/c.webp",
                      "cat/test_1.jpeg",
                      "cat/.DS_Store",
                      "cat/._a.jpg",
                      "cat/Thumbs.db",
                      "cat/notes.txt",
                      "__MACOSX/cat/a.jpg",
                      "empty/readme.txt",
                      "cover.png",
                      ".trash/a.jpg",
                      "run/config.resolved.json",
                      "run/plot.png"};
  fs::create_directory_symlink(photos.path(), photos.path() / "dog/back");
  CHECK(photos.list(Split::kTrain) == "cat:test_1.jpeg dog:a.png dog:b.JPG dog:c.webp");
  CHECK(Photos{"a/notes.txt"}.list(Split::kTrain) == "none");
}

TEST_CASE("a class's name is composed, in any script") {
  CHECK(Photos{"cafe\u0301/a.jpg", "\u732b/b.jpg"}.list(Split::kTrain) == "caf\u00e9:a.jpg \u732b:b.jpg");
  CHECK_CONTAINS((Photos{"caf\xE9/a.jpg", "b/b.jpg"}.error(Split::kTrain)), "is not UTF-8");
}

TEST_CASE("folders of splits may lie above the classes, however an archive wraps them") {
  const Photos usual{"train/cat/a.jpg", "train/train/b.jpg", "val/cat/c.jpg", "test/cat/d.jpg"};
  CHECK(usual.list(Split::kTrain) == "cat:a.jpg train:b.jpg");
  CHECK(usual.list(Split::kTrain, {"cat", "train"}) == "cat:a.jpg train:b.jpg");
  CHECK(usual.list(Split::kEval) == "cat:c.jpg");
  const Photos wrapped{"all/seg_train/seg_train/cat/a.jpg", "all/seg_test/seg_test/cat/b.jpg"};
  CHECK(wrapped.list(Split::kTrain) == "cat:a.jpg");
  CHECK(wrapped.list(Split::kEval) == "cat:b.jpg");
  const Photos beside{"cat/a.jpg", "dog/b.jpg", "Validation/cat/c.jpg"};
  CHECK(beside.list(Split::kTrain) == "cat:a.jpg dog:b.jpg");
  CHECK(beside.list(Split::kEval) == "cat:c.jpg");
  const Photos contest{"train/cat/a.jpg", "test/b.jpg"};
  CHECK(contest.list(Split::kTrain) == "cat:a.jpg");
  CHECK_CONTAINS(contest.error(Split::kEval), "no held-out class folders");
}

TEST_CASE("a class may be named like a split, and where that is not clear the folder is refused") {
  CHECK(Photos{"car/a.jpg", "train/b.jpg", "test_tube/c.jpg"}.list(Split::kTrain) ==
        "car:a.jpg test_tube:c.jpg train:b.jpg");
  const Photos unlabelled{"train/a.jpg", "test/b.jpg"};
  CHECK_CONTAINS(unlabelled.error(Split::kTrain), "test is a class, or a split");
  CHECK(unlabelled.list(Split::kTrain, {"train", "test"}) == "test:b.jpg train:a.jpg");
  const Photos nested{"car/old/a.jpg", "train/steam/b.jpg"};
  CHECK_CONTAINS(nested.error(Split::kTrain), "car is a class, or a split");
  CHECK(nested.list(Split::kTrain, {"car", "train"}) == "car:a.jpg train:b.jpg");
  CHECK_CONTAINS((Photos{"a.jpg", "b.jpg"}.error(Split::kTrain)), "are in no class folder");
}

}  // namespace
}  // namespace dstrain::test
