#pragma once

#include <string>
#include <vector>

#include "config/node.h"

/// What the parts of a report write with.
namespace dstrain::plan {

using Table = std::vector<std::vector<std::string>>;

/// The first column is flush left, and so is the last if it `ends_in_words`.
std::string align(const Table& rows, bool ends_in_words = false);

/// Each KEY=VALUE after --set, for a shell.
std::string flags_of(const std::vector<std::string>& overrides);

config::Node list_of(const std::vector<std::string>& texts);

}  // namespace dstrain::plan
