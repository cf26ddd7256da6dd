#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dstrain::data {

/// A column of a table that a task reads. `tasks::read_column` makes one from the config.
struct Column {
  std::string key;    ///< Its key under data.columns, such as "text".
  std::string given;  ///< The value of that key. If empty, the column is called `key`, or as on the hub.

  /// The names that it may have, the likeliest first.
  [[nodiscard]] std::vector<std::string_view> names() const;
  [[nodiscard]] bool is_called(std::string_view name) const;

  bool operator==(const Column&) const = default;
};

/// Without the white space around it.
std::string_view trimmed(std::string_view text);

/// Whether two names are the same apart from ASCII case and the white space around them.
bool is_same_name(std::string_view one, std::string_view other);

}  // namespace dstrain::data
