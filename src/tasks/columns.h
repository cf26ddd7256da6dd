#pragma once

#include <string_view>

#include "config/values.h"
#include "data/table/column.h"

/// The keys under data.columns, which tasks share.
namespace dstrain::tasks {

/// Declares the keys in `names`, such as "text text_pair label". It leaves the table in the section `data`.
void declare_columns(config::KeyTable& keys, std::string_view names);

/// Decides data.columns.`key`.
data::Column read_column(config::Values& values, std::string_view key);

}  // namespace dstrain::tasks
