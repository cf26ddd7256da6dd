#include "data/token_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/hash.h"

namespace dstrain::data {
namespace {

using Bytes = std::span<const std::byte>;

static_assert(std::endian::native == std::endian::little, "a 16-bit token is the first half of its id");
static_assert(std::has_unique_object_representations_v<TokenFooter>, "the footer has no padding");

/// "DSTOKEN1" in a little-endian file. The digit is the version of this container.
constexpr std::uint64_t kMagic = 0x314E454B4F545344;
constexpr std::size_t kBlockBytes = 4096;
constexpr std::size_t kPayloadBytes = kBlockBytes - sizeof(std::uint64_t);
constexpr std::size_t kWindowBytes = 256 * kBlockBytes;  ///< Written or verified at a time.

/// A block in the wrong place, or from another file, fails too.
std::uint64_t checksum_of(Bytes block, std::uint64_t key, std::uint64_t index) {
  return hash_bytes(block.first(kPayloadBytes), key + index);
}

std::uint64_t checksum_of(const TokenFooter& footer) {
  return hash_bytes(std::as_bytes(std::span(&footer, 1)).first(offsetof(TokenFooter, checksum)));
}

bool is_sound(Bytes file, std::uint64_t key, std::size_t index) {
  const Bytes block = file.subspan(index * kBlockBytes, kBlockBytes);
  const std::uint64_t checksum = checksum_of(block, key, index);
  return std::memcmp(&block[kPayloadBytes], &checksum, sizeof checksum) == 0;
}

std::size_t block_count_of(const TokenFooter& footer) {
  return ((footer.token_count * footer.token_bytes) + kPayloadBytes - 1) / kPayloadBytes;
}

bool describes(const TokenFooter& footer, Bytes file) {
  return (footer.token_bytes == 2 || footer.token_bytes == 4) && footer.token_count >= 0 &&
         footer.token_count <= std::ssize(file) && block_count_of(footer) == file.size() / kBlockBytes;
}

void write_all(const Destination& destination, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(destination.descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw SystemError("cannot write {}: {}", destination.name, last_system_error());
    bytes = bytes.subspan(count);
  }
}

}  // namespace

TokenWriter::TokenWriter(Destination destination, std::uint64_t key, std::int64_t vocabulary_size)
    : destination_(std::move(destination)),
      footer_{.magic = kMagic, .key = key, .token_bytes = vocabulary_size <= 0x10000 ? 2 : 4} {}

void TokenWriter::append(std::span<const std::int32_t> ids) {
  for (const std::int32_t id : ids) {
    if (filled_ == 0) buffer_.resize(buffer_.size() + kBlockBytes);
    // Four bytes always fit, and the next token or the checksum overwrites any that are too many.
    std::memcpy(&buffer_[buffer_.size() - kBlockBytes + filled_], &id, sizeof id);
    filled_ += footer_.token_bytes;
    if (filled_ == kPayloadBytes) seal_block();
  }
  footer_.token_count += std::ssize(ids);
}

void TokenWriter::finish(const CorpusFacts& facts) {
  if (filled_ > 0) seal_block();
  flush();
  footer_.facts = facts;
  footer_.checksum = checksum_of(footer_);
  write_all(destination_, std::as_bytes(std::span(&footer_, 1)));
}

void TokenWriter::seal_block() {
  const std::span<std::byte> block = std::span(buffer_).last(kBlockBytes);
  const std::uint64_t checksum = checksum_of(block, footer_.key, block_count_++);
  std::memcpy(&block[kPayloadBytes], &checksum, sizeof checksum);
  filled_ = 0;
  if (buffer_.size() == kWindowBytes) flush();
}

void TokenWriter::flush() {
  write_all(destination_, buffer_);
  buffer_.clear();
}

TokenFile::TokenFile(fs::path path, std::uint64_t key) : path_(std::move(path)), file_(path_) {
  const Bytes bytes = file_.bytes();
  if (bytes.size() % kBlockBytes != sizeof footer_) {
    throw InputError("the cache {} is truncated, or has been added to", path_.string());
  }
  std::memcpy(&footer_, bytes.last(sizeof footer_).data(), sizeof footer_);
  if (footer_.checksum != checksum_of(footer_) || !describes(footer_, bytes)) {
    throw InputError("the cache {} is damaged: its checksum is wrong", path_.string());
  }
  if (footer_.magic != kMagic || footer_.key != key) {
    throw InputError("the cache {} was not made from this data by this version of dstrain", path_.string());
  }
}

void TokenFile::verify() const {
  const Bytes bytes = file_.bytes();
  for (std::size_t index = 0; index < block_count_of(footer_); ++index) {
    if (!is_sound(bytes, footer_.key, index)) {
      throw InputError("the cache {} is damaged: its checksum is wrong", path_.string());
    }
    if (const std::size_t end = (index + 1) * kBlockBytes; end % kWindowBytes == 0) {
      madvise(const_cast<std::byte*>(&bytes[end - kWindowBytes]), kWindowBytes, MADV_DONTNEED);
    }
  }
}

std::vector<std::int32_t> TokenFile::tokens(std::int64_t first, std::int64_t count) const {
  DS_ASSERT(0 <= first && 0 <= count && count <= size() - first);
  const std::int64_t per_block = std::int64_t{kPayloadBytes} / footer_.token_bytes;
  std::vector<std::int32_t> ids(count);
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t index = (first + done) / per_block;
    if (!is_sound(file_.bytes(), footer_.key, index)) {
      throw InputError(
          "the cache {} is damaged: the checksum of block {} is wrong; delete the file, and it "
          "will be built again",
          path_.string(), index);
    }
    const Bytes block = file_.bytes().subspan(index * kBlockBytes);
    for (std::int64_t slot = (first + done) % per_block; slot < per_block && done < count; ++slot) {
      std::uint32_t word = 0;
      std::memcpy(&word, &block[slot * footer_.token_bytes], sizeof word);
      ids[done++] = static_cast<std::int32_t>(footer_.token_bytes == 2 ? word & 0xFFFFU : word);
    }
  }
  return ids;
}

}  // namespace dstrain::data
