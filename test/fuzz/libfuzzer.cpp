// libFuzzer's way into one target. scripts/fuzz runs it.
//
//   fuzz_parsers                                      lists the targets
//   DSTRAIN_FUZZ_TARGET=NAME fuzz_parsers FOLDER ...  adds the target's seeds to FOLDER, and fuzzes from
//   there DSTRAIN_FUZZ_TARGET=NAME fuzz_parsers FILE        repeats a finding

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "fuzz/targets.h"

namespace {

using namespace dstrain;  // NOLINT(google-build-using-namespace)

const fuzz::Target& chosen_target() {
  static const fuzz::Target& target = []() -> const fuzz::Target& {
    const char* name = std::getenv("DSTRAIN_FUZZ_TARGET");
    const auto targets = fuzz::all_targets();
    const auto found = std::ranges::find(targets, name != nullptr ? name : "", &fuzz::Target::name);
    if (found != targets.end()) return *found;
    for (const fuzz::Target& each : targets) fmt::print("{}\n", each.name);
    std::exit(name == nullptr ? 0 : 2);
  }();
  return target;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter): libFuzzer's names and types.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  log::mute();
  const std::vector<std::string> seeds = chosen_target().seeds();
  if (*count < 2 || !fs::is_directory((*arguments)[1])) return 0;
  for (std::size_t i = 0; i < seeds.size(); ++i)
    write_file_atomically(fs::path((*arguments)[1]) / fmt::format("seed-{}", i), seeds[i]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  try {
    chosen_target().run({reinterpret_cast<const char*>(bytes), size});
  } catch (const InputError& refusal) {
    DS_ASSERT(*refusal.what() != '\0');
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
