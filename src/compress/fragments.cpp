#include "compress/fragments.h"

#include <algorithm>
#include <functional>

#include "kernels/diloco.h"

namespace dstrain::compress {
namespace {

/// Without padding, and with the experts of all ranks.
std::int64_t parameters_in(const zero::UnitSpec* unit) {
  std::int64_t count = 0;
  for (const params::Param& param : unit->set->params) {
    for (const params::TensorSpec& tensor : param.tensors) count += tensor.count();
  }
  return count;
}

}  // namespace

// The largest unit goes first, and each to the fragment that is smallest so far.
std::vector<Fragment> cut_into_fragments(const zero::Schedule& schedule, const config::Diloco& options) {
  std::vector<const zero::UnitSpec*> units;
  for (const zero::UnitSpec& unit : schedule.units) {
    if (unit.set->trains()) units.push_back(&unit);
  }
  std::ranges::stable_sort(units, std::greater(), parameters_in);
  const std::int64_t count = std::min(options.fragments, std::ssize(units));
  std::vector<Fragment> fragments;
  fragments.reserve(count);
  for (std::int64_t number = 1; number <= count; ++number)
    fragments.push_back({.first_step = number * options.inner_steps / count, .period = options.inner_steps});
  std::vector<std::int64_t> sizes(count);
  for (const zero::UnitSpec* unit : units) {
    const auto smallest = std::ranges::min_element(sizes);
    Fragment& fragment = fragments[smallest - sizes.begin()];
    fragment.units.push_back(unit);
    fragment.count += unit->shard_size / unit->replicas.size();
    *smallest += parameters_in(unit);
  }
  return fragments;
}

std::int64_t message_bytes(std::int64_t count, const config::Diloco& options) {
  return kernels::Changes{.bits = options.bits}.words_for(count) * std::int64_t{sizeof(std::uint16_t)};
}

std::int64_t bytes_sent_for(const Fragment& fragment, const config::Diloco& options) {
  return 2 * (options.workers - 1) * message_bytes(fragment.count / options.workers, options);
}

}  // namespace dstrain::compress
