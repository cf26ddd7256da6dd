#pragma once

#include "tasks/input_rows.h"

namespace dstrain::tasks {

/// Streams the rows of `input` to `visit`, numbered from 1: by the task's own reader, as a table, or else as
/// plain text, whose blank lines are no rows. Throws InputError with the file and the place.
void read_input(const fs::path& input, const InputFormat& format, const RowVisitor& visit);

}  // namespace dstrain::tasks
