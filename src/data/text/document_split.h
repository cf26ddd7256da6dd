#pragma once

#include <cstdint>
#include <functional>

#include "data/split.h"
#include "data/text/documents.h"

namespace dstrain::data {

/// Gives `sink` the part of a corpus that data.eval_fraction leaves to `split`. Whole documents are held out,
/// by their share of the bytes. One that is longer than all that is to be held out gives that share of its
/// end. `read_all` is called twice, and must give the same documents both times.
void read_split(Split split, double fraction, const std::function<void(DocumentSink&)>& read_all,
                DocumentSink& sink);

}  // namespace dstrain::data
