#include "data/table/json_record.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "jinja/json.h"

namespace dstrain::data {
namespace {

/// Whether `text` starts with a \uXXXX that is one of the 1,024 surrogates from `first` on.
bool starts_with_surrogate(std::string_view text, int first) {
  int unit = 0;
  if (text.size() >= 6 && text.starts_with("\\u"))
    std::from_chars(text.data() + 2, text.data() + 6, unit, 16);
  return first <= unit && unit < first + 0x400;
}

std::string repaired(std::string_view json, int& halves) {
  constexpr std::array<std::string_view, 3> kWords{"NaN", "Infinity", "-Infinity"};
  std::string valid;
  const auto replace = [&](std::size_t size, std::string_view by) {
    valid += by;
    json.remove_prefix(std::min(size, json.size()));
  };
  const auto keep = [&](std::size_t size) { replace(size, json.substr(0, size)); };
  for (bool is_in_string = false; !json.empty();) {
    if (json.front() == '"') is_in_string = !is_in_string;
    if (!is_in_string) {
      const auto* word =
          std::ranges::find_if(kWords, [&](std::string_view one) { return json.starts_with(one); });
      word != kWords.end() ? replace(word->size(), "null") : keep(1);
    } else if (starts_with_surrogate(json, 0xD800) && starts_with_surrogate(json.substr(6), 0xDC00)) {
      keep(12);
    } else if (starts_with_surrogate(json, 0xD800) || starts_with_surrogate(json, 0xDC00)) {
      replace(6, "\\uFFFD");
      ++halves;
    } else {
      keep(json.front() == '\\' ? 2 : 1);
    }
  }
  return valid;
}

}  // namespace

jinja::Value parse_record(const std::string& json, TextFile& file) {
  // The library takes a NUL for the end.
  if (json.find('\0') != std::string::npos) throw InputError("not valid JSON: it has a NUL");
  if (const std::optional<jinja::Value> value = jinja::from_json(json)) return *value;
  int halves = 0;
  const std::string valid = repaired(json, halves);
  JsonError error;
  if (const std::optional<jinja::Value> value = jinja::from_json(valid, &error)) {
    while (halves-- > 0) file.count_replacement();
    return *value;
  }
  if (error.byte == valid.size())
    error.reason = file.peek().empty() ? "the file ends too soon" : "the line ends too soon";
  throw InputError("not valid JSON: {}", error.reason);
}

}  // namespace dstrain::data
