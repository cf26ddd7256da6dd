#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/splits/data_file.h"

namespace dstrain::data {

/// A class that some images have.
struct ImageClass {
  std::string name;
  std::string place;  ///< Where it is first used, for messages.
};

/// Image files, each with the class that its folder names.
struct ClassFolders {
  std::vector<ImageClass> classes;
  /// The first image of each class, then the second of each, and so on, so that any start has all classes.
  std::vector<DataFile> files;
  std::vector<std::int32_t> labels;  ///< Of each file, into `classes`.
  std::vector<fs::path> folders;     ///< Those that hold the class folders.
};

/// Lists the `sources` of a split, or gives none if no folder among them has an image. A source holds class
/// folders, or folders such as train/ and val/ that do. A name in `known_classes` is never taken for a
/// split's. Logs what it leaves out. Throws InputError where the layout is not clear.
std::optional<ClassFolders> list_class_folders(std::span<const std::string> sources, Split split,
                                               std::span<const std::string> known_classes);

}  // namespace dstrain::data
