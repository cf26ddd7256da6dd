#include "base/columns.h"

#include <fmt/format.h>

#include <algorithm>

namespace dstrain {

std::string align_columns(const TextTable& rows, std::string_view sides) {
  std::vector<std::size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += sides[std::min(i, sides.size() - 1)] == '<' ? fmt::format("{:<{}}  ", row[i], widths[i])
                                                          : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace dstrain
