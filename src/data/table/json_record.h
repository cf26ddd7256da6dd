#pragma once

#include <string>

#include "base/text_file.h"
#include "jinja/value.h"

namespace dstrain::data {

/// Parses JSON that has just been read from `file`, with two things that JSON forbids but Python writes: NaN
/// and Infinity become null, and half of a surrogate pair becomes U+FFFD, which `file` counts. Throws
/// InputError, without a place.
jinja::Value parse_record(const std::string& json, TextFile& file);

}  // namespace dstrain::data
