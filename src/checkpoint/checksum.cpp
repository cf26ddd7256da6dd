#include "checkpoint/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <fstream>
#include <vector>

#include "base/error.h"

namespace dstrain::checkpoint {

struct Checksum::State {
  XXH3_state_t hash{};
  std::int64_t bytes = 0;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
  state_->bytes += std::ssize(bytes);
}

FileSum Checksum::sum() const { return {state_->bytes, XXH3_64bits_digest(&state_->hash)}; }

// Not through a mapping, where a bad sector would be a SIGBUS.
FileSum sum_of_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> buffer(1U << 20U);
  Checksum checksum;
  while (file) {
    file.read(buffer.data(), std::ssize(buffer));
    checksum.add(std::as_bytes(std::span(buffer).first(file.gcount())));
  }
  if (file.bad() || !file.eof()) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  return checksum.sum();
}

}  // namespace dstrain::checkpoint
