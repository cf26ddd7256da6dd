#include "simulator/kernels/fat_binary.h"

#include <fatbinary_section.h>

#include <cstdint>

#include "simulator/device/failure.h"

namespace dstrain::simulator {
namespace {

// NVIDIA documents only the wrapper. The simulator's tests check these two against what the build asked for.
struct Header {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_bytes;
  std::uint64_t bytes;  ///< Of the images that follow.
};

struct Image {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_bytes;
  std::uint64_t bytes;
  std::uint32_t unused[3];
  std::int32_t architecture;  ///< 75 for compute capability 7.5.
};

constexpr std::uint32_t kMagic = 0xBA55ED50;
constexpr std::uint16_t kPtx = 1;

}  // namespace

bool has_code_for(const Card& card, const void* wrapper) {
  const auto* header =
      reinterpret_cast<const Header*>(static_cast<const __fatBinC_Wrapper_t*>(wrapper)->data);
  if (header->magic != kMagic) fail("this format of nvcc's output is not simulated");
  const std::byte* at = reinterpret_cast<const std::byte*>(header) + header->header_bytes;
  for (const std::byte* end = at + header->bytes; at < end;) {
    const auto* image = reinterpret_cast<const Image*>(at);
    const bool is_old_enough = image->architecture <= card.major * 10 + card.minor;
    if (is_old_enough && (image->kind == kPtx || image->architecture / 10 == card.major)) return true;
    at += image->header_bytes + image->bytes;
  }
  return false;
}

}  // namespace dstrain::simulator
