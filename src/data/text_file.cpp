#include "data/text_file.h"

#include <iconv.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "data/unicode.h"

namespace dstrain::data {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kReadBytes = std::size_t{1} << 16U;

/// Formats that corpora are published in, known by `magic` at `offset`.
struct Container {
  std::size_t offset;
  std::string_view magic, name, advice;
};

constexpr std::string_view kExport =
    "export its text column as JSON Lines, for example with "
    "`datasets.load_dataset(...).to_json(...)`";
constexpr std::array<Container, 9> kContainers{{
    {4, "1AY&SY", "compressed with bzip2",
     "unpack it with `bunzip2`, or if it is a Wikipedia dump, turn it into text with `wikiextractor`"},
    {0,
     "\xFD"
     "7zXZ",
     "compressed with xz", "unpack it with `unxz`"},
    {0, "\x28\xB5\x2F\xFD", "compressed with zstd", "unpack it with `unzstd`"},
    {0, "\x1F\x8B", "gzipped twice", "unpack it once with `gunzip`"},
    {0, "PK\x03\x04", "a zip archive", "unpack it with `unzip` and name the folder"},
    {0, "7z\xBC\xAF", "a 7z archive", "unpack it with `7z x` and name the folder"},
    {256, "\0ustar"sv, "a tar archive", "unpack it with `tar xf` and name the folder"},
    {0, "PAR1\x15", "a Parquet file", kExport},
    {0, "\xFF\xFF\xFF\xFF", "an Arrow file, or other binary data", kExport},
}};

void refuse_containers(const fs::path& path, std::string_view head) {
  for (const Container& container : kContainers) {
    if (!head.substr(std::min(container.offset, head.size())).starts_with(container.magic)) continue;
    throw InputError("{} is {}, and dstrain reads text and JSON Lines, plain or gzipped; {}", path.string(),
                     container.name, container.advice);
  }
}

/// Real corpora have a stray control character here and there, so one is not enough.
void refuse_binary(const fs::path& path, std::string_view head) {
  constexpr std::int64_t kFew = 4;
  constexpr std::int64_t kCharactersPerControl = 50;
  const std::int64_t controls = std::ranges::count_if(
      head, [](unsigned char c) { return c < '\t' || ('\r' < c && c < ' ' && c != '\033'); });
  if (controls < kFew + (std::ssize(head) / kCharactersPerControl) ||
      head.find('\0') == std::string_view::npos)
    return;
  throw InputError(
      "{} is binary data, not text; leave it out of the corpus, or if it is text, save it as UTF-8",
      path.string());
}

struct Sequence {
  std::size_t length;
  bool valid;
};

/// The character that non-ASCII `bytes` start with, or the longest start of one (Unicode's table 3-7).
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<std::uint8_t>(bytes.front());
  if (lead < 0xC2 || lead > 0xF4) return {.length = 1, .valid = false};
  const std::size_t needed = std::countl_one(lead);
  std::uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  std::uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  std::size_t length = 1;
  for (; length < std::min(needed, bytes.size()); ++length, low = 0x80, high = 0xBF) {
    if (const auto byte = static_cast<std::uint8_t>(bytes[length]); byte < low || byte > high) break;
  }
  return {.length = length, .valid = length == needed};
}

/// The length of the start of `bytes` that is valid and has no CR.
std::size_t clean_length(std::string_view bytes) {
  std::size_t length = 0;
  while (length < bytes.size() && bytes[length] != '\r') {
    if (static_cast<std::uint8_t>(bytes[length]) < 0x80) {
      ++length;
    } else if (const Sequence sequence = first_sequence(bytes.substr(length)); sequence.valid) {
      length += sequence.length;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace

bool mend_line_ends(std::string& text) {
  if (text.find('\n') != std::string::npos || text.find('\r') == std::string::npos) return false;
  std::ranges::replace(text, '\r', '\n');
  return true;
}

TextFile::TextFile(fs::path path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_) throw InputError("cannot open {}: {}", path_.string(), last_system_error());
  const std::string head = read_bytes();
  refuse_containers(path_, head);
  if (head.starts_with("\xFF\xFE")) utf16_order_ = "UTF-16LE";
  if (head.starts_with("\xFE\xFF")) utf16_order_ = "UTF-16BE";
  take(head);
  refuse_binary(path_, text_);
  if (mend_line_ends(text_)) lone_return_ = '\n';
  accept(kByteOrderMark);
}

bool TextFile::accept(std::string_view expected) {
  const bool found = peek(expected.size()).starts_with(expected);
  if (found) skip(expected.size());
  return found;
}

void TextFile::skip_all(std::string_view set) {
  for (std::string_view text = peek(); !text.empty() && set.find(text.front()) != std::string_view::npos;
       text = peek()) {
    skip(std::min(text.find_first_not_of(set), text.size()));
  }
}

std::string TextFile::place() const { return fmt::format("{}:{}", path_.string(), line_of(position_)); }

std::int64_t TextFile::bytes_read() const { return gzoffset(file_.get()); }

std::string TextFile::read_bytes() {
  // zlib passes a file that is not gzip through unchanged, and goes on from one gzip member to the next.
  std::string bytes(kReadBytes, '\0');
  const int count = gzread(file_.get(), bytes.data(), bytes.size());
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) throw InputError("cannot read {}: {}", path_.string(), last_system_error());
  if (status != Z_OK) {
    throw InputError("{}: the gzip stream is {} after {} bytes of content; fetch the file again",
                     path_.string(), status == Z_BUF_ERROR ? "truncated" : "damaged", gztell(file_.get()));
  }
  at_end_ = std::cmp_less(count, bytes.size());
  bytes.resize(count);
  return bytes;
}

void TextFile::decode_more() {
  first_line_ = line_of(position_);
  text_.erase(0, std::exchange(position_, 0));
  take(read_bytes());
}

void TextFile::take(std::string_view bytes) {
  (utf16_order_ ? utf16_ : unchecked_) += bytes;
  if (utf16_order_) convert_utf16();
  validate_utf8();
}

void TextFile::convert_utf16() {
  std::string converted(2 * utf16_.size(), '\0');
  char* in = utf16_.data();
  char* out = converted.data();
  std::size_t in_left = utf16_.size();
  std::size_t out_left = converted.size();
  iconv_t converter = iconv_open("UTF-8", utf16_order_);
  while (std::cmp_greater(iconv(converter, &in, &in_left, &out, &out_left), 0) &&
         (errno == EILSEQ || at_end_)) {
    const std::size_t unit = std::min<std::size_t>(2, in_left);
    in += unit;
    in_left -= unit;
    *out++ = '\xFF';  // Never valid, so it is replaced and counted like the others.
    --out_left;
  }
  iconv_close(converter);
  unchecked_.append(converted.data(), out);
  utf16_.erase(0, utf16_.size() - in_left);
}

void TextFile::validate_utf8() {
  constexpr std::size_t kLongestCharacter = 4;
  std::string_view rest = unchecked_;
  while (true) {
    const std::size_t clean = clean_length(rest);
    text_ += rest.substr(0, clean);
    rest.remove_prefix(clean);
    if (rest.size() < (at_end_ ? 1 : kLongestCharacter)) break;
    if (rest.front() == '\r') {
      if (!rest.starts_with("\r\n")) text_ += lone_return_;
      rest.remove_prefix(1);
    } else {
      count_replacement_at(text_.size());
      append_code_point(text_, kReplacementCharacter);
      rest.remove_prefix(first_sequence(rest).length);
    }
  }
  unchecked_.erase(0, unchecked_.size() - rest.size());
}

void TextFile::count_replacement_at(std::size_t offset) {
  if (replacement_count_++ == 0) first_replacement_line_ = line_of(offset);
}

std::int64_t TextFile::line_of(std::size_t offset) const {
  return first_line_ + std::ranges::count(std::string_view(text_).substr(0, offset), '\n');
}

}  // namespace dstrain::data
