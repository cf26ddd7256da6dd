#include "data/cache/cache.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <future>
#include <optional>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/log.h"

namespace dstrain::data {
namespace {

/// Part of every key. Raise it whenever the format of cache_file.h changes.
constexpr std::string_view kFormatVersion = "3";

void write_cache_file(const Descriptor& file, const std::string& name, std::uint64_t key,
                      const WriteTables& write) {
  CacheWriter writer(file, name, key);
  write(writer);
  writer.finish();
}

using namespace std::chrono_literals;

/// A writer touches its lock file this often, and the others stop waiting once it has not for the timeout.
constexpr auto kHeartbeat = 500ms;
constexpr auto kHeartbeatTimeout = 5s;

/// Whether `path` still names the open file.
bool is_at(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.number(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

/// A temporary file that this process holds a lock on. A kill releases the lock, which tells others that the
/// file is abandoned. Some network file systems have no locks, so only speed depends on them.
class LockedFile {
 public:
  explicit LockedFile(fs::path path) : path_(std::move(path)) {}
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile() {
    if (is_at(file_, path_)) unlink(path_.c_str());
  }

  /// Creates the file if need be. Returns false if another process holds it.
  bool try_lock() {
    do {
      file_ = Descriptor(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
      if (!file_.is_open()) return true;
      if (flock(file_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        file_ = Descriptor();
        return false;
      }
    } while (!is_at(file_, path_));  // The previous holder has removed it.
    return true;
  }

  /// Not open, with `errno` set, if the file could not be made.
  [[nodiscard]] const Descriptor& file() const { return file_; }
  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  Descriptor file_;
};

/// Takes the lock, or gives up when its holder's heartbeat stops. Another host's clock may differ, so only a
/// change of the file's time counts.
void wait_for(LockedFile& lock, const fs::path& cache, const std::function<void()>& while_waiting) {
  log::info("waiting for another process to build {}", cache.string());
  fs::file_time_type last_beat;
  for (auto heard = std::chrono::steady_clock::now(); !lock.try_lock(); std::this_thread::sleep_for(20ms)) {
    if (while_waiting) while_waiting();
    const auto now = std::chrono::steady_clock::now();
    std::error_code gone;
    const fs::file_time_type beat = fs::last_write_time(lock.path(), gone);
    if (std::exchange(last_beat, beat) != beat) heard = now;
    if (now - heard > kHeartbeatTimeout)
      return log::info("that process is not running, so this one builds it");
  }
}

/// How the names of this host's half-written files end.
std::string partial_suffix() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format(".{:08x}.partial", static_cast<std::uint32_t>(hash_text(host.data())));
}

/// Removes what killed writers have left. Another host's lock may be invisible here, so its files must also
/// be an hour old.
void remove_abandoned_files(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!is_cache_name(name) || name.ends_with(".cache")) continue;
    const Descriptor file(open(entry->path().c_str(), O_RDWR | O_CLOEXEC));
    if (!file.is_open()) continue;
    const bool locked = flock(file.number(), LOCK_EX | LOCK_NB) == 0;
    if ((!locked && errno == EWOULDBLOCK) || !is_at(file, entry->path())) continue;
    std::error_code gone;
    const bool old = entry->last_write_time(gone) < fs::file_time_type::clock::now() - 1h && !gone;
    const bool abandoned = locked && (name.ends_with(partial_suffix()) || name.ends_with(".lock"));
    if (old || abandoned) fs::remove(entry->path(), gone);
  }
}

/// Has `write` make the file at `path`, which appears whole or not at all, unless `is_made` says that another
/// process has. While one is at it, this one waits and calls `while_waiting` now and then. It does not wait
/// for a suspended one. Returns whether it wrote the file. Throws SystemError if it cannot.
bool write_once(const fs::path& path, const std::function<void(const Descriptor&)>& write,
                const std::function<bool()>& is_made, const std::function<void()>& while_waiting) {
  const fs::path folder = fs::absolute(path).parent_path();
  if (std::error_code error; !fs::create_directories(folder, error) && error)
    throw SystemError("cannot create {}: {}", folder.string(), error.message());
  LockedFile lock(path.string() + ".lock");
  if (!lock.try_lock()) wait_for(lock, path, while_waiting);
  std::jthread heartbeat;
  std::promise<void> running;  // Its destruction wakes the thread, which is then joined.
  heartbeat = std::jthread([&lock, ended = running.get_future()] {
    while (ended.wait_for(kHeartbeat) == std::future_status::timeout) futimens(lock.file().number(), nullptr);
  });
  if (is_made()) return false;
  remove_abandoned_files(folder);

  LockedFile partial(fmt::format("{}.{:08x}{}", path.string(), std::random_device()(), partial_suffix()));
  while (!partial.try_lock())
    std::this_thread::yield();  // Another process is testing whether it is abandoned.
  if (partial.file().is_open()) {
    write(partial.file());
    if (fsync(partial.file().number()) == 0 && rename(partial.path().c_str(), path.c_str()) == 0) return true;
  }
  throw SystemError("cannot write {}: {}", path.string(), last_system_error());
}

}  // namespace

CacheStatus open_cache(std::string_view kind, std::uint64_t key, const config::Data& options,
                       const CacheRequest& request, const WriteTables& write,
                       const std::function<void(CacheFile)>& load) {
  key = hash_text(kFormatVersion, key);
  const std::string path = options.cache_dir / fmt::format("{}-{:016x}.cache", kind, key);
  std::optional<std::string> fault;
  const auto try_to_load = [&] {
    fault.reset();
    if (std::error_code absent; !fs::exists(path, absent)) return false;
    try {
      load(CacheFile(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)), path, key));
    } catch (const InputError& error) {
      fault = error.what();
    }
    return !fault;
  };
  if (try_to_load()) return {.file = path, .built = false};
  if (options.require_cache && request.use != CacheUse::kPrepare) {
    throw InputError("data.require_cache is true, but {}; build it with `{}`",
                     fault.value_or("there is no cache for this data, tokenizer and options at " + path),
                     request.prepare_command);
  }
  if (fault) log::warn("{}; building it again", *fault);
  if (request.use == CacheUse::kInspect) return {};

  try {
    const auto write_file = [&](const Descriptor& file) { write_cache_file(file, path, key, write); };
    const bool built = write_once(path, write_file, try_to_load, request.while_waiting);
    if (built && !try_to_load())
      throw SystemError("{}", fault.value_or(path + " vanished as soon as it was written"));
    return {.file = path, .built = built};
  } catch (const SystemError& error) {
    constexpr std::string_view kAdvice = "Set data.cache_dir to a writable folder with room";
    if (request.use == CacheUse::kPrepare) throw SystemError("{}. {}", error.what(), kAdvice);
    log::warn("{}; the cache lasts for this run only, and every run will build it again. {}", error.what(),
              kAdvice);
    return {};
  }
}

CacheFile temporary_cache(const WriteTables& write) {
  const char* const chosen = std::getenv("TMPDIR");
  const std::string folder = chosen && *chosen != '\0' ? chosen : "/tmp";
  const std::string name = fmt::format("a temporary file in {} (TMPDIR chooses the folder)", folder);
  Descriptor file = open_unnamed(folder, "tokens");
  if (!file.is_open()) throw SystemError("cannot write {}: {}", name, last_system_error());
  write_cache_file(file, name, /*key=*/0, write);
  return {std::move(file), "in " + name, /*key=*/0};
}

bool is_cache_name(const std::string& name) {
  std::string stem = "*-";
  for (int digit = 0; digit < 16; ++digit) stem += "[0-9a-f]";
  return std::ranges::any_of(
      std::array{".cache", ".cache.lock", ".cache.*.*.partial"},
      [&](const char* ending) { return fnmatch((stem + ending).c_str(), name.c_str(), 0) == 0; });
}

}  // namespace dstrain::data
