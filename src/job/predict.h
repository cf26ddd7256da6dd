#pragma once

#include "comm/world.h"
#include "config/settings.h"
#include "tasks/prediction.h"

namespace dstrain::job {

/// Answers `query` on this rank alone, with the model that `request` has as model.pretrained. Fills in the
/// parts of the query that come from the task and the model.
tasks::Prediction predict(config::Request request, tasks::Query query);

/// Answers each row of `input`, with the whole model on every rank, and returns their number. The leader's
/// `write` gets a line of JSON for each, in order, a batch at a time. Collective.
std::int64_t predict_file(const comm::World& world, config::Request request, tasks::Query query,
                          const fs::path& input, const std::function<void(std::string_view)>& write);

}  // namespace dstrain::job
