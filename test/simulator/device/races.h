#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "simulator/device/work.h"

namespace dstrain::simulator {

/// A vector clock: for each queue, the number of the last task that is sure to finish before some point.
class Clock {
 public:
  [[nodiscard]] std::uint64_t at(std::size_t queue) const { return queue < last_.size() ? last_[queue] : 0; }
  void advance(std::size_t queue, std::uint64_t task);
  void merge(const Clock& other);

 private:
  std::vector<std::uint64_t> last_;
};

/// Fails if two tasks touch the same bytes, one of them writes, and no wait orders them. That does not depend
/// on the order in which they happen to run, so a missing wait shows every time.
class RaceDetector {
 public:
  /// Records the accesses of a task on `queue`, whose `clock` includes the task itself.
  void check(const std::string& name, std::size_t queue, const Clock& clock, const Accesses& accesses);

 private:
  struct Access {
    std::size_t queue = 0;
    std::uint64_t task = 0;  ///< 0 for none.
    const std::string* name = nullptr;
  };
  /// Bytes with one history: their last write, and each queue's last read since.
  struct Span {
    std::uintptr_t end = 0;
    Access write;
    std::vector<Access> reads;
  };
  using Spans = std::map<std::uintptr_t, Span>;

  /// Makes a span begin at `address`, and returns it.
  Spans::iterator split_at(std::uintptr_t address);
  void read(const Range& range, const Access& access, const Clock& clock);
  void write(const Range& range, const Access& access, const Clock& clock);

  Spans spans_ = {{0, Span{.end = UINTPTR_MAX}}};  ///< They cover all addresses.
  std::set<std::string> names_;
};

}  // namespace dstrain::simulator
