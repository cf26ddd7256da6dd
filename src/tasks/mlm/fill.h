#pragma once

#include "data/framing.h"
#include "tasks/prediction.h"

namespace dstrain::tasks::mlm {

/// Fills in the mask tokens of each row's "text". Each mask sees the window of tokens around it, within
/// `frame`, with the other masks unfilled.
std::vector<Prediction> fill_masks(std::span<const InputRow> rows, const Query& query, Predictor& model,
                                   const Task& task, const data::Template& frame);

}  // namespace dstrain::tasks::mlm
