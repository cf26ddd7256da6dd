#include "simulator/device/races.h"

#include <algorithm>

#include "simulator/device/failure.h"

namespace dstrain::simulator {
namespace {

template <class Access>
void require_order(const Access& one, const char* did, const Access& other, const char* does,
                   const Clock& clock) {
  if (one.task <= clock.at(one.queue)) return;
  fail("a wait between streams is missing: {} {} memory that {} {} on another stream", *other.name, does,
       *one.name, did);
}

}  // namespace

void Clock::advance(std::size_t queue, std::uint64_t task) {
  if (queue >= last_.size()) last_.resize(queue + 1);
  last_[queue] = std::max(last_[queue], task);
}

void Clock::merge(const Clock& other) {
  for (std::size_t queue = other.last_.size(); queue-- > 0;) advance(queue, other.last_[queue]);
}

void RaceDetector::check(const std::string& name, std::size_t queue, const Clock& clock,
                         const Accesses& accesses) {
  const Access access{queue, clock.at(queue), &*names_.insert(name).first};
  for (const Range& range : accesses.reads) read(range, access, clock);
  for (const Range& range : accesses.writes) write(range, access, clock);
}

RaceDetector::Spans::iterator RaceDetector::split_at(std::uintptr_t address) {
  const auto holder = std::prev(spans_.upper_bound(address));
  if (holder->first == address) return holder;
  const auto rest = spans_.emplace_hint(std::next(holder), address, holder->second);
  holder->second.end = address;
  return rest;
}

void RaceDetector::read(const Range& range, const Access& access, const Clock& clock) {
  for (auto span = split_at(range.begin), end = split_at(range.end); span != end; ++span) {
    require_order(span->second.write, "writes", access, "reads", clock);
    std::erase_if(span->second.reads, [&](const Access& earlier) { return earlier.queue == access.queue; });
    span->second.reads.push_back(access);
  }
}

void RaceDetector::write(const Range& range, const Access& access, const Clock& clock) {
  const auto first = split_at(range.begin);
  const auto end = split_at(range.end);
  if (first == end) return;
  for (auto span = first; span != end; ++span) {
    require_order(span->second.write, "writes", access, "writes", clock);
    for (const Access& earlier : span->second.reads) require_order(earlier, "reads", access, "writes", clock);
  }
  spans_.erase(std::next(first), end);
  first->second = {.end = range.end, .write = access};
}

}  // namespace dstrain::simulator
