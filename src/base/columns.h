#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dstrain {

using TextTable = std::vector<std::vector<std::string>>;

/// A line for each row, with the columns lined up. `sides` has '<' or '>' for each column, and its last one
/// also serves for any further columns.
std::string align_columns(const TextTable& rows, std::string_view sides);

}  // namespace dstrain
