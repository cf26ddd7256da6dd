#include "data/splits/hold_out.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/unicode.h"
#include "base/units.h"
#include "data/splits/data_file.h"

namespace dstrain::data {
namespace {

/// Takes groups out of the training data, but never the last example of a class.
class GroupChoice {
 public:
  explicit GroupChoice(std::span<const Example> examples)
      : examples_(examples), members_(examples.size()), is_held_(examples.size()) {
    std::iota(members_.begin(), members_.end(), 0);
    std::ranges::sort(members_, {},
                      [&](std::size_t i) { return std::pair(examples[i].group, examples[i].label); });
    for (std::size_t first = 0; first < members_.size(); first += groups_.back().members.size())
      add_group(first);

    // Each class's groups are shuffled and spread evenly from 0 to 1, so any start of the order has its share
    // of each.
    std::ranges::sort(groups_, {}, &Group::shuffled);
    std::map<std::int64_t, double> sizes;
    for (Group& group : groups_)
      group.turn =
          (sizes[group.label] += static_cast<double>(group.size)) - static_cast<double>(group.size) / 2;
    for (Group& group : groups_) group.turn /= std::max(sizes[group.label], 1.0);
    std::ranges::stable_sort(groups_, {}, &Group::turn);
  }

  /// Takes the groups that fit, in turn. Returns whether there were any.
  bool take_share(double fraction) {
    const std::int64_t wanted = std::llround(fraction * static_cast<double>(total_));
    std::int64_t room = wanted;
    for (const Group& group : groups_) {
      if (group.size <= room && take(group)) room -= group.size;
    }
    return room < wanted;
  }

  bool take_smallest() {
    std::ranges::stable_sort(groups_, {}, &Group::size);
    return std::ranges::any_of(groups_, [&](const Group& group) { return take(group); });
  }

  [[nodiscard]] const std::vector<bool>& is_held() const { return is_held_; }

 private:
  struct Group {
    std::span<const std::size_t> members;
    std::int64_t label = 0;  ///< The least of its members'.
    std::int64_t size = 0;
    std::uint64_t shuffled = 0;
    double turn = 0;
  };

  void add_group(std::size_t first) {
    const Example& leader = examples_[members_[first]];
    Group group{.label = leader.label, .shuffled = hash_bytes(std::as_bytes(std::span(&leader.group, 1)))};
    std::size_t end = first;
    for (; end < members_.size() && examples_[members_[end]].group == leader.group; ++end) {
      group.size += examples_[members_[end]].size;
      ++trained_[examples_[members_[end]].label];
    }
    group.members = std::span(members_).subspan(first, end - first);
    total_ += group.size;
    groups_.push_back(group);
  }

  bool take(const Group& group) {
    bool leaves_some = true;
    for (const std::size_t member : group.members) leaves_some &= --trained_[examples_[member].label] > 0;
    for (const std::size_t member : group.members) {
      is_held_[member] = leaves_some;
      if (!leaves_some) ++trained_[examples_[member].label];
    }
    return leaves_some;
  }

  std::span<const Example> examples_;
  std::vector<std::size_t> members_;  ///< The examples' indices, group by group.
  std::vector<Group> groups_;
  std::int64_t total_ = 0;
  std::map<std::int64_t, std::int64_t> trained_;  ///< How many of each class's examples are left.
  std::vector<bool> is_held_;
};

}  // namespace

// FNV-1a, which unlike XXH3's chained calls does not depend on where the parts end.
std::uint64_t group_of(std::string_view text, std::uint64_t earlier) {
  constexpr std::uint64_t kPrime = 0x100000001B3;
  for (const unsigned char c : text) {
    if (c > ' ' && !is_ascii_punctuation(c))
      earlier = (earlier ^ ('A' <= c && c <= 'Z' ? c | 0x20U : c)) * kPrime;
  }
  return earlier;
}

std::vector<bool> choose_held_out(std::span<const Example> examples, double fraction) {
  GroupChoice choice(examples);
  choice.take_share(fraction);
  return choice.is_held();
}

std::vector<std::int64_t> examples_of(Split split, std::span<const Example> examples,
                                      const config::Data& options) {
  std::vector<bool> is_held(examples.size(), split == Split::kEval);
  if (options.eval_fraction > 0) {
    GroupChoice choice(examples);
    if (!choice.take_share(options.eval_fraction) && !choice.take_smallest()) {
      throw InputError(
          "data.eval_fraction can hold out none of the {} examples of data.train, since those with the same "
          "text stay "
          "together and training needs some of every kind; add examples, or name other files in data.eval "
          "instead",
          format_count(std::ssize(examples)));
    }
    is_held = choice.is_held();
  }
  std::vector<std::int64_t> indices;
  for (std::int64_t index = 0;
       index < std::ssize(examples) && std::ssize(indices) < options.max_examples.value_or(kNoLimit);
       ++index) {
    if (is_held[index] == (split == Split::kEval)) indices.push_back(index);
  }
  return indices;
}

std::int64_t examples_to_read(const config::Data& options) {
  return options.eval_fraction > 0 ? kNoLimit : options.max_examples.value_or(kNoLimit);
}

}  // namespace dstrain::data
