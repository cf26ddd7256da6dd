#include "data/table/formats.h"

#include <fstream>

#include "base/error.h"
#include "data/splits/data_file.h"

namespace dstrain::data {

bool is_named_json(const fs::path& path) {
  const std::string extension = extension_of(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

bool is_named_table(const fs::path& path) {
  const std::string extension = extension_of(path);
  return is_named_json(path) || extension == ".csv" || extension == ".tsv" || extension == ".parquet";
}

bool is_parquet(const fs::path& path) {
  if (is_named_table(path)) return extension_of(path) == ".parquet";
  constexpr std::string_view kStart = "PAR1\x15";  // The signature, and the first byte of a page's header.
  std::string start(kStart.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kStart;
}

void refuse_unread_table(const fs::path& path) {
  constexpr std::string_view kReads = "text, CSV, TSV, JSON and Parquet files";
  const std::string extension = extension_of(path);
  if (extension == ".xlsx" || extension == ".xls" || extension == ".ods" || extension == ".numbers")
    throw InputError("{} is a workbook, and dstrain reads {}; save its sheet as \"CSV UTF-8\"", path.string(),
                     kReads);
  if (extension != ".parquet")
    return refuse_unread_format(path, kReads,
                                "export it with `datasets.load_from_disk(...).to_parquet(...)`");
  if (ascii_lower(path.extension().string()) == ".gz")
    throw InputError("{} is a gzipped Parquet file, which cannot be read in parts; unpack it with `gunzip`",
                     path.string());
}

}  // namespace dstrain::data
