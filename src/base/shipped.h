#pragma once

#include <string>
#include <string_view>

namespace dstrain {

/// For messages: how to name a file that comes with dstrain, such as "scripts/download", in a shell in the
/// working directory. That is `path` itself in the checkout, and the full path elsewhere or once installed.
std::string shipped(std::string_view path);

}  // namespace dstrain
