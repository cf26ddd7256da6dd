#include "data/images/image_tree.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "data/images/image_file.h"
#include "data/splits/data_file.h"

namespace dstrain::data {
namespace {

bool is_clutter(const fs::path& path) {
  constexpr std::string_view kNames[] = {"__macosx",    "__pycache__", "thumbs.db",
                                         "desktop.ini", "@eadir",      "$recycle.bin"};
  const std::string name = ascii_lower(path.filename().string());
  return name.starts_with('.') || std::ranges::count(kNames, name) > 0;
}

std::vector<fs::directory_entry> sorted_entries(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!is_clutter(entry->path())) entries.push_back(*entry);
  }
  if (error) throw InputError("cannot list {}: {}", folder.string(), error.message());
  std::ranges::sort(entries, {}, [](const fs::directory_entry& entry) -> const std::string& {
    return entry.path().native();
  });
  return entries;
}

/// `open` has the real paths of the folders that are being listed, to which a link may lead back.
ImageTree read_tree(const fs::path& folder, std::vector<fs::path>& open) {
  ImageTree tree{folder};
  std::error_code unreadable;  // Listing or reading it reports that.
  open.push_back(fs::canonical(folder, unreadable));
  for (const fs::directory_entry& entry : sorted_entries(folder)) {
    const fs::path& path = entry.path();
    if (!entry.is_directory(unreadable)) {
      (has_image_extension(path) ? tree.images : tree.other_files).push_back(path);
    } else if (!folder_has(path, "config.resolved.json") &&
               std::ranges::count(open, fs::canonical(path, unreadable)) == 0) {
      ImageTree below = read_tree(path, open);
      below.is_empty() ? tree.empty_folders.push_back(path) : tree.folders.push_back(std::move(below));
    }
  }
  open.pop_back();
  return tree;
}

void collect(const ImageTree& tree, std::vector<fs::path> ImageTree::* files, std::vector<fs::path>& all) {
  all.insert(all.end(), (tree.*files).begin(), (tree.*files).end());
  for (const ImageTree& below : tree.folders) collect(below, files, all);
}

}  // namespace

ImageTree ImageTree::of(const fs::path& folder) {
  std::vector<fs::path> open;
  return read_tree(folder, open);
}

std::vector<fs::path> ImageTree::all_images() const {
  std::vector<fs::path> all;
  collect(*this, &ImageTree::images, all);
  return all;
}

std::vector<fs::path> ImageTree::all_other_files() const {
  std::vector<fs::path> all;
  collect(*this, &ImageTree::other_files, all);
  return all;
}

}  // namespace dstrain::data
