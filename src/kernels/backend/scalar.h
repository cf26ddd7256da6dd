#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

// Each backend's inline functions get their own namespace, so that the linker never swaps one for the
// other's.
#ifdef DSTRAIN_CUDA_BACKEND
#define DS_BACKEND cuda_backend
#else
#define DS_BACKEND cpu_backend
#endif

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define DS_DEVICE __device__ __forceinline__
#define DS_UNROLL _Pragma("unroll")
#else
#define DS_DEVICE inline
#define DS_UNROLL _Pragma("omp simd")
#endif

/// The few scalar operations that are instructions on a GPU. The CPU's versions have no branches and no
/// library calls, so that loops over them vectorise. Conversions round to nearest even on both.
namespace dstrain::kernels {
inline namespace DS_BACKEND {

enum class Half : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

DS_DEVICE float widen(float x) { return x; }
DS_DEVICE void narrow(float x, float& out) { out = x; }

#ifdef __CUDACC__

DS_DEVICE std::uint32_t bits_of(float x) { return __float_as_uint(x); }
DS_DEVICE float from_bits(std::uint32_t bits) { return __uint_as_float(bits); }
DS_DEVICE float widen(Half x) { return __half2float(__ushort_as_half(static_cast<std::uint16_t>(x))); }
DS_DEVICE float widen(BFloat16 x) { return __uint_as_float(static_cast<std::uint32_t>(x) << 16U); }
DS_DEVICE void narrow(float x, Half& out) { out = Half{__half_as_ushort(__float2half_rn(x))}; }
DS_DEVICE void narrow(float x, BFloat16& out) {
  out = BFloat16{__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}
DS_DEVICE float exp_negative(float x) { return __expf(x); }
DS_DEVICE float reciprocal(float x) { return __fdividef(1.0F, x); }

#else

inline std::uint32_t bits_of(float x) { return std::bit_cast<std::uint32_t>(x); }
inline float from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

// The 16 bits are passed in 32, because a loop that mixes the two widths is vectorised badly.
inline float decode(Half /*format*/, std::uint32_t bits) {
  const auto magnitude = static_cast<std::int32_t>(bits & 0x7FFFU);
  const std::uint32_t exponent_offset = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const std::uint32_t normal = ((bits & 0x7FFFU) << 13U) + (exponent_offset << 23U);
  const std::uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  return from_bits((magnitude < 0x0400 ? subnormal : normal) | ((bits & 0x8000U) << 16U));
}

inline float decode(BFloat16 /*format*/, std::uint32_t bits) { return from_bits(bits << 16U); }

inline std::uint32_t encode(Half /*format*/, float x) {
  const std::uint32_t magnitude = bits_of(x) & 0x7FFFFFFFU;
  const float size = from_bits(magnitude);
  // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
  const std::uint32_t subnormal = bits_of(size + 0.5F) - bits_of(0.5F);
  const std::uint32_t normal =
      (magnitude - ((127U - 15U) << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
  const std::uint32_t finite = size < 0x1p-14F ? subnormal : normal;
  const std::uint32_t beyond = std::isnan(x) ? 0x7E00U : 0x7C00U;
  return (size < 0x1p16F ? finite : beyond) | ((bits_of(x) >> 16U) & 0x8000U);
}

inline std::uint32_t encode(BFloat16 /*format*/, float x) {
  const std::uint32_t rounded = bits_of(x) + 0x7FFFU + ((bits_of(x) >> 16U) & 1U);
  return (std::isnan(x) ? 0x7FC00000U : rounded) >> 16U;
}

template <class T>
float widen(T x) {
  return decode(T{}, static_cast<std::uint32_t>(x));
}

template <class T>
void narrow(float x, T& out) {
  out = static_cast<T>(encode(T{}, x));
}

/// e^x for x <= 0, to about 2 ulp, and 0 below e^-80. NaN stays NaN.
inline float exp_negative(float x) {
  // x = n ln 2 + r with |r| <= ln 2 / 2. Adding 1.5 * 2^23 leaves the integer n in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * std::numbers::log2e_v<float> + kRounder;
  const float n = shifted - kRounder;
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1.0F + r * (1.0F + r * (0.5F + r * (1.0F / 6 + r * tail)));
  return x < -80.0F ? 0.0F : series * from_bits((bits_of(shifted) + 127U) << 23U);
}

inline float reciprocal(float x) { return 1.0F / x; }

#endif

}  // namespace DS_BACKEND
}  // namespace dstrain::kernels
