#pragma once

#include <vector>

#include "config/config.h"
#include "data/splits/data_file.h"

/// Lists a folder's data files, each with the split that its name implies.
namespace dstrain::data {

enum class SplitName : std::uint8_t {
  kNone,
  kTrain,
  kValidation,
  kTest,
  kUnclear,  ///< It may be held out, or may not.
};

struct FolderEntry {
  std::string name;
  bool is_folder = false;
};

/// Infers the split of each file in a folder from its name. "test.txt" is held out, and "test-plan.md" is an
/// ordinary document. The other names in the folder decide the cases in between.
std::vector<SplitName> read_split_names(std::span<const FolderEntry> entries);

struct ListedFile {
  fs::path path;
  SplitName split = SplitName::kNone;  ///< By its own name, or that of a folder that it is in.
};

struct FolderListing {
  std::vector<ListedFile> files;  ///< In order of path.
  std::vector<fs::path> runs;     ///< The runs' folders that were left out.
};

/// The files of `format` in `folder` and below. Left out are hidden files, a data set's README and licence,
/// an archive beside its unpacked copy, and all that dstrain writes, under `config` or in any other run.
/// Throws InputError.
FolderListing list_folder(const fs::path& folder, Split split, const DataFormat& format,
                          const config::Config& config);

/// Whether it has `*`, `?` or `[`, and is not the name of something that exists.
bool is_pattern(const fs::path& path);

/// The same for the files that match `pattern`, whatever their extensions, and those in the folders that do.
/// `**` stands for any number of folders.
FolderListing list_matches(const fs::path& pattern, Split split, const DataFormat& format,
                           const config::Config& config);

}  // namespace dstrain::data
