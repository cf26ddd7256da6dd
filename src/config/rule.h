#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "config/node.h"

namespace dstrain::config {

/// The values that a key takes.
struct Rule {
  enum class Type : std::uint8_t {
    kFlag,
    kWhole,
    kReal,
    kText,    ///< Not empty, unless `or_empty`.
    kChoice,  ///< One of `choices`, in any case.
    kDType,   ///< fp32, fp16 or bf16, under any of DeepSpeed's names for them.
    kBlock,   ///< An object whose content is not examined.
    kAny,
  };
  enum class Count : std::uint8_t {
    kOne,
    kTwo,   ///< A list of two.
    kSome,  ///< One value, or a list of one or more.
    kAny,   ///< One value, or a list that may be empty.
  };

  Type type = Type::kAny;
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();
  bool excludes_min = false;
  bool excludes_max = false;
  std::vector<std::string> choices;
  Count count = Count::kOne;
  bool or_false = false;
  bool or_empty = false;
};

/// `value` in the rule's one spelling, or nothing if it breaks the rule. Like DeepSpeed's strict sections, it
/// takes "500" for a number and "true" or 1 for a flag. Where a list is allowed, the result is a list.
std::optional<Node> coerce(const Rule& rule, const Node& value);

/// The rule as it completes "it must be": "a whole number from 0 to 100".
std::string describe(const Rule& rule);

}  // namespace dstrain::config
