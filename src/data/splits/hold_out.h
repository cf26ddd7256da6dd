#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "config/config.h"
#include "data/split.h"

/// data.eval_fraction: which examples of data.train are held out for evaluation. The choice depends only on
/// the examples and the fraction, and not on their order, the seed or the ranks.
namespace dstrain::data {

/// Whether there is anything to evaluate.
inline bool has_evaluation(const config::Data& options) {
  return !options.eval.empty() || options.eval_fraction > 0;
}

/// The split whose files hold the examples of `split`.
inline Split source_of(Split split, const config::Data& options) {
  return options.eval_fraction > 0 ? Split::kTrain : split;
}

/// What the choice knows of an example.
struct Example {
  /// Examples of one group stay together, so that the score is not on copies of training examples. It is a
  /// hash of content: see `group_of`.
  std::uint64_t group = 0;
  /// Its class, if the task has classes. Each then gives its share, and keeps some examples for training.
  std::int64_t label = 0;
  std::int64_t size = 1;  ///< What it counts for in the fraction.
};

/// A hash that is the same for texts that differ only in ASCII case, punctuation and white space. A text may
/// be given in parts, each with the result so far as `earlier`.
std::uint64_t group_of(std::string_view text, std::uint64_t earlier = 0);

/// Whether each example is held out: whole groups, as near to `fraction` of the total size as fits. If no
/// group is small enough, none is.
std::vector<bool> choose_held_out(std::span<const Example> examples, double fraction);

/// The indices of the examples of `split`, in order and cut to data.max_examples. `examples` are those of
/// `source_of(split)`. With data.eval_fraction they must be all of them, so that the cap does not change
/// which are held out, and neither split is then empty: it throws InputError if they are too few or too alike
/// for that.
std::vector<std::int64_t> examples_of(Split split, std::span<const Example> examples,
                                      const config::Data& options);

/// How many examples a reader has to keep for `examples_of`.
std::int64_t examples_to_read(const config::Data& options);

}  // namespace dstrain::data
