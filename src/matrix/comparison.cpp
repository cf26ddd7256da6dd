#include "matrix/comparison.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "base/error.h"
#include "checkpoint/safetensors.h"

namespace dstrain::matrix {
namespace {

using config::Config;

struct Tolerances {
  double loss;
  double grad_norm;
  double weights;
  double gradient;
};

// docs/results.md has the measurements.
constexpr Tolerances kFp32{1e-4, 1e-3, 0.1, 1e-3};
constexpr Tolerances kFp16{5e-3, 2e-2, 0.3, 2e-2};
constexpr Tolerances kBf16{4e-2, 5e-2, 0.5, 0.1};

/// Widens the tolerances for a model with a ReLU or a gate. Those turn a rounding error into a different
/// gradient, so two correct runs drift apart with each update. A matrix that does not train at all is still 1
/// away.
Tolerances for_non_smooth(const Tolerances& smooth) {
  return {5 * smooth.loss, 5 * smooth.grad_norm, 0.8, smooth.gradient};
}

bool uses(const Trial& trial, DType dtype) {
  const config::Precision& precision = trial.config.precision;
  return precision.parameters == dtype || precision.accumulation == dtype || precision.communication == dtype;
}

Tolerances tolerances_for(const Trial& a, const Trial& b, std::optional<double> given) {
  const auto either_uses = [&](DType dtype) { return uses(a, dtype) || uses(b, dtype); };
  Tolerances usual = either_uses(DType::kBFloat16) ? kBf16 : either_uses(DType::kFloat16) ? kFp16 : kFp32;
  if (!a.is_smooth) usual = for_non_smooth(usual);
  if (!given) return usual;
  return {*given, *given, std::max(*given, usual.weights), std::max(*given, usual.gradient)};
}

/// The config with every setting reset that must not change its result.
Config without_layout(Config config) {
  config.batch = {.global = config.batch.global};
  config.precision.accumulation = config.precision.communication = config.precision.parameters;
  config.steps_per_print = 0;
  config.zero = {.group_size = config.compression ? config.zero.group_size : 0};  // Signs cross the groups.
  config.recomputes = false;
  config.model.moe.ep_size = 1;
  config.data.cache_dir.clear();
  config.data.require_cache = false;
  config.train = {.steps = config.train.steps,
                  .seed = config.train.seed,
                  .device = config.train.device,
                  .init_from = config.train.init_from};
  config.checkpoints = {};
  config.monitors = {};
  config.debug = {.overflow_steps = config.debug.overflow_steps};
  return config;
}

void keep_largest(Difference& difference, double size, std::string where) {
  if (size <= difference.size) return;
  difference.size = size;
  difference.where = std::move(where);
}

/// The largest difference in `field`, relative to its largest value so far: a value near zero is mostly
/// rounding.
Difference compare_series(Difference difference, double Trial::Update::* field, const Trial& trial,
                          const Trial& reference, std::int64_t updates) {
  double scale = DBL_MIN;
  for (std::int64_t i = 0; i < updates; ++i) {
    const double expected = reference.updates.at(i).*field;
    scale = std::max(scale, std::abs(expected));
    keep_largest(difference, std::abs(trial.updates.at(i).*field - expected) / scale,
                 fmt::format("step {}", trial.updates[i].step));
  }
  return difference;
}

/// Leaves out each weight's last bit, since early in a warm-up a whole update can be that small.
double squared_distance(const checkpoint::SafetensorsReader& a, const checkpoint::SafetensorsReader& b,
                        const std::string& name, std::int64_t count) {
  constexpr std::int64_t kAtOnce = std::int64_t{1} << 18U;
  double sum = 0;
  for (std::int64_t first = 0; first < count; first += kAtOnce) {
    std::vector<float> x(std::min(kAtOnce, count - first));
    std::vector<float> y(x.size());
    a.read(name, first, x);
    b.read(name, first, y);
    for (std::size_t i = 0; i < x.size(); ++i)
      sum += std::pow(std::max(0.0, std::abs(double{x[i]} - y[i]) - FLT_EPSILON * std::abs(y[i])), 2);
  }
  return sum;
}

/// The distance between the runs over the distance moved. A vector counts only towards the whole model: some
/// have no gradient but rounding errors, as a key's bias has, and Adam makes full steps of those.
Difference compare_weights(Difference difference, const Trial& trial, const Trial& reference) {
  using Kind = Trial::Tensor::Kind;
  const checkpoint::SafetensorsReader own(trial.weights_file());
  const checkpoint::SafetensorsReader expected(reference.weights_file());
  double all_apart = 0;
  double all_moved = 0;
  for (const auto& [name, tensor] : reference.tensors) {
    const double apart = squared_distance(own, expected, name, tensor.count);
    const double moved = std::max(tensor.moved, trial.tensors.at(name).moved);
    if (tensor.kind != Kind::kVector && apart > 0) keep_largest(difference, std::sqrt(apart / moved), name);
    if (tensor.kind == Kind::kStatistic) continue;
    all_apart += apart;
    all_moved += moved;
  }
  keep_largest(difference, std::sqrt(all_apart / all_moved), "the whole model");
  return difference;
}

/// Over the first `updates` updates. The loss after those still shows what they did.
std::vector<Difference> compare_updates(const Trial& trial, const Trial& reference, const Tolerances& limits,
                                        std::int64_t updates) {
  using Update = Trial::Update;
  const std::int64_t losses = std::min(updates + 1, std::ssize(trial.updates));
  return {compare_series({"loss", 0, limits.loss}, &Update::loss, trial, reference, losses),
          compare_series({"grad_norm", 0, limits.grad_norm}, &Update::grad_norm, trial, reference, updates),
          compare_weights({"gradient", 0, limits.gradient}, *trial.sgd_step, *reference.sgd_step)};
}

Comparison to_comparison(std::vector<Difference> differences, const Trial& trial, const Trial& reference) {
  std::string mismatch;
  const auto object = [&](const std::string& reason) { mismatch += (mismatch.empty() ? "" : "; ") + reason; };
  if (!std::ranges::equal(trial.updates, reference.updates, {}, &Trial::Update::step, &Trial::Update::step))
    object("they skipped different steps, so lower fp16.loss_scale");
  for (const Difference& d : differences) {
    if (!d.is_tolerable())
      object(fmt::format("the difference in {} is {:.2g} at {}, over the tolerance of {:g}", d.name, d.size,
                         d.where, d.tolerance));
  }
  return {std::move(differences), mismatch};
}

}  // namespace

bool is_same_experiment(const Config& a, const Config& b) { return without_layout(a) == without_layout(b); }

bool should_agree(const Trial& a, const Trial& b) {
  return is_same_experiment(a.requested, b.requested) &&
         (!a.depends_on_micro_batches || a.config.batch.micro == b.config.batch.micro);
}

Comparison compare_start(const Trial& trial, const Trial& reference, std::optional<double> tolerance,
                         std::int64_t updates) {
  return to_comparison(
      compare_updates(trial, reference, tolerances_for(trial, reference, tolerance), updates), trial,
      reference);
}

Comparison compare(const Trial& trial, const Trial& reference, std::optional<double> tolerance) {
  const Tolerances limits = tolerances_for(trial, reference, tolerance);
  std::vector<Difference> differences = compare_updates(trial, reference, limits, std::ssize(trial.updates));
  differences.push_back(compare_weights({"weights", 0, limits.weights}, trial, reference));
  return to_comparison(std::move(differences), trial, reference);
}

}  // namespace dstrain::matrix
