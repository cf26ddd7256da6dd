#pragma once

#include <string_view>

namespace dstrain::report {

/// web/page.html with its styles and scripts filled in. embed.cmake writes its definition.
std::string_view page_template();

}  // namespace dstrain::report
