#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "data/splits/data_file.h"

namespace dstrain::data {

/// Counts the invalid characters that were replaced by U+FFFD. It is a plain record, so a cache can keep it.
struct Replacements {
  std::int64_t count = 0;
  std::int64_t first_file = 0;  ///< Its place among the files, which may have moved since.
  std::int64_t first_line = 0;

  void add(std::int64_t more, std::int64_t file, std::int64_t line) {
    if (count == 0) *this = {.first_file = file, .first_line = line};
    count += more;
  }
  /// Warns if there were any. `source` is the key or the flag that names `files`.
  void warn(std::string_view source, std::span<const DataFile> files) const;
};

}  // namespace dstrain::data
