#pragma once

#include <cstdint>

#include "data/table/column.h"

namespace dstrain::data {

/// How a question and its context are cut into windows, and how long an answer may be. All count tokens.
struct WindowOptions {
  std::int64_t max_length = 0;
  std::int64_t doc_stride = 0;  ///< The step from one window to the next.
  std::int64_t max_query_length = 0;
  std::int64_t max_answer_length = 0;

  bool operator==(const WindowOptions&) const = default;
};

/// Of a table with a question in each row.
struct SquadColumns {
  Column question{"question"};
  Column context{"context"};
  Column answers{"answers"};

  bool operator==(const SquadColumns&) const = default;
};

struct SquadOptions {
  WindowOptions windows;
  SquadColumns columns;

  bool operator==(const SquadOptions&) const = default;
};

}  // namespace dstrain::data
