#pragma once

#include "data/squad/dataset.h"
#include "tasks/prediction.h"

namespace dstrain::tasks::squad {

/// The training fact that says that the model has seen questions with no answer.
inline constexpr const char* kMayAbstain = "may_abstain";

/// Answers the query's question as evaluation would, reading a long context in windows. No two candidates
/// begin at one place. Where the model may abstain and finds no answer likelier, the text is empty.
Prediction answer(const Query& query, Predictor& model, const Task& task, const data::WindowOptions& options);

/// A table of questions and contexts, or SQuAD's own JSON.
InputFormat question_format(const data::SquadColumns& columns);
std::vector<Prediction> answer_rows(std::span<const InputRow> rows, const Query& query, Predictor& model,
                                    const Task& task, const data::WindowOptions& options);

}  // namespace dstrain::tasks::squad
