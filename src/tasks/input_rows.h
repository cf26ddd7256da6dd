#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/files.h"
#include "jinja/value.h"

/// The rows that `dstrain predict --input` gives to a task.
namespace dstrain::tasks {

struct InputRow {
  std::string place;          ///< For messages: "tickets.csv:12".
  nlohmann::ordered_json id;  ///< What the input calls the row: its id, or an image's path. Null for nothing.
  /// By `InputColumn::key`, or as the task's own reader gives them. An optional column may be absent.
  nlohmann::ordered_json fields;
  jinja::Value cells;       ///< All of a table's row, as a dict.
  std::int64_t number = 0;  ///< From 1, in the input's order. A reader leaves it to its caller.

  /// The field as text, which may be empty. Throws InputError, with the place, if it is a list or an object.
  [[nodiscard]] std::string text(const std::string& key) const;
};

using RowVisitor = std::function<void(InputRow row)>;

struct InputColumn {
  /// What its field is. One of `kAny` has none: the task reads `InputRow::cells`.
  enum class Content : std::uint8_t { kText, kList, kAny };

  std::string key;   ///< Under data.columns: "text".
  std::string name;  ///< That key's value. Empty for the usual names.
  bool required = true;
  Content content = Content::kText;
};

/// Where a task's rows come from.
struct InputFormat {
  /// What it reads of a table. A file of plain text has a row on each line, which is the first column.
  std::vector<InputColumn> columns;
  /// Reads a format of the task's own, such as CoNLL or a folder of images, and streams its rows to `visit`.
  /// Returns false, having visited none, if `input` is not in that format. Every rank reads all rows, so
  /// costly work such as decoding belongs in `Task::predict_rows`.
  std::function<bool(const fs::path& input, const RowVisitor& visit)> read_own;
  bool is_batched = true;  ///< If not, a batch is one row, so that the ranks share even a few.
};

}  // namespace dstrain::tasks
