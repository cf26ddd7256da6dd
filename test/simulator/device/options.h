#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace dstrain::simulator {

struct Card {
  std::string_view short_name;
  std::string_view name;
  int major;  ///< Of the compute capability.
  int minor;
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes;  ///< The most shared memory that a block can ask for.
  std::size_t memory_bytes;
};

/// What scripts/simulate was told, which it passes on in the environment.
struct Options {
  Card card;
  int gpus = 1;
  bool dry = false;
  std::string counts_file;
};

/// Exits with status 2 if there is no such card.
const Options& options();

}  // namespace dstrain::simulator
