#include "base/scratch_file.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <random>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/units.h"

namespace dstrain {
namespace {

/// Ends the names of this host's files. Some shared file systems keep locks to one host.
std::string suffix_of_host() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format(".{:08x}.scratch", hash_text(host.data()) >> 32U);
}

/// A live file is locked before it has any bytes.
void remove_abandoned(const fs::path& folder) {
  std::error_code error;
  const std::string suffix = suffix_of_host();
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with("dstrain-") || !name.ends_with(suffix)) continue;
    const int descriptor = open(entry->path().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (descriptor < 0) continue;
    if (lseek(descriptor, 0, SEEK_END) > 0 && flock(descriptor, LOCK_EX | LOCK_NB) == 0)
      unlink(entry->path().c_str());
    close(descriptor);
  }
}

/// A job that fails leaves by `quick_exit`, with no destructors, and its files should be gone by then.
class LiveFiles {
 public:
  static void add(const fs::path& path) {
    const std::scoped_lock lock(all().mutex_);
    all().paths_.insert(path);
  }
  static void remove(const fs::path& path) {
    const std::scoped_lock lock(all().mutex_);
    all().paths_.erase(path);
    unlink(path.c_str());
  }

 private:
  LiveFiles() {
    static_cast<void>(std::at_quick_exit([] {
      const std::scoped_lock lock(all().mutex_);
      for (const fs::path& path : all().paths_) unlink(path.c_str());
    }));
  }
  static LiveFiles& all() {
    static LiveFiles files;
    return files;
  }

  std::mutex mutex_;
  std::set<fs::path> paths_;
};

/// Repeats `move(done)`, a pread or a pwrite, until `size` bytes have moved.
template <class Move>
void move_all(std::size_t size, std::string_view verb, const fs::path& path, const Move& move) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count = move(done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      throw SystemError("cannot {} the offloaded state in {}: {}", verb, path.string(),
                        count == 0 ? "the file has been cut short" : last_system_error());
    }
    done += count;
  }
}

}  // namespace

ScratchFile::ScratchFile(const fs::path& folder, std::string_view label, std::string key)
    : path_(folder / fmt::format("dstrain-{}-{:08x}{}", label, std::random_device()(), suffix_of_host())),
      key_(std::move(key)) {
  remove_abandoned(folder);
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor_ < 0) {
    throw InputError(
        "{} is {}, where no file can be made: {}. Name a folder that exists on a fast local disk", key_,
        folder.string(), last_system_error());
  }
  LiveFiles::add(path_);
  // Neither is vital, and some file systems lack them.
  flock(descriptor_, LOCK_EX | LOCK_NB);
  fcntl(descriptor_, F_SETFL, O_DIRECT);
  start_janitor();
}

// A process that is killed, by the launcher or for want of memory, cannot clean up. So a shell in a session
// of its own waits for this one's end of a pipe to close. If it dies too, the next run removes the file.
void ScratchFile::start_janitor() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  std::array<std::string, 5> words = {"sh", "-c", R"(trap '' HUP INT TERM USR1; read -r _; rm -f -- "$1")",
                                      "dstrain-janitor", path_.string()};
  const std::array<char*, 6> arguments = {words[0].data(), words[1].data(), words[2].data(),
                                          words[3].data(), words[4].data(), nullptr};
  if (posix_spawn(&janitor_, "/bin/sh", &actions, &attributes, arguments.data(), environ) != 0) janitor_ = -1;
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[0]);
  janitor_input_ = ends[1];
}

ScratchFile::~ScratchFile() {
  LiveFiles::remove(path_);
  close(descriptor_);
  if (janitor_input_ >= 0) close(janitor_input_);
  if (janitor_ >= 0) waitpid(janitor_, nullptr, 0);
}

std::int64_t ScratchFile::extend(std::int64_t bytes) {
  DS_ASSERT(bytes > 0 && bytes % kAlignment == 0);
  int status = 0;
  while ((status = fallocate(descriptor_, 0, size_, bytes)) != 0 && errno == EINTR) continue;
  if (status != 0 && errno == EOPNOTSUPP) status = ftruncate(descriptor_, size_ + bytes);
  if (status != 0) {
    const std::string cause = last_system_error();
    std::error_code unknown;
    const auto free = static_cast<std::int64_t>(fs::space(path_.parent_path(), unknown).available);
    throw InputError(
        "{} is {}, where {} could not grow to {}: {}{}. Make room or name another disk; `dstrain plan` gives "
        "the whole size",
        key_, path_.parent_path().string(), path_.filename().string(), format_bytes(size_ + bytes), cause,
        unknown ? "" : fmt::format(", with {} free", format_bytes(free)));
  }
  return (size_ += bytes) - bytes;
}

void ScratchFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  move_all(bytes.size(), "read", path_, [&](std::size_t done) {
    return pread(descriptor_, &bytes[done], bytes.size() - done, offset + static_cast<off_t>(done));
  });
}

void ScratchFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  move_all(bytes.size(), "write", path_, [&](std::size_t done) {
    return pwrite(descriptor_, &bytes[done], bytes.size() - done, offset + static_cast<off_t>(done));
  });
}

}  // namespace dstrain
