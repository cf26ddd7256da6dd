#include "data/table/literal.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>

#include "base/unicode.h"
#include "data/table/column.h"
#include "jinja/json.h"

namespace dstrain::data {
namespace {

/// Reads what Python's `repr` writes. Each function returns none for anything else.
class LiteralParser {
 public:
  using Parsed = std::optional<jinja::Value>;

  explicit LiteralParser(std::string_view text) : rest_(text) {}

  Parsed parse() && {
    const Parsed parsed = value(0);
    return rest_.empty() ? parsed : std::nullopt;
  }

 private:
  bool accept(std::string_view symbol) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kBlanks), rest_.size()));
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  Parsed value(int depth) {
    if (depth > kMaxJsonDepth) return std::nullopt;
    if (accept("[")) return list("]", depth);
    if (accept("(")) return list(")", depth);
    if (accept("{")) return dict(depth);
    if (accept("'")) return string('\'');
    if (accept("\"")) return string('"');
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" \t\r\n,:()[]{}"));
    rest_.remove_prefix(word.size());
    if ((word == "array" || word.starts_with("np.")) && accept("(")) return first_argument(depth);
    if (word == "None" || word == "nan") return jinja::None{};
    if (word == "True" || word == "False") return word == "True";
    return jinja::from_json(word);
  }

  /// NumPy writes no commas.
  Parsed list(std::string_view end, int depth) {
    jinja::Items items;
    for (; !accept(end); accept(",")) {
      Parsed item = value(depth + 1);
      if (!item) return std::nullopt;
      items.push_back(*std::move(item));
    }
    return items;
  }

  Parsed dict(int depth) {
    jinja::Entries entries;
    std::set<std::string_view> keys;
    for (; !accept("}"); accept(",")) {
      const Parsed key = value(depth + 1);
      if (!key || key->text() == nullptr || !keys.insert(key->text()->bytes()).second || !accept(":"))
        return std::nullopt;
      const Parsed item = value(depth + 1);
      if (!item) return std::nullopt;
      entries.emplace_back(*key, *item);
    }
    return entries;
  }

  /// Of `array([1], dtype=int32)` or `np.int64(1)`.
  Parsed first_argument(int depth) {
    const Parsed argument = value(depth + 1);
    if (accept(",")) rest_.remove_prefix(std::min(rest_.find(')'), rest_.size()));
    return accept(")") ? argument : std::nullopt;
  }

  Parsed string(char quote) {
    std::string text;
    while (!rest_.empty()) {
      const char c = rest_.front();
      rest_.remove_prefix(1);
      if (c == quote) return jinja::text_value(text);
      if (c != '\\') {
        text += c;
      } else if (rest_.empty() || !unescape(text)) {
        break;
      }
    }
    return std::nullopt;
  }

  bool unescape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"nrt";
    constexpr std::string_view kMeanings = "\\'\"\n\r\t";
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    if (const std::size_t at = kLetters.find(letter); at != std::string_view::npos) {
      text += kMeanings[at];
      return true;
    }
    const std::size_t power = std::string_view("xuU").find(letter);
    if (power == std::string_view::npos) return false;
    const std::string_view digits = rest_.substr(0, 2U << power);
    CodePoint c = -1;
    if (std::from_chars(digits.begin(), digits.end(), c, 16).ptr != digits.end() || c < 0) return false;
    append_code_point(text, utf8proc_codepoint_valid(c) ? c : kReplacementCharacter);
    rest_.remove_prefix(digits.size());
    return true;
  }

  std::string_view rest_;
};

}  // namespace

jinja::Value unpacked(const jinja::Value& cell) {
  const std::string_view text = cell.text() != nullptr ? trimmed(cell.text()->bytes()) : "";
  if (!text.starts_with('[') && !text.starts_with('{')) return cell;
  if (const std::optional<jinja::Value> json = jinja::from_json(text)) return *json;
  return LiteralParser(text).parse().value_or(cell);
}

}  // namespace dstrain::data
