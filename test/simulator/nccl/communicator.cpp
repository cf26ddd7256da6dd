#include "simulator/nccl/communicator.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <numeric>

#include "simulator/device/failure.h"
#include "simulator/device/options.h"

namespace dstrain::simulator {
namespace {

/// Calls `action(T{})` with the type's C++ type.
template <class Action>
auto with_type(ncclDataType_t type, const Action& action) {
  if (type == ncclFloat16) return action(c10::Half{});
  if (type == ncclBfloat16) return action(c10::BFloat16{});
  if (type == ncclFloat32) return action(float{});
  if (type == ncclFloat64) return action(double{});
  if (type == ncclUint8) return action(std::uint8_t{});
  fail("NCCL's data type {} is not simulated", fmt::underlying(type));
}

/// A dry run moves only what is small enough to be a step's totals.
bool is_skipped(std::size_t bytes) { return options().dry && bytes > 16 * 1024; }

}  // namespace

std::size_t bytes_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

std::shared_ptr<Communicator> Communicator::split(int colour, int key) {
  const std::vector<std::int64_t> colours = gather("a split", colour);
  const std::vector<std::int64_t> keys = gather("a split", key);
  const std::string name = fmt::format("{}.{}/{}", name_, ++splits_, colour);
  if (colour == NCCL_SPLIT_NOCOLOR) return nullptr;
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, [&](int other) { return colours[other] != colour; });
  std::ranges::stable_sort(ranks, {}, [&](int other) { return keys[other]; });
  const auto rank = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
  for (int& other : ranks) other = members_[other];
  return std::make_shared<Communicator>(links_, std::move(ranks), rank, name);
}

std::vector<std::int64_t> Communicator::gather(const std::string& call, std::int64_t value) const {
  std::vector<std::int64_t> values(size());
  all_gather(call, std::as_writable_bytes(std::span(&value, 1)), std::as_writable_bytes(std::span(values)));
  return values;
}

void Communicator::all_reduce(const std::string& call, ncclDataType_t type, Bytes in, Bytes out) const {
  const std::vector<Bytes> sums = cut(out, bytes_of(type));
  sum_parts(call, type, cut(in, bytes_of(type)), sums[rank_]);
  all_to_all(call, std::vector(size(), sums[rank_]), sums);
}

void Communicator::reduce_scatter(const std::string& call, ncclDataType_t type, Bytes in, Bytes out) const {
  sum_parts(call, type, cut(in), out);
}

void Communicator::all_gather(const std::string& call, Bytes in, Bytes out) const {
  all_to_all(call, std::vector(size(), in), cut(out));
}

void Communicator::transfer(const std::string& call, std::vector<Links::Transfer> transfers) const {
  for (Links::Transfer& transfer : transfers) {
    transfer.peer = members_[transfer.peer];
    if (is_skipped(transfer.bytes)) transfer.data = nullptr;
  }
  links_->exchange(fmt::format("{} on communicator {}", call, name_), transfers);
}

std::vector<Communicator::Bytes> Communicator::cut(Bytes whole, std::size_t element) const {
  const auto edge = [&](int part) { return whole.size() / element * part / size() * element; };
  std::vector<Bytes> parts(size());
  for (int part = 0; part < size(); ++part) parts[part] = whole.first(edge(part + 1)).subspan(edge(part));
  return parts;
}

void Communicator::all_to_all(const std::string& call, std::span<const Bytes> outgoing,
                              std::span<const Bytes> incoming) const {
  std::vector<Links::Transfer> transfers;
  for (int peer = 0; peer < size(); ++peer) {
    transfers.push_back({peer, true, outgoing[peer].data(), outgoing[peer].size()});
    transfers.push_back({peer, false, incoming[peer].data(), incoming[peer].size()});
  }
  transfer(call, std::move(transfers));
}

void Communicator::sum_parts(const std::string& call, ncclDataType_t type, std::span<const Bytes> parts,
                             Bytes out) const {
  const auto inbox = std::make_unique_for_overwrite<std::byte[]>(out.size() * size());
  all_to_all(call, parts, cut({inbox.get(), out.size() * size()}));
  if (is_skipped(out.size())) return;
  with_type(type, [&]<class T>(T /*type*/) {
    const std::size_t count = out.size() / sizeof(T);
    const auto* terms = reinterpret_cast<const T*>(inbox.get());
    auto* sums = reinterpret_cast<T*>(out.data());
    std::copy_n(terms, count, sums);
    for (int peer = 1; peer < size(); ++peer) {
      for (std::size_t i = 0; i < count; ++i) sums[i] += terms[peer * count + i];
    }
  });
}

}  // namespace dstrain::simulator
