#pragma once

#include "config/config.h"
#include "kernels/backend/backend.h"

/// DeepSpeed's schedulers, as functions of the number of updates applied so far. For kernels only.
namespace dstrain::kernels {
inline namespace DS_BACKEND {

/// How far the rate has risen, from 0 to 1. As in DeepSpeed, the first two updates are both at 0, and a
/// warm-up of 1 is one of 2. `k` is at most `warmup`.
DS_DEVICE double warmup_share(const config::Schedule& schedule, double k, double warmup) {
  const double done = fmax(k, 1.0);
  return schedule.logarithmic_warmup ? log(done) / log(warmup) : (done - 1) / warmup;
}

DS_DEVICE double warmup_then_decay(const config::Schedule& schedule, double k) {
  using Type = config::Schedule::Type;
  constexpr double kPi =
      3.141592653589793;  // NOLINT(modernize-use-std-numbers): device code has no <numbers>
  const bool is_cosine = schedule.type == Type::kWarmupCosine;
  const double warmup = schedule.warmup_steps == 1 ? 2 : static_cast<double>(schedule.warmup_steps);
  const auto total_steps = static_cast<double>(schedule.total_steps);
  const double decay_steps = fmax(1.0, total_steps - warmup);
  double share = 1;
  if (warmup > 0 && k <= warmup) {
    if (is_cosine && k == 0) return 0;
    share = warmup_share(schedule, k, warmup);
  } else if (is_cosine) {
    const double height = (1 + cos(kPi * fmin(1.0, (k - warmup) / decay_steps))) / 2;
    return schedule.final_lr + (schedule.max_lr - schedule.final_lr) * height;
  } else if (schedule.type == Type::kWarmupDecay) {
    share = fmin(1.0, fmax(0.0, (total_steps - k + 1) / decay_steps));
  }
  return schedule.min_lr + (schedule.max_lr - schedule.min_lr) * share;
}

/// From 0 up to 1 and back, and 0 afterwards.
DS_DEVICE double cycle_height(const config::Schedule::Cycle& cycle, std::int64_t k) {
  const std::int64_t left = cycle.first_steps + cycle.second_steps - k;
  if (left <= 0) return 0;
  const bool rises = k <= cycle.first_steps;
  const std::int64_t position = rises ? k : left;
  const std::int64_t length = rises ? cycle.first_steps : cycle.second_steps;
  const std::int64_t stairs = rises ? cycle.first_stairs : cycle.second_stairs;
  if (stairs == 0) return static_cast<double>(position) / static_cast<double>(length);
  const std::int64_t stair = position * stairs / length;
  return static_cast<double>(stair) / static_cast<double>(stairs);
}

/// The intervals of decay that have passed since the cycle ended.
DS_DEVICE double cycle_decay(const config::Schedule::Cycle& cycle, std::int64_t k) {
  const std::int64_t past = k - cycle.first_steps - cycle.second_steps;
  return past <= 0 || cycle.decay_steps == 0
             ? 0
             : static_cast<double>(past) / static_cast<double>(cycle.decay_steps);
}

/// The rate of the update that follows `applied` others.
DS_DEVICE double learning_rate(const config::Schedule& schedule, std::int64_t applied) {
  using Type = config::Schedule::Type;
  if (schedule.type == Type::kConstant) return schedule.max_lr;
  if (schedule.type == Type::kOneCycle) {
    const double rate =
        schedule.min_lr + (schedule.max_lr - schedule.min_lr) * cycle_height(schedule.cycle, applied);
    return rate / (1 + schedule.cycle.decay_lr_rate * cycle_decay(schedule.cycle, applied));
  }
  if (schedule.type == Type::kRangeTest) {
    const config::Schedule::RangeTest& test = schedule.range_test;
    const double intervals = static_cast<double>(applied) / static_cast<double>(test.step_size);
    return schedule.min_lr * (1 + test.step_rate * (test.staircase ? floor(intervals) : intervals));
  }
  return warmup_then_decay(schedule, static_cast<double>(applied));
}

/// The first beta of that update: `configured`, unless OneCycle moves it. Its decay would take it past 1,
/// where a moment grows without bound, so it stops short of that.
DS_DEVICE double first_beta(const config::Schedule& schedule, double configured, std::int64_t applied) {
  const config::Schedule::Cycle& cycle = schedule.cycle;
  if (!cycle.cycles_momentum) return configured;
  const double beta =
      cycle.max_momentum - (cycle.max_momentum - cycle.min_momentum) * cycle_height(cycle, applied);
  return fmin(beta * (1 + cycle.decay_momentum_rate * cycle_decay(cycle, applied)), fmax(beta, 0.999));
}

}  // namespace DS_BACKEND
}  // namespace dstrain::kernels
