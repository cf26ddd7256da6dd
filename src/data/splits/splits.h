#pragma once

#include <span>
#include <string>
#include <vector>

#include "config/config.h"
#include "data/splits/data_file.h"

/// Decides, by one rule for every task, which files are trained on and which are evaluated.
namespace dstrain::data {

/// Whether data.train or data.eval asks for the built-in task.
bool is_synthetic(std::span<const std::string> sources);

/// The files that data.train or data.eval stands for, in the order of reading. There are none only for
/// synthetic data.
///
/// Of a folder or a pattern, evaluation reads the validation files, else the test files, else all. Training
/// reads all that are not held out, by their names or because evaluation reads them or a copy of them. A file
/// that is named for both is read by both, with a warning. Throws InputError where that leaves nothing, or is
/// not clear.
std::vector<DataFile> list_files(Split split, const DataFormat& format, const config::Config& config);

}  // namespace dstrain::data
