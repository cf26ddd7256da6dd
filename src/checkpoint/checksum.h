#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/files.h"

namespace dstrain::checkpoint {

struct FileSum {
  std::int64_t bytes = 0;
  std::uint64_t xxh3 = 0;  ///< What `xxhsum -H3` prints.

  bool operator==(const FileSum&) const = default;
};

/// Sums a file as its bytes go by.
class Checksum {
 public:
  Checksum();
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  [[nodiscard]] FileSum sum() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Reads all of a file. Throws InputError, naming it, if that fails.
FileSum sum_of_file(const fs::path& path);

}  // namespace dstrain::checkpoint
