#include "data/images/class_folders.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>

#include "base/error.h"
#include "base/log.h"
#include "data/images/image_tree.h"
#include "data/splits/folder_listing.h"
#include "data/splits/splits.h"

namespace dstrain::data {
namespace {

using Trees = std::vector<const ImageTree*>;

constexpr std::string_view kNameFolders =
    "Name the folders that hold the class folders in data.train and data.eval";

/// In Unicode's composed form, which is what people type. macOS stores the decomposed one.
std::string class_name_of(const fs::path& folder) {
  const std::string name = folder.filename();
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> composed(
      utf8proc_NFC(reinterpret_cast<const utf8proc_uint8_t*>(name.c_str())), std::free);
  if (!composed) throw InputError("the name of the class folder {} is not UTF-8. Rename it", folder.string());
  return reinterpret_cast<const char*>(composed.get());
}

bool is_held_out(SplitName name) { return name == SplitName::kValidation || name == SplitName::kTest; }

/// Finds the class folders of one split.
class ClassFinder {
 public:
  ClassFinder(Split split, std::span<const std::string> known_classes)
      : split_(split), known_classes_(known_classes) {}

  void add_source(const ImageTree& source) {
    const ImageTree& root = unwrapped(&source);
    std::map<SplitName, Trees> by_split = sort_subfolders(root);
    using enum SplitName;
    if (by_split[kNone].size() == root.folders.size()) return add_classes(root, by_split[kNone]);
    const SplitName scored = by_split[kValidation].empty() ? kTest : kValidation;
    const Trees& read = by_split[split_ == Split::kTrain ? kTrain : scored];
    if (split_ == Split::kTrain && read.empty() && !by_split[kNone].empty())
      return add_classes(root, by_split[kNone]);
    if (read.empty()) {
      throw InputError("{}: the folder {} has {}. {}", key_of(split_), root.path.string(),
                       split_ == Split::kTrain
                           ? "only held-out images"
                           : "no held-out class folders; data.eval_fraction can hold some out",
                       kNameFolders);
    }
    for (const ImageTree* folder : read) {
      const ImageTree& parent = unwrapped(folder);
      Trees classes;
      for (const ImageTree& each : parent.folders) classes.push_back(&each);
      add_classes(parent, classes);
    }
  }

  [[nodiscard]] ClassFolders finish() && {
    std::vector<std::pair<std::size_t, std::int32_t>> turns;  // The place in its class, and the class.
    std::vector<const std::vector<fs::path>*> of_class;
    for (const auto& [name, images] : images_) {
      for (std::size_t place = 0; place < images.size(); ++place) turns.emplace_back(place, of_class.size());
      of_class.push_back(&images);
      found_.classes.push_back({name, places_.at(name)});
    }
    std::ranges::sort(turns);
    for (const auto& [place, label] : turns) {
      found_.files.push_back(file_at((*of_class[label])[place], split_));
      found_.labels.push_back(label);
    }
    return std::move(found_);
  }

 private:
  /// A folder that holds a known class is a split's, even where there is a class of its name.
  [[nodiscard]] bool is_known_class(const ImageTree& folder) const {
    const auto is_listed = [&](const ImageTree& tree) {
      return !known_classes_.empty() && std::ranges::count(known_classes_, class_name_of(tree.path)) > 0;
    };
    return is_listed(folder) && std::ranges::none_of(folder.folders, is_listed);
  }

  /// Steps into a lone folder of folders, which is how archives unpack.
  [[nodiscard]] const ImageTree& unwrapped(const ImageTree* tree) const {
    for (; tree->folders.size() == 1; tree = &tree->folders.front()) {
      const ImageTree& only = tree->folders.front();
      const bool is_split =
          split_named_by(only) != SplitName::kNone && only.path.filename() != tree->path.filename();
      if (only.folders.empty() || is_known_class(only) || is_split) break;
    }
    return *tree;
  }

  [[nodiscard]] static SplitName split_named_by(const ImageTree& folder) {
    const FolderEntry entry{folder.path.filename(), /*is_folder=*/true};
    return read_split_names(std::span(&entry, 1)).front();
  }

  /// A split's folder holds folders, and a class's holds images. So "train" beside "car" is a class.
  [[nodiscard]] std::map<SplitName, Trees> sort_subfolders(const ImageTree& root) const {
    std::vector<FolderEntry> entries;
    entries.reserve(root.folders.size());
    for (const ImageTree& folder : root.folders) entries.push_back({folder.path.filename(), true});
    const std::vector<SplitName> names = read_split_names(entries);
    std::map<SplitName, Trees> by_split;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const ImageTree& folder = root.folders[i];
      const bool is_class = folder.folders.empty() || is_known_class(folder);
      by_split[is_class ? SplitName::kNone : names[i]].push_back(&folder);
    }
    Trees& others = by_split[SplitName::kNone];
    const bool has_training_folder = !by_split[SplitName::kTrain].empty();
    const auto is_unlabelled = [&](const ImageTree* folder) {
      return !is_known_class(*folder) && is_held_out(split_named_by(*folder));
    };
    if (has_training_folder) std::erase_if(others, is_unlabelled);
    Trees unclear = by_split[SplitName::kUnclear];
    std::ranges::copy_if(others, std::back_inserter(unclear), [&](const ImageTree* folder) {
      return has_training_folder || is_unlabelled(folder);
    });
    if (unclear.empty()) return by_split;
    throw InputError(
        "{}: it is not clear whether {} is a class, or a split such as train/ and test/, which needs a "
        "folder "
        "for each class. {}, or list the classes in data.labels",
        key_of(split_), unclear.front()->path.string(), kNameFolders);
  }

  void add_classes(const ImageTree& parent, const Trees& classes) {
    if (classes.empty()) {
      throw InputError(
          "{}: the images of {} are in no class folder. Put each class's images in a subfolder with its name",
          key_of(split_), parent.path.string());
    }
    found_.folders.push_back(parent.path);
    std::vector<fs::path> other_files;
    for (const ImageTree* folder : classes) {
      const std::string name = class_name_of(folder->path);
      places_.emplace(name, folder->path);
      std::ranges::move(folder->all_images(), std::back_inserter(images_[name]));
      std::ranges::move(folder->all_other_files(), std::back_inserter(other_files));
    }
    if (!parent.images.empty())
      log::warn("{}: left out, being in no class folder: {}", key_of(split_), first_of(parent.images));
    if (!parent.empty_folders.empty())
      log::info("{}: left out, having no image: {}", key_of(split_), first_of(parent.empty_folders));
    if (!other_files.empty())
      log::info("{}: left out, having no image's extension: {}", key_of(split_), first_of(other_files));
  }

  Split split_;
  std::span<const std::string> known_classes_;
  std::map<std::string, std::vector<fs::path>> images_;  ///< By class.
  std::map<std::string, std::string> places_;
  ClassFolders found_;
};

}  // namespace

std::optional<ClassFolders> list_class_folders(std::span<const std::string> sources, Split split,
                                               std::span<const std::string> known_classes) {
  std::vector<ImageTree> trees;
  for (const std::string& source : sources) {
    std::error_code absent;
    trees.push_back(fs::is_directory(source, absent) ? ImageTree::of(source) : ImageTree{source});
  }
  if (is_synthetic(sources) || std::ranges::all_of(trees, &ImageTree::is_empty)) return std::nullopt;
  ClassFinder finder(split, known_classes);
  for (const ImageTree& tree : trees) {
    if (tree.is_empty())
      throw InputError("{}: {} is not a folder with images, as the others are", key_of(split),
                       tree.path.string());
    finder.add_source(tree);
  }
  return std::move(finder).finish();
}

}  // namespace dstrain::data
