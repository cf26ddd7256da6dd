#include "monitor/peak_flops.h"

#include <algorithm>
#include <array>

namespace dstrain::monitor {
namespace {

struct Peak {
  std::string_view name;  ///< A final * stands for the rest, such as a memory size.
  // In TFLOP/s. Data sheets often headline twice the first figure, which assumes sparsity or 16-bit sums.
  double half;
  double single;
  bool has_bf16 = true;
};

constexpr std::array kPeaks = {
    Peak{"NVIDIA GB200", 2500, 80},
    Peak{"NVIDIA B200", 2250, 75},
    Peak{"NVIDIA H200", 989.4, 66.9},
    Peak{"NVIDIA H200 NVL", 835.5, 60},
    Peak{"NVIDIA H100 80GB HBM3", 989.4, 66.9},
    Peak{"NVIDIA H100 NVL", 835.5, 60},
    Peak{"NVIDIA H100 PCIe", 756, 51.2},
    Peak{"NVIDIA L40S", 362, 91.6},
    Peak{"NVIDIA L40", 181, 90.5},
    Peak{"NVIDIA L4", 121, 30.3},
    Peak{"NVIDIA A100*", 312, 19.5},
    Peak{"NVIDIA A40", 149.7, 37.4},
    Peak{"NVIDIA A10", 125, 31.2},
    Peak{"NVIDIA RTX A6000", 154.8, 38.7},
    Peak{"NVIDIA GeForce RTX 4090", 165.2, 82.6},
    Peak{"NVIDIA GeForce RTX 3090", 71, 35.6},
    Peak{"NVIDIA GeForce RTX 2080 Ti", 53.8, 13.4, /*has_bf16=*/false},
    Peak{"Tesla T4", 65, 8.1, /*has_bf16=*/false},
};

}  // namespace

std::optional<double> peak_flops(std::string_view name, DType dtype) {
  if (name.find("MIG") != std::string_view::npos) return std::nullopt;
  const auto* peak = std::ranges::find_if(kPeaks, [&](const Peak& entry) {
    return entry.name.ends_with('*') ? name.starts_with(entry.name.substr(0, entry.name.size() - 1))
                                     : name == entry.name;
  });
  if (peak == kPeaks.end() || (dtype == DType::kBFloat16 && !peak->has_bf16)) return std::nullopt;
  return 1e12 * (dtype == DType::kFloat32 ? peak->single : peak->half);
}

}  // namespace dstrain::monitor
