#pragma once

#include <optional>
#include <string>
#include <string_view>

/// JSON strings that hold any path. A byte that is not part of valid UTF-8 is written \udc80 to \udcff, as
/// Python writes file names, so a folder's name comes back as it was.
namespace dstrain::config {

std::string quote(std::string_view text);

/// None unless `json` is one string in double quotes.
std::optional<std::string> unquote(std::string_view json);

}  // namespace dstrain::config
