#include "data/table/replacements.h"

#include <algorithm>

#include "base/log.h"
#include "base/units.h"

namespace dstrain::data {

void Replacements::warn(std::string_view source, std::span<const DataFile> files) const {
  if (count == 0) return;
  log::warn(
      "{}: invalid UTF-8 was replaced by U+FFFD in {} {}, first at {}:{}; if the file has another encoding, "
      "convert it with iconv",
      source, format_count(count), count == 1 ? "place" : "places",
      files[std::min<std::size_t>(first_file, files.size() - 1)].path.string(), first_line);
}

}  // namespace dstrain::data
