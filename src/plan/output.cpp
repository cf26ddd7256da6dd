#include "plan/output.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace dstrain::plan {

std::string align(const Table& rows, bool ends_in_words) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  if (ends_in_words) widths.back() = 0;
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    text += fmt::format("{:<{}}", row.front(), widths.front());
    for (std::size_t i = 1; i < row.size(); ++i) text += fmt::format("  {:>{}}", row[i], widths[i]);
    text += "\n";
  }
  return text;
}

std::string flags_of(const std::vector<std::string>& overrides) {
  std::string flags;
  for (const std::string& setting : overrides)
    flags += (flags.empty() ? "--set " : " --set ") + shell_quote(setting);
  return flags;
}

config::Node list_of(const std::vector<std::string>& texts) {
  config::Node list{.kind = config::Node::Kind::kList};
  for (const std::string& text : texts) list.children.push_back(config::Node::of_text(text));
  return list;
}

}  // namespace dstrain::plan
