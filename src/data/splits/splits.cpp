#include "data/splits/splits.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/units.h"
#include "data/splits/folder_listing.h"
#include "data/table/formats.h"

namespace dstrain::data {
namespace {

constexpr std::string_view kNameFiles = "Name the files themselves in data.train and data.eval";

/// What one entry of data.train or data.eval stands for.
struct Source {
  fs::path path;
  bool is_folder = false;
  bool names_a_split = false;  ///< Whether the folder's names tell training from held-out files.
  std::vector<DataFile> files;
  std::vector<std::string> notes;  ///< Lines for the log.
};

/// Marks a file whose name is unclear as held out if data.eval names it.
void resolve_unclear_names(std::vector<ListedFile>& files, const config::Config& config) {
  for (ListedFile& file : files) {
    const auto is_it = [&](const std::string& scored) {
      std::error_code absent;
      return fs::equivalent(scored, file.path, absent);
    };
    if (file.split == SplitName::kUnclear && std::ranges::any_of(config.data.eval, is_it))
      file.split = SplitName::kValidation;
  }
}

/// Takes out the files that the format does not prefer, and a table that is also there in another format, as
/// test.parquet beside test.jsonl. Returns them.
std::vector<fs::path> take_out_alternatives(std::vector<ListedFile>& files, const DataFormat& format) {
  const auto is_preferred = [&](const ListedFile& file) {
    return format.is_preferred != nullptr && format.is_preferred(file.path);
  };
  const auto name_of = [](fs::path path) {
    return (path.extension() == ".gz" ? path.replace_extension() : path).replace_extension();
  };
  const bool has_preferred = std::ranges::any_of(files, is_preferred);
  std::set<fs::path> tables;
  for (const ListedFile& file : files) {
    if (is_named_json(file.path)) tables.insert(name_of(file.path));
  }
  std::vector<fs::path> taken;
  for (const ListedFile& file : std::exchange(files, {})) {
    const bool is_second =
        is_named_table(file.path) && !is_named_json(file.path) && !tables.insert(name_of(file.path)).second;
    (has_preferred ? !is_preferred(file) : is_second) ? taken.push_back(file.path) : files.push_back(file);
  }
  return taken;
}

/// A pattern whose files are all named for one split, as data/test-* is, names them as if one by one.
FolderListing list_folder_or_pattern(const fs::path& path, Split split, const DataFormat& format,
                                     const config::Config& config) {
  if (!is_pattern(path)) return list_folder(path, split, format, config);
  FolderListing listing = list_matches(path, split, format, config);
  std::vector<ListedFile>& files = listing.files;
  if (files.empty())
    throw InputError("{}: no file matches {}; correct the pattern", key_of(split), path.string());
  if (std::ranges::count(files, files.front().split, &ListedFile::split) == std::ssize(files)) {
    for (ListedFile& file : files) file.split = SplitName::kNone;
  }
  return listing;
}

/// A folder or a pattern.
Source read_folder(const fs::path& folder, Split split, const DataFormat& format,
                   const config::Config& config) {
  using enum SplitName;
  auto [listed, runs] = list_folder_or_pattern(folder, split, format, config);
  const std::vector<fs::path> alternatives = take_out_alternatives(listed, format);
  resolve_unclear_names(listed, config);
  if (listed.empty()) throw InputError("{}", format.describe_lack(folder, split));
  const auto has = [&files = listed](SplitName name) {
    return std::ranges::count(files, name, &ListedFile::split) > 0;
  };
  if (has(kUnclear)) {
    throw InputError(
        "{}: it is not clear whether {} is held out from training. {}, or rename it: held-out files go in a "
        "folder called validation or test, and the others have no such word in their names",
        key_of(split), std::ranges::find(listed, kUnclear, &ListedFile::split)->path.string(), kNameFiles);
  }
  const SplitName scored = has(kValidation) ? kValidation : has(kTest) ? kTest : kNone;
  Source source{.path = folder, .is_folder = true, .names_a_split = scored != kNone};
  const bool scores_nothing = scored == kNone && has(kTrain);
  std::vector<fs::path> read;
  std::vector<fs::path> left;
  for (const auto& [path, name] : listed) {
    const bool is_read =
        split == Split::kTrain ? name == kNone || name == kTrain : name == scored && !scores_nothing;
    (is_read ? read : left).push_back(path);
    if (is_read) source.files.push_back(file_at(path, split));
  }
  if (read.empty()) {
    throw InputError(
        "{}: the folder {} has {}, such as {}. {}", key_of(split), folder.string(),
        split == Split::kTrain ? "only held-out files" : "training files and no held-out one",
        (split == Split::kTrain ? left.front() : std::ranges::find(listed, kTrain, &ListedFile::split)->path)
            .string(),
        kNameFiles);
  }
  if (!alternatives.empty())
    source.notes.push_back("left out for the files in another format: " + first_of(alternatives));
  if (!runs.empty()) source.notes.push_back("left out as a run's folder: " + first_of(runs));
  if (!left.empty()) {
    source.notes.push_back(split == Split::kTrain ? "left out as held out: " + first_of(left)
                                                  : "reading only the held-out " + first_of(read));
  }
  return source;
}

const std::vector<std::string>& entries_of(Split split, const config::Config& config) {
  return split == Split::kTrain ? config.data.train : config.data.eval;
}

std::vector<Source> read_sources(Split split, const DataFormat& format, const config::Config& config) {
  std::vector<Source> sources;
  if (is_synthetic(entries_of(split, config))) return sources;
  for (const fs::path path : entries_of(split, config)) {
    std::error_code unreadable;  // Reading it reports that.
    const fs::file_type type = fs::status(path, unreadable).type();
    if (type == fs::file_type::not_found && !is_pattern(path)) {
      const std::string packed = path.string() + ".gz";
      throw InputError("{}: {} does not exist; {}", key_of(split), path.string(),
                       fs::exists(packed, unreadable) ? packed + " does, and can be read as it is"
                                                      : format.advice_for_missing(path, split));
    }
    sources.push_back(type == fs::file_type::directory || is_pattern(path)
                          ? read_folder(path, split, format, config)
                          : Source{.path = path, .files = {file_at(path, split)}});
  }
  return sources;
}

constexpr std::size_t kComparedBytes = 4096;  ///< At a time.

/// The size once inflated, modulo 2^32, which is what the last four bytes of a gzipped file say.
std::uint32_t content_size(const DataFile& file) {
  auto size = static_cast<std::uint32_t>(file.size);
  if (file.path.extension() == ".gz")
    std::ifstream(file.path, std::ios::binary)
        .seekg(-4, std::ios::end)
        .read(reinterpret_cast<char*>(&size), 4);
  return size;
}

std::uint64_t hash_of_head(const fs::path& path) try {
  return hash_text(InputFile(path).read(kComparedBytes));
} catch (const InputError&) {
  return 0;
}

bool have_same_content(const fs::path& one, const fs::path& other) try {
  if (std::error_code unreadable; fs::equivalent(one, other, unreadable)) return true;
  InputFile first(one);
  InputFile second(other);
  for (std::string part; (part = first.read(kComparedBytes)) == second.read(kComparedBytes);) {
    if (part.empty()) return first.offset() > 0;
  }
  return false;
} catch (const InputError&) {
  return false;
}

/// A set of files that recognises each under any other name: a link, a copy, or a gzipped copy.
/// A file that cannot be read matches no other. Its reader reports it.
class FileSet {
 public:
  void add(const DataFile& file) {
    by_place_.emplace(place_of(file.path), file.path);
    if (file.size > 0) by_size_[content_size(file)].unread.push_back(file.path);
  }

  /// The member that `file` is the same as, or null.
  const fs::path* find(const DataFile& file) {
    if (by_place_.empty()) return nullptr;
    if (const auto found = by_place_.find(place_of(file.path)); found != by_place_.end())
      return &found->second;
    const auto group = by_size_.find(content_size(file));
    if (group == by_size_.end()) return nullptr;
    auto& [unread, by_head] = group->second;
    for (const fs::path& path : std::exchange(unread, {})) by_head.emplace(hash_of_head(path), path);
    const auto [first, last] = by_head.equal_range(hash_of_head(file.path));
    const auto found =
        std::find_if(first, last, [&](const auto& one) { return have_same_content(one.second, file.path); });
    return found != last ? &found->second : nullptr;
  }

 private:
  /// Members of one size. They are read only once `find` is asked about that size.
  struct Group {
    std::vector<fs::path> unread;
    std::multimap<std::uint64_t, fs::path> by_head;
  };

  /// The same for x and x.gz. Links are followed as far as the folder, and other links count as copies.
  fs::path place_of(const fs::path& file) {
    const auto [folder, is_new] = real_folders_.try_emplace(file.parent_path());
    std::error_code unreadable;
    if (is_new) folder->second = fs::canonical(fs::absolute(file).parent_path(), unreadable);
    return folder->second / (file.extension() == ".gz" ? file.stem() : file.filename());
  }

  std::map<fs::path, fs::path> real_folders_;
  std::map<fs::path, fs::path> by_place_;
  std::map<std::uint32_t, Group> by_size_;
};

[[noreturn]] void refuse_overlap(const fs::path& training, const fs::path& scored) {
  throw InputError(
      "data.train has {}, and data.eval reads all of that{}, so the training files cannot be told from the "
      "held-out ones. {}, or move the held-out files into a folder called validation",
      training.string(), scored == training ? "" : fmt::format(" ({})", scored.string()), kNameFiles);
}

/// Takes the files that evaluation reads out of a training source.
void leave_out_evaluated(Source& source, FileSet& evaluated, const config::Config& config) {
  std::vector<DataFile> kept;
  std::vector<fs::path> shared;
  const fs::path* first_match = nullptr;
  for (const DataFile& file : source.files) {
    const fs::path* match = evaluated.find(file);
    match != nullptr ? shared.push_back(file.path) : kept.push_back(file);
    if (first_match == nullptr) first_match = match;
  }
  if (first_match == nullptr) return;
  if (!source.is_folder && std::ranges::count(config.data.eval, first_match->string()) > 0) {
    return log::warn(
        "data.train and data.eval both name {}{}, so the score is on data that the model has trained on",
        source.path.string(),
        *first_match == source.path ? "" : fmt::format(" (as {})", first_match->string()));
  }
  if (kept.empty()) refuse_overlap(source.path, *first_match);
  source.files = std::move(kept);
  source.notes.push_back("left out because data.eval reads it: " + first_of(shared));
}

/// Refuses a folder that is named for both splits and holds nothing out. Evaluation alone cannot compare
/// files, because the training files may be gone.
void refuse_shared_folder(const Source& scored, const config::Config& config) {
  if (!scored.is_folder || scored.names_a_split) return;
  for (const std::string& training : config.data.train) {
    if (std::error_code absent; training == scored.path || fs::equivalent(training, scored.path, absent))
      refuse_overlap(training, training);
  }
}

}  // namespace

bool is_synthetic(std::span<const std::string> sources) {
  return sources.size() == 1 && sources.front() == "synthetic";
}

std::vector<DataFile> list_files(Split split, const DataFormat& format, const config::Config& config) {
  if (entries_of(split, config).empty())
    throw InputError("{} names no data; set it to a file or a folder", key_of(split));
  std::vector<Source> sources = read_sources(split, format, config);
  if (split == Split::kEval) {
    for (const Source& source : sources) refuse_shared_folder(source, config);
  } else if (!sources.empty()) {
    FileSet evaluated;
    for (const Source& source : read_sources(Split::kEval, format, config)) {
      for (const DataFile& file : source.files) evaluated.add(file);
    }
    for (Source& source : sources) leave_out_evaluated(source, evaluated, config);
  }
  std::vector<DataFile> files;
  for (const Source& source : sources) {
    for (const std::string& note : source.notes) log::info("{}: {}", key_of(split), note);
    files.insert(files.end(), source.files.begin(), source.files.end());
  }
  return files;
}

}  // namespace dstrain::data
