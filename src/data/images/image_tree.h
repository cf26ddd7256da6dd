#pragma once

#include <cstdint>
#include <vector>

#include "base/files.h"

namespace dstrain::data {

/// A folder with the images in it and below it, all in order of name. Hidden entries, those that a desktop or
/// an archiver adds, such as __MACOSX, and the folders of runs are left out. Links are followed.
struct ImageTree {
  /// Throws InputError.
  static ImageTree of(const fs::path& folder);

  /// Its own images, and then those of each subfolder.
  [[nodiscard]] std::vector<fs::path> all_images() const;
  [[nodiscard]] std::vector<fs::path> all_other_files() const;

  fs::path path;
  std::vector<fs::path> images;
  std::vector<fs::path> other_files;
  std::vector<ImageTree> folders;       ///< Those with an image in or below them.
  std::vector<fs::path> empty_folders;  ///< The others.

  [[nodiscard]] bool is_empty() const { return images.empty() && folders.empty(); }
};

}  // namespace dstrain::data
