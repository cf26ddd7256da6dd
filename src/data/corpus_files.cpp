#include "data/corpus_files.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/shipped.h"
#include "base/text.h"
#include "base/units.h"
#include "data/corpus.h"
#include "data/synthetic.h"

namespace dstrain::data {
namespace {

/// What to do about `path`, which does not exist.
std::string advice_for_missing(const fs::path& path, Split split) {
  std::error_code absent;
  if (const std::string packed = path.string() + ".gz"; fs::exists(packed, absent)) {
    return fmt::format("{} does, and can be read as it is", packed);
  }
  const std::string name = path.filename().string();
  const bool official_file =
      name == "wiki.train.tokens" || name == "wiki.valid.tokens" || name == "wiki.test.tokens";
  const fs::path folder = (official_file ? path : path / "").lexically_normal().parent_path();
  if (!official_file && folder.filename() != "wikitext-2" && folder.filename() != "wikitext-103") {
    return fmt::format(
        "correct the path, or fetch WikiText into data/wikitext-2 with `{} wikitext2` and point {} there",
        shipped("scripts/download"), key_of(split));
  }
  const int edition = folder.filename().string().ends_with("103") ? 103 : 2;
  const bool usual = folder == fmt::format("data/wikitext-{}", edition);
  return fmt::format("fetch it with `{} wikitext{}{}`", shipped("scripts/download"), edition,
                     usual ? "" : " --dir " + shell_quote(folder.empty() ? "." : folder.string()));
}

/// Hidden files, a data set's own papers, and an archive that lies beside its unpacked copy.
bool is_passed_over(const fs::path& path) {
  const std::string stem = ascii_lower(path.stem().string());
  std::error_code absent;
  return stem.starts_with('.') || stem == "readme" || stem == "license" ||
         (path.extension() == ".gz" && fs::is_regular_file(path.parent_path() / path.stem(), absent));
}

/// `outer` holds the folders that are being listed, to which a link may lead back.
void list_folder(const fs::path& folder, Split split, std::vector<fs::path> outer,
                 std::vector<fs::path>& paths) {
  std::error_code error;
  const fs::path real = fs::canonical(folder, error);
  if (std::ranges::count(outer, real) != 0) return;
  outer.push_back(real);
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (is_passed_over(entry->path())) continue;
    if (std::error_code unreadable; entry->is_directory(unreadable)) {
      list_folder(entry->path(), split, outer, paths);
    } else {
      paths.push_back(entry->path());
    }
  }
  if (error) throw InputError("{}: cannot list {}: {}", key_of(split), folder.string(), error.message());
}

enum class Role : std::uint8_t { kUnnamed, kTrain, kValid, kTest };

/// By the first telling word in a path such as wiki.valid.tokens or train/00.jsonl.
Role role_of(const fs::path& relative) {
  std::string word;
  for (const unsigned char c : ascii_lower(relative.string()) + '/') {
    if (std::isalpha(c) != 0) {
      word += static_cast<char>(c);
      continue;
    }
    if (word == "train" || word == "training") return Role::kTrain;
    if (word == "valid" || word == "validation" || word == "val" || word == "dev" || word == "eval")
      return Role::kValid;
    if (word == "test") return Role::kTest;
    word.clear();
  }
  return Role::kUnnamed;
}

/// Whoever names the folder of a download does not mean to train on its held-out files.
void keep_split(const fs::path& folder, Split split, std::vector<fs::path>& paths) {
  const auto role = [&](const fs::path& path) { return role_of(path.lexically_relative(folder)); };
  const auto count = [&](Role wanted) { return std::ranges::count(paths, wanted, role); };
  if (count(Role::kTrain) == 0 || count(Role::kValid) + count(Role::kTest) == 0) return;

  const Role held_out = count(Role::kValid) > 0 ? Role::kValid : Role::kTest;
  const Role wanted = split == Split::kTrain ? Role::kTrain : held_out;
  // Among many books, one about a train and one about a test do not make the others count for nothing.
  const bool keep_unnamed = split == Split::kTrain && 2 * count(Role::kUnnamed) > std::ssize(paths);
  const std::int64_t all = std::ssize(paths);
  std::erase_if(paths, [&](const fs::path& path) {
    return role(path) != wanted && (role(path) != Role::kUnnamed || !keep_unnamed);
  });
  log::info("{}: {} holds both training and held-out files; reading only {}{}", key_of(split),
            folder.string(), paths.front().lexically_relative(folder).string(),
            paths.size() == 1 ? ""
                              : fmt::format(" and {} more of the {}", format_count(std::ssize(paths) - 1),
                                            format_count(all)));
}

std::vector<fs::path> paths_of(const fs::path& source, Split split) {
  if (std::error_code unreadable; !fs::is_directory(source, unreadable)) return {source};
  std::vector<fs::path> paths;
  list_folder(source, split, {}, paths);
  if (paths.empty()) {
    throw InputError(
        "{}: the corpus is empty: the folder {} has no files to read; name a text or JSON Lines "
        "file, or a folder of them",
        key_of(split), source.string());
  }
  std::ranges::sort(paths);
  keep_split(source, split, paths);
  return paths;
}

std::int64_t size_of(const fs::path& path, Split split) {
  std::error_code error;
  if (fs::is_other(fs::status(path, error))) {
    throw InputError("{}: {} is a pipe or a device, and a corpus is read more than once; save it to a file",
                     key_of(split), path.string());
  }
  const std::uintmax_t size = fs::file_size(path, error);
  if (error) throw InputError("{}: cannot read {}: {}", key_of(split), path.string(), error.message());
  return static_cast<std::int64_t>(size);
}

}  // namespace

void check_corpus_sources(std::span<const std::string> sources, Split split) {
  if (is_synthetic(sources)) return;
  for (const fs::path source : sources) {
    if (std::error_code unreadable; fs::status(source, unreadable).type() == fs::file_type::not_found) {
      throw InputError("{}: {} does not exist; {}", key_of(split), source.string(),
                       advice_for_missing(source, split));
    }
  }
}

std::vector<CorpusFile> list_corpus_files(std::span<const std::string> sources, Split split) {
  if (sources.empty()) throw InputError("{} names no data; set it to a text file or a folder", key_of(split));
  check_corpus_sources(sources, split);
  std::vector<CorpusFile> files;
  for (const std::string& source : sources) {
    for (const fs::path& path : paths_of(source, split)) files.push_back({path, size_of(path, split)});
  }
  return files;
}

std::int64_t total_size(std::span<const CorpusFile> files) {
  std::int64_t size = 0;
  for (const CorpusFile& file : files) size += file.size;
  return size;
}

}  // namespace dstrain::data
