#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/dtype.h"

/// The published figures of NVIDIA's GPUs, for the profiler and for plans.
namespace dstrain::monitor {

struct Card {
  std::string_view short_name;
  std::string_view name;  ///< As its driver gives it.
  double memory_gib;      ///< What CUDA can use, which is less than the size that it is sold by.
  double memory_gb_per_s;
  double link_gb_per_s;  ///< Each way, to the other GPUs of a host: NVLink if it is built in, else PCIe.
  // In TFLOP/s. Data sheets often headline twice the first figure, which assumes sparsity or 16-bit sums.
  double half_tflops;
  double single_tflops;
  bool is_turing = false;  ///< If so, it has neither bf16 nor FlashAttention.

  [[nodiscard]] std::int64_t memory_bytes() const {
    return static_cast<std::int64_t>(memory_gib * (1U << 30U));
  }
};

/// The card that its driver calls `name`. Null for one that is not in the table, and for a slice of one.
const Card* find_card(std::string_view name);

/// The card that a user means by "2080ti", "RTX 2080 Ti" or "A100-40GB". Throws InputError that names
/// `source` and the choices.
const Card& card_called(std::string_view text, std::string_view source);

/// The FLOP/s that NVIDIA states for dense products on the GPU that its driver calls `name`: on tensor cores
/// with fp32 sums for the 16-bit types, and without them for fp32. None where `find_card` has none.
std::optional<double> peak_flops(std::string_view name, DType dtype);

}  // namespace dstrain::monitor
