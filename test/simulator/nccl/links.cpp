#include "simulator/nccl/links.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <vector>

#include "simulator/device/failure.h"

namespace dstrain::simulator {

// Both live in shared memory, which starts as zeros.
struct alignas(64) Links::Member {
  std::atomic<std::uint32_t> changes;  ///< Grows when a ring of this rank's has moved. It sleeps on this.
  std::atomic<int> waiting_lanes;      ///< Of other ranks, with this one at their other end.
  std::atomic<bool> has_left;

  void wake() {
    ++changes;
    syscall(SYS_futex, &changes, FUTEX_WAKE, 1);
  }
};

struct Links::Ring {
  std::atomic<std::size_t> written;
  std::atomic<std::size_t> read;
  std::array<std::byte, 256 * 1024> bytes;

  /// Moves as many of the bytes as it can without waiting, and returns how many.
  std::size_t move(bool sends, std::span<std::byte> data) {
    std::atomic<std::size_t>& position = sends ? written : read;
    const std::size_t at = position % bytes.size();
    const std::size_t ready = sends ? bytes.size() - (written - read) : written - read;
    const std::size_t count = std::min({data.size(), ready, bytes.size() - at});
    sends ? std::memcpy(&bytes[at], data.data(), count) : std::memcpy(data.data(), &bytes[at], count);
    position += count;
    return count;
  }
};

/// The transfers of one exchange with one peer, in one direction.
class Links::Lane {
 public:
  Lane(const Links& links, int peer, bool sends)
      : own_rank_(links.rank_),
        peer_rank_(peer),
        sends_(sends),
        ring_(sends ? &links.ring(links.rank_, peer) : &links.ring(peer, links.rank_)),
        peer_(&links.members_[peer]) {}

  void add(const std::string& call, const Transfer& transfer) {
    if (messages_.empty() && peer_rank_ != own_rank_) ++peer_->waiting_lanes;
    Message& message = messages_.emplace_back();
    fmt::format_to_n(message.expected.data(), message.expected.size() - 1, "{} ({} bytes)", call,
                     transfer.bytes);
    message.header = message.expected;
    message.rest_of_header = std::as_writable_bytes(std::span(message.header));
    if (transfer.data != nullptr) message.rest_of_data = {transfer.data, transfer.bytes};
  }

  [[nodiscard]] bool is_done() const { return messages_.empty(); }

  /// Returns whether anything moved.
  bool advance() {
    if (is_done()) return false;
    Message& message = messages_.front();
    const bool has_left = peer_->has_left;  // Read first: what it sent before it left still counts.
    std::span<std::byte>& rest =
        message.rest_of_header.empty() ? message.rest_of_data : message.rest_of_header;
    const std::size_t count = ring_->move(sends_, rest);
    if (count == 0 && has_left)
      fail("NCCL: rank {} is in {}, but rank {} has left", own_rank_, message.expected.data(), peer_rank_);
    if (count == 0) return false;
    rest = rest.subspan(count);
    peer_->wake();
    if (!message.rest_of_header.empty()) return true;
    if (message.header != message.expected) {
      fail("NCCL: the ranks disagree: rank {} is in {}, but rank {} is in {}", own_rank_,
           message.expected.data(), peer_rank_, message.header.data());
    }
    if (message.rest_of_data.empty()) messages_.pop_front();
    if (is_done() && peer_rank_ != own_rank_) --peer_->waiting_lanes;
    return true;
  }

 private:
  struct Message {
    std::array<char, 128> expected{};
    std::array<char, 128> header{};
    std::span<std::byte> rest_of_header;
    std::span<std::byte> rest_of_data;
  };

  int own_rank_;
  int peer_rank_;
  bool sends_;
  Ring* ring_;
  Member* peer_;
  std::deque<Message> messages_;
};

Links::Links(const std::string& name, int rank, int size) : rank_(rank), size_(size) {
  const std::size_t bytes = (sizeof(Member) + sizeof(Ring) * size) * size;
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT, S_IRUSR | S_IWUSR);
  void* shared = file < 0 || ftruncate(file, static_cast<off_t>(bytes)) != 0
                     ? MAP_FAILED
                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED) fail("cannot share {} between the ranks: {}", name, std::strerror(errno));
  close(file);
  members_ = static_cast<Member*>(shared);
  rings_ = reinterpret_cast<Ring*>(members_ + size);
  std::vector<Transfer> greetings;
  for (int peer = 0; peer < size; ++peer) greetings.insert(greetings.end(), {{peer, true}, {peer, false}});
  exchange(fmt::format("the connection of {} ranks", size), greetings);
  shm_unlink(name.c_str());
}

Links::Ring& Links::ring(int from, int to) const { return rings_[from * size_ + to]; }

void Links::exchange(const std::string& call, std::span<const Transfer> transfers) {
  std::deque<Lane> lanes;
  for (int lane = 0; lane < 2 * size_; ++lane) lanes.emplace_back(*this, lane / 2, lane % 2 == 0);
  for (const Transfer& transfer : transfers)
    lanes[2 * transfer.peer + (transfer.sends ? 0 : 1)].add(call, transfer);
  std::atomic<std::uint32_t>& changes = members_[rank_].changes;
  while (!std::ranges::all_of(lanes, &Lane::is_done)) {
    const std::uint32_t seen = changes;
    bool has_moved = false;
    for (Lane& lane : lanes) has_moved |= lane.advance();
    if (!has_moved) syscall(SYS_futex, &changes, FUTEX_WAIT, seen, nullptr);
  }
}

bool Links::is_awaited() const { return members_[rank_].waiting_lanes > 0; }

void Links::leave() {
  members_[rank_].has_left = true;
  for (int peer = 0; peer < size_; ++peer) members_[peer].wake();
}

}  // namespace dstrain::simulator
