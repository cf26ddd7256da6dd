#pragma once

#include "jinja/value.h"

namespace dstrain::data {

/// The list or the dict that a string spells, as JSON, Python or NumPy writes it, which is how a CSV file
/// holds one: `["a", "b"]`, `['a' 'b']` or `{'text': array(['a'], dtype=object)}`. Any other cell comes back
/// as it is.
jinja::Value unpacked(const jinja::Value& cell);

}  // namespace dstrain::data
