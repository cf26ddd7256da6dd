#include "data/splits/folder_listing.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>
#include <span>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "data/cache/cache.h"

namespace dstrain::data {
namespace {

/// What a run writes in its folder. The first identifies such a folder.
constexpr std::string_view kRunEntries[] = {
    "config.resolved.json", "metrics.jsonl", "summary.json", "predictions.json",
    "confusion.json",       "checkpoints",   "model",        "adapter"};
/// The files that identify a folder that a run's monitors write to.
constexpr std::string_view kMonitorMarks[] = {"tensorboard.owner", "csv_monitor.owner"};
/// The files that describe a data set, without their extensions.
constexpr std::string_view kMetadataNames[] = {"readme", "license", "dataset_info", "dataset_infos"};

bool is_same(const fs::path& path, const std::optional<fs::path>& other) {
  std::error_code absent;
  return other && fs::equivalent(path, *other, absent);
}

bool is_ignored(const fs::path& path) {
  const std::string stem = ascii_lower(path.stem().string());
  std::error_code absent;
  return stem.starts_with('.') || std::ranges::count(kMetadataNames, stem) > 0 ||
         is_cache_name(path.filename().string()) ||
         (path.extension() == ".gz" && fs::is_regular_file(path.parent_path() / path.stem(), absent));
}

/// Whether a run writes `name`, if only as a temporary or as a backup such as summary.json.~1~.
bool is_run_entry(std::string_view name) {
  if (name.starts_with("partial-")) return true;
  return std::ranges::any_of(kRunEntries, [&](std::string_view entry) {
    return name == entry || (name.starts_with(entry) && (name.ends_with(".partial") || name.ends_with('~')));
  });
}

/// The split of an entry inside a folder. The folder's wins, but a held-out name in a training folder is
/// unclear.
SplitName within(SplitName folder, SplitName own) {
  if (folder == SplitName::kNone) return own;
  const bool is_held_out = own == SplitName::kValidation || own == SplitName::kTest;
  return folder == SplitName::kTrain && is_held_out ? SplitName::kUnclear : folder;
}

bool has_wildcard(const fs::path& path) { return path.native().find_first_of("*?[") != std::string::npos; }

/// What is left of a pattern inside some folder. Because of `**`, that may be several of its ends.
class PatternRest {
 public:
  using Parts = std::span<const std::string>;

  explicit PatternRest(Parts parts) { add(parts); }

  [[nodiscard]] PatternRest inside(const std::string& name) const {
    PatternRest next;
    for (const Parts rest : rests_) {
      if (rest.empty() || rest.front() == "**") {
        next.add(rest);
      } else if (fnmatch(rest.front().c_str(), name.c_str(), 0) == 0) {
        next.add(rest.subspan(1));
      }
    }
    return next;
  }

  [[nodiscard]] bool may_match() const { return !rests_.empty(); }
  [[nodiscard]] bool has_matched() const { return std::ranges::any_of(rests_, &Parts::empty); }

 private:
  PatternRest() = default;

  void add(Parts rest) {
    if (std::ranges::count(rests_, rest.size(), &Parts::size) == 0) rests_.push_back(rest);
    if (!rest.empty() && rest.front() == "**") add(rest.subspan(1));
  }

  std::vector<Parts> rests_;
};

struct Lister {
  Split split;
  const DataFormat& format;
  const config::Config& config;
  std::vector<fs::path> open_folders;
  FolderListing listing;

  void list(const fs::path& folder, SplitName name, const PatternRest& pattern) {
    std::error_code error;
    const fs::path place = folder.empty() ? "." : folder;
    const fs::path real = fs::canonical(place, error);
    if (std::ranges::count(open_folders, real) != 0) return;  // A link has led back.
    open_folders.push_back(real);
    const std::vector<FolderEntry> entries = entries_of(place, pattern);
    const std::vector<SplitName> names = read_split_names(entries);
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const fs::path path = folder / entries[i].name;
      if (!entries[i].is_folder) {
        listing.files.push_back({path, within(name, names[i])});
      } else if (!pattern.has_matched() || format.enters(path) ||
                 (names[i] != SplitName::kNone && names[i] != SplitName::kUnclear)) {
        list(path, within(name, names[i]), pattern.inside(entries[i].name));
      }
    }
    open_folders.pop_back();
  }

  [[nodiscard]] bool is_run(const fs::path& folder) const {
    return is_same(folder, config.train.output_dir) || folder_has(folder, kRunEntries[0]);
  }

  [[nodiscard]] bool is_other_output(const fs::path& folder) const {
    const fs::path& cache = config.data.cache_dir;
    return is_same(folder, cache) || (!cache.empty() && is_same(folder, cache / "notes")) ||
           is_same(folder, config.monitors.tensorboard) || is_same(folder, config.monitors.csv) ||
           std::ranges::any_of(kMonitorMarks,
                               [&](std::string_view mark) { return folder_has(folder, mark); });
  }

  /// Whether a file is read, in a folder where `pattern` is left.
  [[nodiscard]] bool is_data(const fs::path& file, const PatternRest& pattern) const {
    return (pattern.has_matched() ? format.is_data(file, split)
                                  : pattern.inside(file.filename()).has_matched()) &&
           !is_same(file, config.monitors.flops.output_file);
  }

  /// The data files and subfolders of `folder`, in order of name.
  std::vector<FolderEntry> entries_of(const fs::path& folder, const PatternRest& pattern) {
    const bool is_in_run = is_run(folder);
    std::vector<FolderEntry> entries;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
      const fs::path& path = entry->path();
      if (is_ignored(path) || (is_in_run && is_run_entry(path.filename().string()))) continue;
      if (!pattern.inside(path.filename()).may_match()) continue;
      std::error_code unreadable;
      const bool is_folder = entry->is_directory(unreadable);
      if (is_folder && is_run(path)) {
        if (format.enters(path)) listing.runs.push_back(path);
      } else if (is_folder ? !is_other_output(path) : is_data(path, pattern)) {
        entries.push_back({path.filename().string(), is_folder});
      }
    }
    if (error) throw InputError("{}: cannot list {}: {}", key_of(split), folder.string(), error.message());
    std::ranges::sort(entries, {}, &FolderEntry::name);
    return entries;
  }
};

}  // namespace

FolderListing list_folder(const fs::path& folder, Split split, const DataFormat& format,
                          const config::Config& config) {
  Lister lister{split, format, config};
  lister.list(folder, SplitName::kNone, PatternRest(PatternRest::Parts()));
  return std::move(lister.listing);
}

bool is_pattern(const fs::path& path) {
  std::error_code absent;
  return has_wildcard(path) && !fs::exists(path, absent);
}

FolderListing list_matches(const fs::path& pattern, Split split, const DataFormat& format,
                           const config::Config& config) {
  fs::path folder;
  std::vector<std::string> parts;
  for (const fs::path& part : pattern) {
    if (parts.empty() && !is_pattern(folder / part)) {
      folder /= part;
    } else if (!part.empty()) {
      parts.push_back(part);
    }
  }
  Lister lister{split, format, config};
  if (std::error_code absent; folder.empty() || fs::is_directory(folder, absent))
    lister.list(folder, SplitName::kNone, PatternRest(parts));
  return std::move(lister.listing);
}

}  // namespace dstrain::data
