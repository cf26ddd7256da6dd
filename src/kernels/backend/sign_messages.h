#pragma once

#include "kernels/backend/backend.h"
#include "kernels/signs.h"

namespace dstrain::kernels {
inline namespace DS_BACKEND {

DS_DEVICE BFloat16* scales_in(const SignMessages& messages, std::uint8_t* message) {
  return reinterpret_cast<BFloat16*>(message + messages.sign_bytes());
}

/// The scale of a pack's block, with each element's sign. `index` counts from the start of the part. The sign
/// survives a scale of 0, so `is_set` gives the bit.
DS_DEVICE Pack read_signs(const SignMessages& messages, std::int64_t number, std::int64_t index) {
  std::uint8_t* message = messages.data + number * messages.stride;
  const std::uint32_t clear = ~std::uint32_t{message[index / kPack]};
  const auto scale = static_cast<std::uint32_t>(scales_in(messages, message)[index / kSignBlock]) << 16U;
  return make_pack([&](int i) { return from_bits(scale | ((clear << (24U + i)) & 0x80000000U)); });
}

DS_DEVICE bool is_set(float signed_scale) { return (bits_of(signed_scale) >> 31U) == 0; }

}  // namespace DS_BACKEND
}  // namespace dstrain::kernels
