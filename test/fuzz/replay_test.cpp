#include <doctest/doctest.h>

#include <random>

#include "base/error.h"
#include "base/log.h"
#include "fuzz/targets.h"

namespace dstrain::fuzz {
namespace {

/// With a piece of itself written over another, and perhaps cut short.
std::string damaged(std::string input, std::mt19937_64& random) {
  const std::string piece = input.substr(random() % input.size(), random() % 8);
  input.replace(random() % input.size(), random() % 8, piece);
  return random() % 4 == 0 ? input.substr(0, random() % (input.size() + 1)) : input;
}

TEST_CASE("each fuzz target accepts its seeds, and accepts or refuses them when they are damaged") {
  const log::Quiet quiet;
  std::mt19937_64 random(1);
  for (const Target& target : all_targets()) {
    CAPTURE(std::string(target.name));
    const std::vector<std::string> seeds = target.seeds();
    for (const std::string& seed : seeds) CHECK_NOTHROW(target.run(seed));
    int refused = 0;
    for (int round = 0; round < 200; ++round) {
      const std::string input = damaged(seeds[round % seeds.size()], random);
      CAPTURE(input);
      try {
        target.run(input);
      } catch (const InputError&) {
        ++refused;
      }
    }
    if (target.name != "results") CHECK(refused > 0);  // A report leaves out what is damaged.
  }
}

}  // namespace
}  // namespace dstrain::fuzz
