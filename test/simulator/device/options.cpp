#include "simulator/device/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>

namespace dstrain::simulator {
namespace {

constexpr std::size_t kMiB = 1U << 20U;

constexpr std::array kCards = {
    Card{"H100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 227 * 1024, 81079 * kMiB},
    Card{"A100", "NVIDIA A100-SXM4-40GB", 8, 0, 108, 2048, 163 * 1024, 40442 * kMiB},
    Card{"T4", "Tesla T4", 7, 5, 40, 1024, 64 * 1024, 15095 * kMiB},
    Card{"L4", "NVIDIA L4", 8, 9, 58, 1536, 99 * 1024, 22574 * kMiB},
    Card{"B200", "NVIDIA B200", 10, 0, 148, 2048, 227 * 1024, 182632 * kMiB},
    Card{"RTX5090", "NVIDIA GeForce RTX 5090", 12, 0, 170, 1536, 99 * 1024, 32109 * kMiB},
    Card{"V100", "Tesla V100-SXM2-16GB", 7, 0, 80, 2048, 96 * 1024, 16144 * kMiB}};

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? otherwise : value;
}

Card card_named(const std::string& name) {
  const auto* card = std::ranges::find(kCards, name, &Card::short_name);
  if (card != kCards.end()) return *card;
  std::array<std::string_view, kCards.size()> names;
  std::ranges::transform(kCards, names.begin(), &Card::short_name);
  fmt::print(stderr, "error: --gpu is {}, but must be one of {}\n", name, fmt::join(names, ", "));
  std::_Exit(2);
}

Options read_options() {
  Options read{.card = card_named(variable("DSTRAIN_SIMULATOR_GPU", "H100")),
               .gpus = std::stoi(variable("DSTRAIN_SIMULATOR_GPUS", "1")),
               .dry = !variable("DSTRAIN_SIMULATOR_DRY").empty(),
               .counts_file = variable("DSTRAIN_SIMULATOR_COUNTS")};
  if (const std::string memory = variable("DSTRAIN_SIMULATOR_MEMORY"); !memory.empty())
    read.card.memory_bytes = std::stoul(memory) * kMiB;
  return read;
}

}  // namespace

// Like all of the simulator's state it is never destroyed, because LibTorch calls CUDA while the process
// exits.
const Options& options() {
  static const auto* read = new Options(read_options());
  return *read;
}

}  // namespace dstrain::simulator
