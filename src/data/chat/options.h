#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/table/column.h"

namespace dstrain::data {

struct ChatColumns {
  Column messages{"messages"};
  Column prompt{"prompt"};
  Column completion{"completion"};

  [[nodiscard]] std::vector<Column> all() const { return {messages, prompt, completion}; }

  bool operator==(const ChatColumns&) const = default;
};

struct ChatOptions {
  std::int64_t max_length = 0;
  ChatColumns columns;
  std::optional<std::string> template_file;
  std::chrono::year_month_day date{};  ///< What a template takes for today.

  bool operator==(const ChatOptions&) const = default;
};

}  // namespace dstrain::data
