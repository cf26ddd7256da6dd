#include "monitor/cards.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "config/report.h"

namespace dstrain::monitor {
namespace {

constexpr double kPcie3 = 16;
constexpr double kPcie4 = 32;
constexpr double kPcie5 = 64;

constexpr std::array kCards = {
    Card{"2080ti", "NVIDIA GeForce RTX 2080 Ti", 10.7, 616, kPcie3, 53.8, 13.4, /*is_turing=*/true},
    Card{"t4", "Tesla T4", 14.7, 320, kPcie3, 65, 8.1, /*is_turing=*/true},
    Card{"3090", "NVIDIA GeForce RTX 3090", 23.6, 936, kPcie4, 71, 35.6},
    Card{"4090", "NVIDIA GeForce RTX 4090", 23.5, 1008, kPcie4, 165.2, 82.6},
    Card{"a6000", "NVIDIA RTX A6000", 47.5, 768, kPcie4, 154.8, 38.7},
    Card{"a10", "NVIDIA A10", 22, 600, kPcie4, 125, 31.2},
    Card{"a40", "NVIDIA A40", 44.3, 696, kPcie4, 149.7, 37.4},
    Card{"a100-40", "NVIDIA A100-SXM4-40GB", 39.4, 1555, 300, 312, 19.5},
    Card{"a100-40-pcie", "NVIDIA A100-PCIE-40GB", 39.3, 1555, kPcie4, 312, 19.5},
    Card{"a100-80", "NVIDIA A100-SXM4-80GB", 79.1, 2039, 300, 312, 19.5},
    Card{"a100-80-pcie", "NVIDIA A100 80GB PCIe", 79.1, 1935, kPcie4, 312, 19.5},
    Card{"l4", "NVIDIA L4", 22, 300, kPcie4, 121, 30.3},
    Card{"l40", "NVIDIA L40", 44.3, 864, kPcie4, 181, 90.5},
    Card{"l40s", "NVIDIA L40S", 44.3, 864, kPcie4, 362, 91.6},
    Card{"h100", "NVIDIA H100 80GB HBM3", 79.1, 3350, 450, 989.4, 66.9},
    Card{"h100-pcie", "NVIDIA H100 PCIe", 79.1, 2000, kPcie5, 756, 51.2},
    Card{"h100-nvl", "NVIDIA H100 NVL", 93, 3900, kPcie5, 835.5, 60},
    Card{"h200", "NVIDIA H200", 139.8, 4800, 450, 989.4, 66.9},
    Card{"h200-nvl", "NVIDIA H200 NVL", 139.8, 4800, kPcie5, 835.5, 60},
    Card{"b200", "NVIDIA B200", 178.3, 8000, 900, 2250, 75},
    Card{"gb200", "NVIDIA GB200", 184, 8000, 900, 2500, 80},
};

/// The letters and digits that tell a card from the others.
std::string plain_name(std::string_view name) {
  std::string plain = ascii_lower(name);
  std::erase_if(plain, [](unsigned char c) { return std::isalnum(c) == 0; });
  for (const std::string_view brand : {"nvidia", "geforce", "rtx", "tesla"}) {
    if (plain.starts_with(brand)) plain.erase(0, brand.size());
  }
  if (plain.ends_with("gb")) plain.resize(plain.size() - 2);
  return plain;
}

}  // namespace

const Card* find_card(std::string_view name) {
  const auto* card = std::ranges::find(kCards, name, &Card::name);
  return card != kCards.end() ? card : nullptr;
}

const Card& card_called(std::string_view text, std::string_view source) {
  const std::string wanted = plain_name(text);
  std::vector<std::string> all;
  std::vector<std::string> variants;
  for (const Card& card : kCards) {
    if (wanted == plain_name(card.short_name) || wanted == plain_name(card.name)) return card;
    all.emplace_back(card.short_name);
    if (card.short_name.starts_with(wanted + "-")) variants.emplace_back(card.short_name);
  }
  if (!variants.empty())
    throw InputError("{} is \"{}\", which has several sizes. Use {}", source, text,
                     config::join(variants, " or "));
  throw InputError(
      "{} is \"{}\", which is an unknown card. Use {}. For another from Turing on, name the nearest and give "
      "its size with --device-memory",
      source, text, config::join(all, " or "));
}

std::optional<double> peak_flops(std::string_view name, DType dtype) {
  const Card* card = find_card(name);
  if (card == nullptr || (dtype == DType::kBFloat16 && card->is_turing)) return std::nullopt;
  return 1e12 * (dtype == DType::kFloat32 ? card->single_tflops : card->half_tflops);
}

}  // namespace dstrain::monitor
