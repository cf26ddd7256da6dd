#include "simulator/device/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "simulator/device/failure.h"
#include "simulator/device/options.h"

namespace dstrain::simulator::memory {
namespace {

/// What a CUDA context takes of a card before any allocation.
constexpr std::size_t kContextBytes = std::size_t{520} << 20U;
constexpr std::size_t kAlignment = 256;
constexpr std::size_t kHugePageBytes = std::size_t{2} << 20U;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }
std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

std::byte* map(void* address, std::size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address == nullptr ? 0 : MAP_FIXED);
  void* mapped = mmap(address, bytes, protection, flags, -1, 0);
  if (mapped == MAP_FAILED) fail("cannot map {} bytes for the device: {}", bytes, std::strerror(errno));
  return static_cast<std::byte*>(mapped);
}

struct State {
  State() { trap_faults(); }

  std::byte* const base = map(nullptr, kDeviceSpan, PROT_NONE);
  const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);  ///< -1 where there are none, which means no key.
  std::mutex mutex;
  std::size_t next = 0;  ///< The first byte of the span that has never been used.
  std::size_t used = kContextBytes;
  std::map<std::uintptr_t, Region> by_end;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

/// Forgets the region that starts at `address`, and returns its size.
std::size_t remove(void* address, Kind kind, const char* what) {
  const auto found = state().by_end.upper_bound(number_of(address));
  if (found == state().by_end.end() || found->second.begin != number_of(address) ||
      found->second.kind != kind) {
    fail("{} is not the start of {}", address, what);
  }
  const std::size_t bytes = found->second.end - found->second.begin;
  state().by_end.erase(found);
  return bytes;
}

}  // namespace

std::uintptr_t device_base() { return number_of(state().base); }

Region region_of(const void* address) {
  const std::scoped_lock lock(state().mutex);
  const auto found = state().by_end.upper_bound(number_of(address));
  if (found != state().by_end.end() && found->second.begin <= number_of(address)) return found->second;
  if (number_of(address) - device_base() < kDeviceSpan)
    fail("{} is device memory that is freed, or was never allocated", address);
  return {};
}

Kind kind_of(const void* address, std::size_t bytes) {
  const Region region = region_of(address);
  if (region.kind != Kind::kPageable && number_of(address) + bytes > region.end)
    fail("{} bytes from {} run past the end of their allocation", bytes, address);
  return region.kind;
}

void* allocate(std::size_t bytes) {
  State& device = state();
  const std::scoped_lock lock(device.mutex);
  if (device.used + bytes > options().card.memory_bytes) return nullptr;
  const std::size_t mapped = round_up(bytes, kPageBytes);
  const std::size_t with_gap = round_up(mapped + kPageBytes, kHugePageBytes);
  if (device.next + with_gap > kDeviceSpan) fail("the device's addresses are used up");
  std::byte* pages = map(device.base + device.next, mapped, PROT_READ | PROT_WRITE);
  device.next += with_gap;
  device.used += bytes;
  madvise(pages, mapped, options().dry ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  if (!options().dry) std::memset(pages, 0xFF, mapped);
  pkey_mprotect(pages, mapped, PROT_READ | PROT_WRITE, device.key);
  std::byte* first = pages + (mapped - bytes) / kAlignment * kAlignment;
  device.by_end[number_of(first) + bytes] = {number_of(first), number_of(first) + bytes, Kind::kDevice};
  return first;
}

void release(void* address) {
  const std::scoped_lock lock(state().mutex);
  const std::size_t bytes = remove(address, Kind::kDevice, "a device allocation");
  state().used -= bytes;
  map(static_cast<std::byte*>(address) - number_of(address) % kPageBytes, round_up(bytes, kPageBytes),
      PROT_NONE);
}

std::size_t free_bytes() {
  const std::scoped_lock lock(state().mutex);
  return options().card.memory_bytes - std::min(state().used, options().card.memory_bytes);
}

void pin(void* address, std::size_t bytes) {
  if (address == nullptr || bytes == 0) fail("pinning {} bytes at {}", bytes, address);
  const Region region{number_of(address), number_of(address) + bytes, Kind::kPinned};
  const std::scoped_lock lock(state().mutex);
  const auto next = state().by_end.upper_bound(region.begin);
  if (next != state().by_end.end() && next->second.begin < region.end)
    fail("pinning memory at {} that is pinned already, or is the device's", address);
  state().by_end[region.end] = region;
}

std::size_t unpin(void* address) {
  const std::scoped_lock lock(state().mutex);
  return remove(address, Kind::kPinned, "pinned memory");
}

void grant_device_access() {
  if (state().key >= 0) pkey_set(state().key, 0);
}

}  // namespace dstrain::simulator::memory
