#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "base/descriptor.h"

/// The format of every cache file: a few tables, each an array of plain records, of any size.
///
/// A file is made of 4 KiB blocks that each end in a checksum. Each table starts a block, and the last block
/// is an index of the tables. So a file is written in one pass, and a read checks only the blocks that it
/// touches.
namespace dstrain::data {

struct TableInfo {
  std::int64_t bytes = 0;
  std::uint64_t hash = 0;  ///< Of its content alone. Runs record that of their tokens, so it must not change.
};

using TableIndex = std::array<TableInfo, 8>;

/// Writes tables, one after another, to an empty file. Throws SystemError, which calls the file `name`.
class CacheWriter {
 public:
  CacheWriter(const Descriptor& file, std::string name, std::uint64_t key);

  /// Adds records to the current table.
  template <class Records>
  void append(const Records& records) {
    static_assert(std::has_unique_object_representations_v<typename Records::value_type>, "it has padding");
    append_bytes(std::as_bytes(std::span(records)));
  }
  void end_table();

  template <class... Tables>
  void write_tables(const Tables&... tables) {
    ((append(tables), end_table()), ...);
  }

  /// Writes the index, once the last table has ended.
  void finish();

 private:
  void append_bytes(std::span<const std::byte> bytes);
  void end_table_block();
  /// Pads the last block and adds its checksum. Writes the buffer out when that is full, or the file
  /// complete.
  void end_block(bool is_index);

  const Descriptor* file_;
  std::string name_;
  std::uint64_t key_;
  TableIndex index_;
  std::size_t table_ = 0;
  std::vector<std::byte> buffer_;  ///< Whole blocks, and then the start of the next.
  std::int64_t written_bytes_ = 0;
};

/// Writes the tables of a cache.
using WriteTables = std::function<void(CacheWriter&)>;

/// Reads a cache file. Threads may share one. Everything throws InputError for a file that is not as it was
/// written under `key`. The file is not mapped, since cutting a mapped file short kills its reader with
/// SIGBUS.
class CacheFile {
 public:
  /// Checks the index and the file's size.
  CacheFile(Descriptor file, std::string name, std::uint64_t key);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const TableInfo& info(std::size_t table) const { return index_.at(table); }

  /// Records [first, first + count) of a table, which must exist.
  template <class Record>
  [[nodiscard]] std::vector<Record> read(std::size_t table, std::int64_t first, std::int64_t count) const {
    std::vector<Record> records(count);
    read_bytes(table, first * sizeof(Record), std::as_writable_bytes(std::span(records)));
    return records;
  }
  /// Reads the first tables whole.
  template <class... Records>
  void read_tables(std::vector<Records>&... tables) const {
    std::size_t table = 0;
    ((tables = read<Records>(table, 0, info(table).bytes / sizeof(Records)), ++table), ...);
  }

  /// Fills `bytes` with those of a table from `offset` on.
  void read_bytes(std::size_t table, std::int64_t offset, std::span<std::byte> bytes) const;
  /// Has the system start reading `count` such bytes from the disk, and does not wait.
  void prefetch(std::size_t table, std::int64_t offset, std::int64_t count) const;

  /// Checks every block, a few at a time.
  void verify() const;

 private:
  /// Reads and checks up to a mebibyte of the blocks [first, end).
  void read_blocks(std::int64_t first, std::int64_t end, std::vector<std::byte>& blocks) const;
  [[nodiscard]] std::int64_t first_block_of(std::size_t table) const;

  Descriptor file_;
  std::string name_;
  std::uint64_t key_;
  TableIndex index_;
  std::int64_t index_block_ = 0;
};

}  // namespace dstrain::data
