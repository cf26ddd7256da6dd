#pragma once

#include <span>

#include "tasks/classes.h"
#include "tasks/prediction.h"

/// From a head's logits to the scores and the predictions of the tasks that classify.
namespace dstrain::tasks {

/// What `Task::reduce` keeps of one sample. See `to_bytes`.
struct ClassOutcome {
  std::int64_t index = 0;  ///< Of the sample in its data set.
  std::int32_t label = 0;
  std::int32_t guess = 0;
  double loss = 0;
};

/// `logits` has one for each class, without padding.
ClassOutcome outcome_of(std::int64_t index, std::int32_t label, std::span<const float> logits);

/// "loss", and in percent "accuracy" and "macro_f1", which is over the classes that are a label or a guess,
/// as in scikit-learn. The order of `outcomes` does not matter.
Evaluation score_classes(std::vector<ClassOutcome> outcomes, const Classes& classes);

/// The text of confusion.json: {"labels": [NAME, ...], "cells": [[LABEL, GUESS, COUNT], ...]}. The cells are
/// sorted, count the classes from 0, and leave out what never happened.
std::string confusion_of(std::span<const ClassOutcome> outcomes, const Classes& classes);

/// The likeliest class, and the `top` candidates. `logits` is one row, which may be padded.
Prediction class_prediction(const at::Tensor& logits, const Classes& classes, std::int64_t top);

}  // namespace dstrain::tasks
