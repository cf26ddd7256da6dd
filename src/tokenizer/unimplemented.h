#pragma once

#include <string_view>

#include "base/error.h"
#include "base/json_file.h"

namespace dstrain::tokenizer {

/// Refuses a tokenizer because of `setting`, whose `value` would change its ids.
[[noreturn]] inline void refuse_unimplemented(const JsonNode& setting, std::string_view value,
                                              std::string_view implemented) {
  throw InputError(
      "{} is {}, which dstrain does not implement, so its ids would be wrong. It has {}. Choose a model with "
      "another tokenizer",
      setting.place(), value, implemented);
}

/// Refuses a step of tokenizer.json because of its "type".
[[noreturn]] inline void refuse_step(const JsonNode& step, std::string_view implemented) {
  refuse_unimplemented(step.at("type"), json_quote(step.at("type").text()), implemented);
}

}  // namespace dstrain::tokenizer
