#include "data/bpe.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "data/bpe_tables.h"
#include "data/unicode.h"

namespace dstrain::data {
namespace {

enum class Kind : std::uint8_t { kLetter, kNumber, kSpace, kOther };

constexpr auto kAsciiKinds = [] {
  std::array<Kind, 0x80> kinds{};
  for (int c = 0; Kind& kind : kinds) {
    kind = Kind::kOther;
    if (('a' <= c && c <= 'z') || ('A' <= c && c <= 'Z')) kind = Kind::kLetter;
    if ('0' <= c && c <= '9') kind = Kind::kNumber;
    if (c == ' ' || ('\t' <= c && c <= '\r')) kind = Kind::kSpace;
    ++c;
  }
  return kinds;
}();

Kind kind_beyond_ascii(CodePoint c) {
  constexpr CodePoint kNextLine = 0x85;
  if (has_category(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO)) return Kind::kLetter;
  if (has_category(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO)) return Kind::kNumber;
  const bool space = c == kNextLine || has_category(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
  return space ? Kind::kSpace : Kind::kOther;
}

/// The kind of the character at `offset`, which then moves past it.
inline Kind next_kind(std::string_view text, std::size_t& offset) {
  const auto byte = static_cast<std::uint8_t>(text[offset]);
  if (byte >= kAsciiKinds.size()) return kind_beyond_ascii(next_code_point(text, offset));
  ++offset;
  return kAsciiKinds[byte];
}

/// The length of the word that `text` starts with, by GPT-2's pattern:
///   's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
std::size_t word_length(std::string_view text) {
  if (text.front() == '\'') {
    for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (text.starts_with(ending)) return ending.size();
    }
  }
  std::size_t last =
      text.front() == ' ' && text.size() > 1 ? 1 : 0;  // Where the run's last character starts.
  std::size_t end = last;
  const Kind kind = next_kind(text, end);
  for (std::size_t next = end; end < text.size() && next_kind(text, next) == kind;) {
    last = std::exchange(end, next);
  }
  // A run of spaces leaves its last one to the word that follows.
  return kind == Kind::kSpace && end < text.size() && last > 0 ? last : end;
}

constexpr std::uint64_t pair_of(std::uint32_t high, std::uint32_t low) {
  return (std::uint64_t{high} << 32U) | low;
}

/// Applies the merges to one word after another, each in O(n log n).
class Merger {
 public:
  explicit Merger(const BpeTables& tables) : tables_(&tables) {}

  void encode(std::string_view word, std::vector<std::int32_t>& ids) {
    const auto size = static_cast<std::int32_t>(word.size());
    symbols_.resize(size);
    for (std::int32_t i = 0; i < size; ++i) {
      symbols_[i] = {
          .id = tables_->byte_ids[static_cast<std::uint8_t>(word[i])], .previous = i - 1, .next = i + 1};
    }
    for (std::int32_t i = 0; i < size; ++i) offer(i);
    while (!queue_.empty()) {
      std::ranges::pop_heap(queue_, std::greater());
      const auto rank = static_cast<std::int32_t>(queue_.back() >> 32U);
      const auto left = static_cast<std::int32_t>(queue_.back());
      queue_.pop_back();
      if (still_applies(tables_->merges[rank], left)) merge(left, tables_->merges[rank].result);
    }
    for (std::int32_t i = 0; i < size; i = symbols_[i].next) ids.push_back(symbols_[i].id);
  }

 private:
  /// A node of a linked list, at the index of its first byte.
  struct Symbol {
    std::int32_t id, previous, next;
  };

  [[nodiscard]] bool has_next(std::int32_t left) const { return symbols_[left].next < std::ssize(symbols_); }

  [[nodiscard]] bool still_applies(const BpeRules::Merge& rule, std::int32_t left) const {
    return symbols_[left].id == rule.left && has_next(left) && symbols_[symbols_[left].next].id == rule.right;
  }

  void offer(std::int32_t left) {
    if (left < 0 || !has_next(left)) return;
    const std::int32_t rank =
        tables_->ranks.find(pair_of(symbols_[left].id, symbols_[symbols_[left].next].id));
    if (rank == IndexMap::kAbsent) return;
    queue_.push_back(pair_of(rank, left));
    std::ranges::push_heap(queue_, std::greater());
  }

  void merge(std::int32_t left, std::int32_t result) {
    Symbol& right = symbols_[symbols_[left].next];
    right.id = -1;
    symbols_[left].id = result;
    symbols_[left].next = right.next;
    if (has_next(left)) symbols_[right.next].previous = left;
    offer(symbols_[left].previous);
    offer(left);
  }

  const BpeTables* tables_;
  std::vector<Symbol> symbols_;
  std::vector<std::uint64_t> queue_;  ///< Pairs of a rank and a position, the least first.
};

void encode_plain(const BpeTables& tables, std::string_view text, std::vector<std::int32_t>& ids) {
  Merger merger(tables);
  while (!text.empty()) {
    const std::string_view word = text.substr(0, word_length(text));
    text.remove_prefix(word.size());
    if (const std::int32_t id = tables.whole_words.find(hash_text(word));
        id != IndexMap::kAbsent && tables.bytes[id] == word) {
      ids.push_back(id);
    } else {
      merger.encode(word, ids);
    }
  }
}

/// Finds the literals of `pass`, and hands the text between them on to the next.
void encode_pass(const BpeTables& tables, std::int32_t pass, std::string_view text,
                 std::vector<std::int32_t>& ids) {
  if (pass > 1) return encode_plain(tables, text, ids);
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size(); at = std::max(at + 1, done)) {
    if (!tables.starts_literal[static_cast<std::uint8_t>(text[at])]) continue;
    const auto longest = std::ranges::find_if(tables.literals, [&](BpeRules::Literal literal) {
      return literal.pass == pass && text.substr(at).starts_with(tables.vocabulary[literal.id]);
    });
    if (longest == tables.literals.end()) continue;
    encode_pass(tables, pass + 1, text.substr(done, at - done), ids);
    ids.push_back(longest->id);
    done = at + tables.vocabulary[longest->id].size();
  }
  encode_pass(tables, pass + 1, text.substr(done), ids);
}

/// Whether a literal token may start before `cut` and end after it, perhaps beyond the end of `text`.
bool may_split_literal(const BpeTables& tables, std::string_view text, std::size_t cut) {
  return std::ranges::any_of(tables.literals, [&](BpeRules::Literal token) {
    const std::string_view literal = tables.vocabulary[token.id];
    for (std::size_t before = 1; before < literal.size() && before <= cut; ++before) {
      if (literal.starts_with(text.substr(cut - before, literal.size()))) return true;
    }
    return false;
  });
}

}  // namespace

std::string spell_byte(std::uint8_t byte) {
  // Those that Latin-1 cannot print are numbered from U+0100.
  CodePoint c = byte;
  if (byte <= ' ') c = 0x100 + byte;
  if (0x7F <= byte && byte <= 0xA0) c = 0x121 + (byte - 0x7F);
  if (byte == 0xAD) c = 0x143;
  std::string spelling;
  append_code_point(spelling, c);
  return spelling;
}

BpeTables::BpeTables(BpeRules rules)
    : BpeRules(std::move(rules)),
      ranks(merges.size()),
      whole_words(vocabulary.size()),
      bytes(vocabulary.size()) {
  for (std::size_t byte = 0; byte < byte_ids.size(); ++byte) bytes[byte_ids[byte]] = static_cast<char>(byte);
  for (std::int32_t rank = 0; const Merge& merge : merges) {
    ranks.set(pair_of(merge.left, merge.right), rank++);
    bytes[merge.result] = bytes[merge.left] + bytes[merge.right];
  }
  // Being in the vocabulary is not enough: the merges may lead a word elsewhere.
  Merger merger(*this);
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; id < std::ssize(bytes); ++id) {
    ids.clear();
    merger.encode(bytes[id], ids);
    if (ids.size() == 1 && ids.front() == id) whole_words.set(hash_text(bytes[id]), id);
  }
  std::ranges::sort(literals, std::greater(),
                    [&](Literal token) { return std::pair(vocabulary[token.id].size(), token.id); });
  for (const Literal token : literals)
    starts_literal[static_cast<std::uint8_t>(vocabulary[token.id].front())] = true;
}

Bpe::Bpe(std::shared_ptr<const BpeTables> tables) : tables_(std::move(tables)) {}

Bpe Bpe::bytes_only() {
  BpeRules rules;
  for (std::int32_t byte = 0; byte < std::ssize(rules.byte_ids); ++byte) {
    rules.vocabulary.push_back(spell_byte(byte));
    rules.byte_ids[byte] = byte;
  }
  rules.end_of_text = std::ssize(rules.vocabulary);
  rules.vocabulary.emplace_back(kEndOfText);
  rules.literals = {{.id = rules.end_of_text, .pass = 0}};
  return Bpe(std::make_shared<const BpeTables>(std::move(rules)));
}

std::string Bpe::bytes_of(std::int32_t id) const {
  const std::string& bytes = tables_->bytes.at(id);
  return bytes.empty() ? tables_->vocabulary[id] : bytes;  // A literal is spelt as it is.
}

std::int64_t Bpe::vocabulary_size() const { return std::ssize(tables_->vocabulary); }

std::int32_t Bpe::end_of_text_id() const { return tables_->end_of_text; }

std::uint64_t Bpe::fingerprint() const {
  std::uint64_t hash = hash_bytes(std::as_bytes(std::span(tables_->merges)));
  hash = hash_bytes(std::as_bytes(std::span(tables_->literals)), hash);
  for (const std::string& token : tables_->vocabulary) hash = hash_text(token, hash);
  return hash;
}

std::vector<std::int32_t> Bpe::encode(std::string_view text) const {
  DS_ASSERT(std::cmp_less(text.size(), std::numeric_limits<std::int32_t>::max()));
  std::vector<std::int32_t> ids;
  encode_pass(*tables_, 0, text, ids);
  return ids;
}

std::size_t Bpe::last_cut(std::string_view text) const {
  // A word ends where the kind of character changes, unless a space or an apostrophe leads into the next.
  for (std::size_t cut = previous_code_point(text, text.size()); cut > 0;) {
    const std::size_t previous = previous_code_point(text, cut);
    std::size_t offset = previous;
    const Kind before = next_kind(text, offset);
    const Kind after = next_kind(text, offset);
    const bool leads_on = before == Kind::kSpace || (text[previous] == '\'' && after == Kind::kLetter);
    if (before != after && !leads_on && !may_split_literal(*tables_, text, cut)) return cut;
    cut = previous;
  }
  return 0;
}

}  // namespace dstrain::data
