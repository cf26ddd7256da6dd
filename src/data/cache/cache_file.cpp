#include "data/cache/cache_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"

namespace dstrain::data {
namespace {

constexpr std::int64_t kBlockBytes = 4096;
constexpr std::int64_t kPayloadBytes = kBlockBytes - sizeof(std::uint64_t);
constexpr std::int64_t kBlocksPerCall = 256;  ///< Of a read or a write.

std::int64_t blocks_for(std::int64_t bytes) { return (bytes + kPayloadBytes - 1) / kPayloadBytes; }

/// The seed of a block's checksum, which makes a block in the wrong place, or from another file, fail too.
std::uint64_t seed_of(std::uint64_t key, std::int64_t block, bool is_index) {
  return (is_index ? ~key : key) + block;
}

}  // namespace

CacheWriter::CacheWriter(const Descriptor& file, std::string name, std::uint64_t key)
    : file_(&file), name_(std::move(name)), key_(key) {}

void CacheWriter::append_bytes(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::size_t room = kPayloadBytes - (buffer_.size() % kBlockBytes);
    const std::span part = bytes.first(std::min(room, bytes.size()));
    buffer_.insert(buffer_.end(), part.begin(), part.end());
    bytes = bytes.subspan(part.size());
    if (part.size() == room) end_table_block();
  }
}

void CacheWriter::end_table() {
  if (buffer_.size() % kBlockBytes != 0) end_table_block();
  ++table_;
}

void CacheWriter::finish() {
  const std::span index = std::as_bytes(std::span(index_));
  buffer_.insert(buffer_.end(), index.begin(), index.end());
  end_block(/*is_index=*/true);
}

void CacheWriter::end_table_block() {
  const std::span payload = std::span(buffer_).last(buffer_.size() % kBlockBytes);
  TableInfo& table = index_.at(table_);
  table = {.bytes = table.bytes + std::ssize(payload), .hash = hash_bytes(payload, table.hash)};
  end_block(/*is_index=*/false);
}

void CacheWriter::end_block(bool is_index) {
  const std::int64_t start = std::ssize(buffer_) / kBlockBytes * kBlockBytes;
  buffer_.resize(start + kBlockBytes);
  const std::uint64_t checksum = hash_bytes(std::span(buffer_).subspan(start, kPayloadBytes),
                                            seed_of(key_, (written_bytes_ + start) / kBlockBytes, is_index));
  std::memcpy(&buffer_[start + kPayloadBytes], &checksum, sizeof checksum);
  if (!is_index && buffer_.size() < kBlocksPerCall * kBlockBytes) return;
  if (!file_->write_at(written_bytes_, buffer_))
    throw SystemError("cannot write {}: {}", name_, last_system_error());
  written_bytes_ += std::ssize(buffer_);
  buffer_.clear();
}

CacheFile::CacheFile(Descriptor file, std::string name, std::uint64_t key)
    : file_(std::move(file)), name_(std::move(name)), key_(key) {
  const std::int64_t size = file_.is_open() ? lseek(file_.number(), 0, SEEK_END) : -1;
  if (size < 0) throw InputError("cannot open the cache {}: {}", name_, last_system_error());
  if (size == 0 || size % kBlockBytes != 0)
    throw InputError("the cache {} is truncated, or has been added to", name_);
  index_block_ = (size / kBlockBytes) - 1;
  std::vector<std::byte> block;
  read_blocks(index_block_, index_block_ + 1, block);
  std::memcpy(index_.data(), block.data(), sizeof index_);
  const auto fits = [&](const TableInfo& table) { return 0 <= table.bytes && table.bytes < size; };
  if (!std::ranges::all_of(index_, fits) || first_block_of(index_.size()) != index_block_)
    throw InputError("the cache {} is damaged: its index does not fit its size", name_);
}

void CacheFile::verify() const {
  std::vector<std::byte> blocks;
  for (std::int64_t first = 0; first < index_block_; first += kBlocksPerCall)
    read_blocks(first, index_block_, blocks);
}

void CacheFile::read_bytes(std::size_t table, std::int64_t offset, std::span<std::byte> bytes) const {
  DS_ASSERT(0 <= offset && std::ssize(bytes) <= info(table).bytes - offset);
  const std::int64_t start = first_block_of(table);
  const std::int64_t end = start + blocks_for(offset + std::ssize(bytes));
  for (std::vector<std::byte> blocks; !bytes.empty();) {
    read_blocks(start + (offset / kPayloadBytes), end, blocks);
    for (std::size_t at = 0; at < blocks.size(); at += kBlockBytes) {
      const std::int64_t count = std::min(kPayloadBytes - (offset % kPayloadBytes), std::ssize(bytes));
      std::memcpy(bytes.data(), &blocks[at + (offset % kPayloadBytes)], count);
      bytes = bytes.subspan(count);
      offset += count;
    }
  }
}

void CacheFile::prefetch(std::size_t table, std::int64_t offset, std::int64_t count) const {
  const std::int64_t first = first_block_of(table) + (offset / kPayloadBytes);
  posix_fadvise(file_.number(), first * kBlockBytes, (blocks_for(count) + 1) * kBlockBytes,
                POSIX_FADV_WILLNEED);
}

void CacheFile::read_blocks(std::int64_t first, std::int64_t end, std::vector<std::byte>& blocks) const {
  blocks.resize(std::min(end - first, kBlocksPerCall) * kBlockBytes);
  const std::int64_t count = file_.read_at(first * kBlockBytes, blocks);
  if (count < 0) throw InputError("cannot read the cache {}: {}", name_, last_system_error());
  if (count < std::ssize(blocks)) throw InputError("the cache {} was cut short while in use", name_);
  for (std::size_t at = 0; at < blocks.size(); at += kBlockBytes, ++first) {
    const std::uint64_t checksum =
        hash_bytes(std::span(blocks).subspan(at, kPayloadBytes), seed_of(key_, first, first == index_block_));
    if (std::memcmp(&blocks[at + kPayloadBytes], &checksum, sizeof checksum) != 0)
      throw InputError("the cache {} is damaged: the checksum of block {} is wrong", name_, first);
  }
}

std::int64_t CacheFile::first_block_of(std::size_t table) const {
  std::int64_t block = 0;
  for (const TableInfo& earlier : std::span(index_).first(table)) block += blocks_for(earlier.bytes);
  return block;
}

}  // namespace dstrain::data
