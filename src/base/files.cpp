#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <memory>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"

namespace dstrain {
namespace {

void refuse_folder(const fs::path& path) {
  std::error_code missing;
  if (fs::is_directory(path, missing))
    throw InputError("{} is a folder, where a file is needed", path.string());
}

}  // namespace

std::string last_system_error() { return std::generic_category().message(errno); }

std::string read_file(const fs::path& path, std::int64_t max_bytes) {
  refuse_folder(path);
  // zlib passes a file that is not gzip through unchanged.
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) throw InputError("cannot open {}: {}", path.string(), last_system_error());
  const auto check_size = [&](std::uintmax_t size) {
    if (std::cmp_greater(size, max_bytes)) {
      throw InputError("{} is larger than the limit of {} for such a file", path.string(),
                       format_bytes(max_bytes));
    }
  };
  std::error_code unsized;
  if (const std::uintmax_t size = fs::file_size(path, unsized); !unsized) check_size(size);

  std::string content;
  std::array<char, 1U << 16U> chunk{};
  for (int count = 0; (count = gzread(file.get(), chunk.data(), chunk.size())) > 0;) {
    content.append(chunk.data(), count);
    check_size(content.size());
  }
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (status == Z_ERRNO) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  if (status != Z_OK) {
    throw InputError("{}: the gzip stream is {} after {} bytes of content; fetch the file again",
                     path.string(), status == Z_BUF_ERROR ? "truncated" : "damaged", content.size());
  }
  return content;
}

std::string read_text_file(const fs::path& path, std::int64_t max_bytes) {
  return decode_text(read_file(path, max_bytes), path.string());
}

AtomicFile::AtomicFile(fs::path destination) : destination_(std::move(destination)) {
  std::error_code error;
  if (destination_.has_parent_path()) fs::create_directories(destination_.parent_path(), error);
  if (error) throw SystemError("cannot create {}: {}", destination_.parent_path().string(), error.message());
  // Process ids repeat across the hosts that share a file system.
  temporary_ = fmt::format("{}.{:08x}.partial", destination_.string(), std::random_device()());
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw SystemError("cannot write {}: {}", destination_.string(), last_system_error());
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw SystemError("cannot write {}: {}", destination_.string(), last_system_error());
    bytes = bytes.subspan(count);
  }
}

void AtomicFile::write_at(std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw SystemError("cannot write {}: {}", destination_.string(), last_system_error());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0 ||
      rename(temporary_.c_str(), destination_.c_str()) != 0) {
    throw SystemError("cannot write {}: {}", destination_.string(), last_system_error());
  }
  temporary_.clear();
  flush_folder(destination_.has_parent_path() ? destination_.parent_path() : ".");
}

void write_file_atomically(const fs::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

void flush_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

MappedFile::MappedFile(const fs::path& path) {
  refuse_folder(path);
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw InputError("cannot open {}: {}", path.string(), last_system_error());
  struct stat status{};
  void* address = MAP_FAILED;
  if (fstat(descriptor, &status) == 0) {
    address =
        status.st_size == 0 ? nullptr : mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  }
  const std::string cause = last_system_error();
  close(descriptor);
  if (address == MAP_FAILED) throw InputError("cannot map {}: {}", path.string(), cause);
  bytes_ = {static_cast<std::byte*>(address), static_cast<std::size_t>(status.st_size)};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

void MappedFile::release(std::span<const std::byte> part) const {
  const std::ptrdiff_t offset = part.data() - bytes_.data();
  const std::ptrdiff_t into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(bytes_.data() + offset - into_page, part.size() + into_page, MADV_DONTNEED);
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace dstrain
