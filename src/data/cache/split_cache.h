#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "data/cache/cache.h"
#include "data/splits/data_file.h"

namespace dstrain::data {

/// All that a split's tables are made from.
struct CacheInputs {
  std::string_view kind;  ///< The start of the file's name.
  Split split = Split::kTrain;
  std::span<const DataFile> files;  ///< None for synthetic data, which is not saved.
  /// All else that the tables depend on: the reader's version, the tokenizer's fingerprint and the options.
  std::string settings;
  std::int64_t max_bytes = kNoLimit;  ///< The tables depend on no more of the files.
};

/// The tables that were made from a split's files, read from their cache as they are needed. Copies are
/// cheap, and threads may share one.
class SplitCache {
 public:
  /// Has `write` make the tables if the cache is missing or damaged. Its key covers the files' content and
  /// formats, and not where they lie, their times or their compression. Any number of processes may call this
  /// at once. Throws InputError, also for an archive, and if the files change meanwhile.
  SplitCache(const CacheInputs& inputs, const config::Data& options, const CacheRequest& request,
             const WriteTables& write);

  /// Records [first, first + count) of a table. Throws InputError if the cache has been damaged since it was
  /// opened.
  template <class Record>
  [[nodiscard]] std::vector<Record> read(std::size_t table, std::int64_t first, std::int64_t count) const
      try {
    return file_->read<Record>(table, first, count);
  } catch (const InputError& error) {
    refuse_damage(error);
  }
  template <class Record>
  [[nodiscard]] std::vector<Record> read_all(std::size_t table) const {
    return read<Record>(table, 0, info(table).bytes / sizeof(Record));
  }

  /// The same into the caller's memory.
  void read_bytes(std::size_t table, std::int64_t offset, std::span<std::byte> bytes) const try {
    file_->read_bytes(table, offset, bytes);
  } catch (const InputError& error) {
    refuse_damage(error);
  }
  void prefetch(std::size_t table, std::int64_t offset, std::int64_t count) const {
    file_->prefetch(table, offset, count);
  }

  [[nodiscard]] const TableInfo& info(std::size_t table) const { return file_->info(table); }
  /// Where the tables are kept and whether this process built them.
  [[nodiscard]] const CacheStatus& status() const { return status_; }

 private:
  [[noreturn]] static void refuse_damage(const InputError& error) {
    throw InputError("{}; delete it, and the same command builds it again and goes on", error.what());
  }

  std::shared_ptr<const CacheFile> file_;
  CacheStatus status_;
};

}  // namespace dstrain::data
