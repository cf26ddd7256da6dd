// The rows of JSON Lines, or of a JSON list of objects.

#include <utility>

#include "base/error.h"
#include "base/unicode.h"
#include "base/units.h"
#include "data/table/json_record.h"
#include "data/table/row_source.h"

namespace dstrain::data {
namespace {

/// Finds the end of an object by its braces and quotes.
class ObjectEnd {
 public:
  /// Whether `c` is its last character. No string goes on past its line.
  bool is_at(char c) {
    if (std::exchange(is_escaped_, false)) return c == '\n';
    if (c == '"') is_in_string_ = !is_in_string_;
    if (is_in_string_) {
      is_escaped_ = c == '\\';
      return c == '\n';
    }
    depth_ += static_cast<int>(c == '{') - static_cast<int>(c == '}');
    return depth_ == 0;
  }

 private:
  int depth_ = 0;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
};

class JsonRows final : public RowSource {
 public:
  explicit JsonRows(TextFile file) : file_(std::move(file)) {}

  std::optional<SourceRow> next() override {
    for (std::string_view rest = file_.peek(); !rest.empty(); rest = file_.peek()) {
      const char c = rest.front();
      if (c == '{') return read_object();
      if (file_.accept(kByteOrderMark)) continue;  // Files that were joined keep their marks.
      if (c == (is_in_list_ ? ']' : '[')) {
        is_in_list_ = !is_in_list_;
      } else if (c != ',' && kBlanks.find(c) == std::string_view::npos) {
        refuse(line_, quoted_start(rest.substr(0, rest.find('\n'))) + " is not a JSON object");
      }
      line_ += static_cast<int>(c == '\n');
      file_.skip(1);
    }
    if (is_in_list_)
      throw InputError("{}: the file is truncated: its list does not end; fetch or write it again",
                       file_.place());
    return std::nullopt;
  }

  [[nodiscard]] const TextFile* text() const override { return &file_; }

 private:
  // An object that lacks its end runs on over later lines, and parsing it then names the fault.
  SourceRow read_object() {
    const std::int64_t line = line_;
    std::string json;
    ObjectEnd end;
    for (bool has_ended = false; !has_ended && !file_.peek().empty();) {
      const std::string_view rest = file_.peek();
      std::size_t size = 0;
      for (; size < rest.size() && !has_ended; ++size) {
        has_ended = end.is_at(rest[size]);
        line_ += static_cast<int>(rest[size] == '\n');
      }
      json += rest.substr(0, size);
      file_.skip(size);
      if (std::ssize(json) > kMaxRowBytes)
        refuse(line, "the record does not end within the limit of " + format_bytes(kMaxRowBytes));
    }
    try {
      return {parse_record(json, file_), line};
    } catch (const InputError& error) {
      refuse(line, error.what());
    }
  }

  [[noreturn]] void refuse(std::int64_t line, std::string_view cause) const {
    throw InputError("{}:{}: {}; the file must have one JSON object to a line, or one list of objects",
                     file_.path().string(), line, cause);
  }

  TextFile file_;
  std::int64_t line_ = 1;
  bool is_in_list_ = false;
};

}  // namespace

std::unique_ptr<RowSource> json_rows(TextFile file) { return std::make_unique<JsonRows>(std::move(file)); }

}  // namespace dstrain::data
