#pragma once

#include <vector>

#include "zero/schedule.h"

/// Which weights DiLoCo exchanges when, and how large its messages are. It holds no tensors, so a plan uses
/// it as training does.
namespace dstrain::compress {

/// Units whose changes travel together, once in every `inner_steps` steps.
struct Fragment {
  std::vector<const zero::UnitSpec*> units;
  std::int64_t first_step = 0;  ///< After which it is first sent.
  std::int64_t period = 1;
  /// The elements that one rank exchanges: its shards, each divided among its replicas in the worker.
  std::int64_t count = 0;

  [[nodiscard]] bool is_sent_after(std::int64_t step) const {
    return step >= first_step && (step - first_step) % period == 0;
  }
};

/// Deals the units that train into fragments of about equal size, the same in every layout, so that equal
/// layers take turns. With fewer units than `options.fragments` there are fewer. They point into `schedule`.
std::vector<Fragment> cut_into_fragments(const zero::Schedule& schedule, const config::Diloco& options);

/// The bytes of a message about `count` elements.
std::int64_t message_bytes(std::int64_t count, const config::Diloco& options);

/// What one rank sends to the other workers in an exchange of `fragment`: two all-to-alls of equal size.
std::int64_t bytes_sent_for(const Fragment& fragment, const config::Diloco& options);

}  // namespace dstrain::compress
