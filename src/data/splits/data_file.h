#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/text.h"
#include "data/split.h"

/// What the readers of all data formats share.
namespace dstrain::data {

/// In place of a cap on examples, tokens or bytes.
constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
/// The limit of a file that is read into memory, once it is inflated.
constexpr std::int64_t kMaxLoadedBytes = std::int64_t{1} << 30U;

struct DataFile {
  fs::path path;
  std::int64_t size = 0;  ///< On disk.
};

/// Throws InputError unless it is a file that can be read more than once.
DataFile file_at(const fs::path& path, Split split);

/// Such as "a.txt and 2 more".
std::string first_of(const std::vector<fs::path>& paths);

inline std::int64_t total_size(std::span<const DataFile> files) {
  std::int64_t size = 0;
  for (const DataFile& file : files) size += file.size;
  return size;
}

/// The extension in lower case, or the one before it if that is .gz.
inline std::string extension_of(const fs::path& file) {
  const fs::path name = ascii_lower(file.filename().string());
  return (name.extension() == ".gz" ? name.stem() : name).extension();
}

inline bool folder_has(const fs::path& folder, std::string_view name) {
  std::error_code absent;
  return fs::exists(folder / name, absent);
}

/// How to find a format's files in a folder, and what to say when there are none.
struct DataFormat {
  bool (*is_data)(const fs::path& file, Split split);
  /// Whether a subfolder is read. One that is named after a split always is.
  bool (*enters)(const fs::path& folder);
  /// What to do about a path that does not exist.
  std::string (*advice_for_missing)(const fs::path& path, Split split);
  /// What is wrong with a folder that has no such file, and what to do.
  std::string (*describe_lack)(const fs::path& folder, Split split);
  /// If a folder has any such file, its others are not read. May be null.
  bool (*is_preferred)(const fs::path& file) = nullptr;
};

/// Throws InputError if the extension of `path` is that of an archive or a table, which dstrain does not
/// read. The message says what the task reads instead, and how to unpack the archive or `convert_table`.
void refuse_unread_format(const fs::path& path, std::string_view task_reads, std::string_view convert_table);

/// Advice on a missing data set that scripts/download calls `name` and puts in `usual_folder`. `folder` is
/// where the config expects its official files, or none if the config names some other file.
std::string advise_download(std::string_view name, const fs::path& usual_folder,
                            const std::optional<fs::path>& folder, Split split);

}  // namespace dstrain::data
