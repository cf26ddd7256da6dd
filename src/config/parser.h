#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "config/node.h"
#include "config/report.h"

namespace dstrain::config {

inline constexpr std::int64_t kMaxFileBytes = 16 << 20;
inline constexpr int kMaxNesting = 32;
inline constexpr int kMaxKeys = 2000;
inline constexpr int kMaxValues = 600'000;

/// Parses a config: JSON with the leniency of Hjson, which is what DeepSpeed reads. The result is an object
/// whose members are placed at "`source`:line". A repeated key is reported and its first value kept; a syntax
/// error throws InputError.
Node parse_config(std::string_view text, const std::string& source, Report& report);

/// Parses a value from the command line: strict JSON, else a string. Everything in it is placed at `place`.
Node parse_argument(std::string_view text, const std::string& place, Report& report);

}  // namespace dstrain::config
