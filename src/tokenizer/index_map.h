#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace dstrain::tokenizer {

/// A map from numbers to indices, in one array. Tokenising is mostly look-ups in these.
class IndexMap {
 public:
  static constexpr std::int32_t kAbsent = -1;

  /// It takes up to `capacity` keys.
  explicit IndexMap(std::size_t capacity = 0) : slots_(std::bit_ceil((2 * capacity) + 1)) {}

  static constexpr std::uint64_t pair_of(std::uint32_t high, std::uint32_t low) {
    return (std::uint64_t{high} << 32U) | low;
  }

  void set(std::uint64_t key, std::int32_t index) { slots_[slot_of(key)] = {.key = key, .index = index}; }
  [[nodiscard]] std::int32_t find(std::uint64_t key) const { return slots_[slot_of(key)].index; }

 private:
  struct Slot {
    std::uint64_t key = 0;
    std::int32_t index = kAbsent;
  };

  [[nodiscard]] std::size_t slot_of(std::uint64_t key) const {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const std::size_t mask = slots_.size() - 1;
    std::size_t slot = (key * kGoldenRatio >> 32U) & mask;
    while (slots_[slot].index != kAbsent && slots_[slot].key != key) slot = (slot + 1) & mask;
    return slot;
  }

  std::vector<Slot> slots_;
};

}  // namespace dstrain::tokenizer
