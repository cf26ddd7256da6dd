#pragma once

#include <cstddef>
#include <cstdint>

/// Device memory, and the host memory that is pinned. Any thread may call these.
namespace dstrain::simulator::memory {

inline constexpr std::size_t kPageBytes = 4096;
/// All device memory lies within this many bytes from `device_base`.
inline constexpr std::size_t kDeviceSpan = std::size_t{1} << 41U;

enum class Kind : std::uint8_t { kPageable, kPinned, kDevice };

struct Region {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  Kind kind = Kind::kPageable;
};

std::uintptr_t device_base();

/// The allocation that holds `address`. Pageable memory has an empty one.
Region region_of(const void* address);
/// Fails if the bytes run past the end of their allocation.
Kind kind_of(const void* address, std::size_t bytes = 1);

/// Null if the card is full. The memory is NaN in every type, or zero in a dry run, and no address is used
/// twice. It ends as near to an unmapped page as its alignment allows.
void* allocate(std::size_t bytes);
void release(void* address);
std::size_t free_bytes();

void pin(void* address, std::size_t bytes);
/// Returns the size that was pinned.
std::size_t unpin(void* address);

/// Lets the calling thread, and those that it starts, touch device memory. Any other thread faults, on a
/// processor with protection keys.
void grant_device_access();

}  // namespace dstrain::simulator::memory
