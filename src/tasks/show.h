#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tasks/task.h"

namespace dstrain::tasks {

/// A training sample as the model is given it in step 1, with ⟦ and ⟧ around the tokens that carry loss, and
/// after an arrow any class. It is read back from the task's inputs for a model with this `head`. Throws
/// InputError if those are not tokens.
std::string show_sample(const Task& task, std::string_view head, std::int64_t index);

}  // namespace dstrain::tasks
