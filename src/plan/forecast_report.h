#pragma once

#include "config/node.h"
#include "plan/forecast.h"

namespace dstrain::plan {

/// Paragraphs, each after an empty line. Nothing, unless there is a network or a compressed optimizer.
std::string describe_forecast(const Forecast& forecast);

/// Adds "prediction" and "compression".
void add_forecast(const Forecast& forecast, config::Node& root);

}  // namespace dstrain::plan
