#pragma once

#include <nccl.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "simulator/nccl/links.h"

namespace dstrain::simulator {

/// Fails for a type that is not simulated.
std::size_t bytes_of(ncclDataType_t type);

/// Some of the ranks of `Links`. Its calls block until they are done, so the device's thread makes all but
/// those that NCCL itself makes on the host. `call` says what the ranks must agree on.
class Communicator {
 public:
  using Bytes = std::span<std::byte>;

  /// `members` are the ranks' numbers in `links`.
  Communicator(std::shared_ptr<Links> links, std::vector<int> members, int rank, std::string name)
      : links_(std::move(links)), members_(std::move(members)), rank_(rank), name_(std::move(name)) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }

  /// The ranks that give the same `colour`, in the order of their `key`.
  std::shared_ptr<Communicator> split(int colour, int key);
  /// Every rank's `value`.
  [[nodiscard]] std::vector<std::int64_t> gather(const std::string& call, std::int64_t value) const;

  /// Sums add the ranks in order, and round to the type after each, as a ring does.
  void all_reduce(const std::string& call, ncclDataType_t type, Bytes in, Bytes out) const;
  void reduce_scatter(const std::string& call, ncclDataType_t type, Bytes in, Bytes out) const;
  void all_gather(const std::string& call, Bytes in, Bytes out) const;
  /// Their peers are ranks of this communicator.
  void transfer(const std::string& call, std::vector<Links::Transfer> transfers) const;

 private:
  [[nodiscard]] std::vector<Bytes> cut(Bytes whole, std::size_t element = 1) const;
  void all_to_all(const std::string& call, std::span<const Bytes> outgoing,
                  std::span<const Bytes> incoming) const;
  void sum_parts(const std::string& call, ncclDataType_t type, std::span<const Bytes> parts, Bytes out) const;

  std::shared_ptr<Links> links_;
  std::vector<int> members_;
  int rank_;
  std::string name_;
  int splits_ = 0;
};

}  // namespace dstrain::simulator
