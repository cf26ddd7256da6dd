#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace dstrain {

namespace fs = std::filesystem;

/// The bytes of a file, inflated if it is gzip. Throws InputError, naming the file, if it is missing,
/// unreadable, a truncated gzip stream, or longer than `max_bytes`.
std::string read_file(const fs::path& path, std::int64_t max_bytes);

/// `read_file`, as valid UTF-8 with no byte-order mark. UTF-16 is converted.
std::string read_text_file(const fs::path& path, std::int64_t max_bytes);

/// A file that appears under its name whole or not at all. It is written beside its destination, and `commit`
/// flushes and renames it. Creates missing folders. Throws SystemError naming the file and the cause.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path destination);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// In any order, and without moving the place where `write` goes on.
  void write_at(std::int64_t offset, std::span<const std::byte> bytes);
  void commit();

 private:
  fs::path destination_;
  fs::path temporary_;
  int descriptor_ = -1;
};

void write_file_atomically(const fs::path& path, std::string_view content);

/// Makes a rename in `folder` survive a power cut. Some network file systems refuse, which is no reason to
/// fail.
void flush_folder(const fs::path& folder);

/// A whole file, mapped read-only. Throws InputError if it cannot be opened.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  /// Stops counting `part` of `bytes` as resident memory. It can still be read.
  void release(std::span<const std::byte> part) const;

 private:
  std::span<std::byte> bytes_;
};

/// The text of the calling thread's `errno`.
std::string last_system_error();

}  // namespace dstrain
