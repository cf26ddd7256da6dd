#include "data/splits/data_file.h"

#include "base/error.h"
#include "base/shipped.h"
#include "base/units.h"

namespace dstrain::data {

std::string first_of(const std::vector<fs::path>& paths) {
  const std::string first = paths.front().string();
  return paths.size() == 1 ? first
                           : fmt::format("{} and {} more", first, format_count(std::ssize(paths) - 1));
}

DataFile file_at(const fs::path& path, Split split) {
  std::error_code error;
  if (fs::is_other(fs::status(path, error))) {
    throw InputError("{}: {} is a pipe or a device, and data is read more than once; save it to a file",
                     key_of(split), path.string());
  }
  const std::uintmax_t size = fs::file_size(path, error);
  if (error) throw InputError("{}: cannot read {}: {}", key_of(split), path.string(), error.message());
  return {path, static_cast<std::int64_t>(size)};
}

void refuse_unread_format(const fs::path& path, std::string_view task_reads, std::string_view convert_table) {
  struct Format {
    std::string_view extension, name, advice;
  };
  const Format formats[] = {
      {".bz2", "compressed with bzip2",
       "unpack it with `bunzip2`, or if it is a Wikipedia dump, turn it into text with `wikiextractor`"},
      {".xz", "compressed with xz", "unpack it with `unxz`"},
      {".zst", "compressed with zstd", "unpack it with `unzstd`"},
      {".zip", "a zip archive", "unpack it with `unzip` and name the folder"},
      {".7z", "a 7z archive", "unpack it with `7z x` and name the folder"},
      {".tar", "a tar archive", "unpack it with `tar xf` and name the folder"},
      {".tgz", "a tar archive", "unpack it with `tar xf` and name the folder"},
      {".parquet", "a Parquet file", convert_table},
      {".arrow", "an Arrow file", convert_table}};
  const std::string extension = extension_of(path);
  for (const Format& format : formats) {
    if (format.extension != extension) continue;
    throw InputError("{} is {}, and dstrain reads {}; {}", path.string(), format.name, task_reads,
                     format.advice);
  }
}

std::string advise_download(std::string_view name, const fs::path& usual_folder,
                            const std::optional<fs::path>& folder, Split split) {
  const std::string command = fmt::format("{} {}", shipped("scripts/download"), name);
  if (!folder) {
    return fmt::format("correct the path, or fetch a data set into {} with `{}` and point {} there",
                       usual_folder.string(), command, key_of(split));
  }
  return fmt::format(
      "fetch it with `{}{}`", command,
      folder == usual_folder ? "" : " --dir " + shell_quote(folder->empty() ? "." : folder->string()));
}

}  // namespace dstrain::data
