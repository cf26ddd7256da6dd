#pragma once

#include <deque>
#include <optional>
#include <set>
#include <span>

#include "nn/routing.h"
#include "nn/trace.h"

namespace dstrain::nn {

struct Network;

using Forward = std::function<Value(const Value& x)>;

/// Where a layer declares its parameters: a name, within the block that is being added.
class Scope {
 public:
  struct Experts {
    std::int64_t count;
    std::string module;  ///< The name that ".experts.N" follows.
  };

  Scope(Network& network, std::string name, bool is_new = false, std::optional<Experts> experts = {})
      : network_(&network), name_(std::move(name)), is_new_(is_new), experts_(std::move(experts)) {}

  /// The scope "NAME.child".
  [[nodiscard]] Scope operator/(const std::string& child) const {
    return {*network_, name_ + "." + child, is_new_, experts_};
  }
  /// A scope in the same block, whose name does not begin with the block's.
  [[nodiscard]] Scope named(std::string name) const { return {*network_, std::move(name)}; }
  /// The same scope, for layers that pretrained weights lack if `is_new`. An expert then starts from the
  /// dense layer whose place it takes, and any other tensor afresh.
  [[nodiscard]] Scope as_new(bool is_new) const { return {*network_, name_, is_new, experts_}; }
  /// Gives the block a set of experts. Each tensor in the scope that is returned exists once for each, as
  /// "NAME.experts.N.*".
  [[nodiscard]] Scope add_experts(std::int64_t count) const;

  /// Declares one parameter, made of `tensors`. Their names are relative to the scope.
  [[nodiscard]] params::Param* add(std::vector<params::TensorSpec> tensors) const;
  /// The same for values that the model updates itself (`ParamSet::Kind::kStatistics`).
  [[nodiscard]] params::Param* add_statistics(std::vector<params::TensorSpec> tensors) const;
  /// Lets the block use the parameter that an earlier block declared under the full name `tensor`.
  [[nodiscard]] params::Param* tie(const std::string& tensor) const;

  [[nodiscard]] Network& network() const { return *network_; }

 private:
  Network* network_;
  std::string name_;
  bool is_new_;
  std::optional<Experts> experts_;
};

/// Model FLOPs: two for each multiply-add of the products that training needs. Recomputation, padding and
/// element-wise work do not count, so the number is the same however a step is carried out.
struct Flops {
  double forward = 0;
  double backward = 0;
};

/// A list of blocks and the descriptions of their parameters. It holds no tensors until an engine binds them,
/// and knows nothing of ranks, stages or shards.
struct Network {
  Network() = default;
  Network(Network&&) noexcept = default;  // Blocks point into `param_sets`, so it cannot be copied.
  Network& operator=(Network&&) noexcept = default;

  /// Adds a block. `make(scope, args...)` constructs its layers and returns its `Forward`.
  template <class Make, class... Args>
  void add_block(const std::string& name, const Make& make, const Args&... args) {
    blocks.push_back({name, {&param_sets.emplace_back()}});
    const Forward forward = forwards_.emplace_back(make(Scope(*this, name), args...));
    blocks.back().forward = [forward](const at::Tensor& x, const params::Pass& pass) {
      return forward({x, &pass}).tensor;
    };
  }

  /// One for each block.
  [[nodiscard]] std::vector<BlockFootprint> footprints(const Conditions& conditions) const;
  /// One for each block. Backward stops at the first block that trains, and leaves out frozen weights'
  /// gradients.
  [[nodiscard]] std::vector<Flops> flops(const Extent& batch) const;

  /// A weight whose product goes through `Linear`, and so can have an adapter.
  struct Projection {
    const params::Param* weight;
    bool is_in_layer;  ///< And not in the head.
  };
  [[nodiscard]] std::vector<Projection> projections() const;

  std::deque<params::ParamSet> param_sets;
  std::vector<params::Block> blocks;

  // The layers fill in the rest as they are constructed.

  /// Set in a model that predicts tokens: the [rows, padded vocabulary] logits for rows of its last block's
  /// input. That block's weights must be in place.
  std::function<at::Tensor(const at::Tensor& x)> token_logits;
  /// Whether the last block's losses are 0 until its backward pass has run.
  bool defers_losses = false;
  /// Tensors outside the head that pretrained weights are not expected to have.
  std::set<std::string> additions;
  /// The tensors that have a row for each class, and start afresh if the weights' classes are others.
  std::set<std::string> class_tensors;
  std::uint32_t site_count =
      0;  ///< Each place that draws random numbers takes the next site, which keys them.
  /// How many values its operations add up over a step, in `Pass::step_stats`.
  std::int64_t step_stat_count = 0;
  /// If set, runs on the device after each step's update, with the step statistics summed over the ranks. It
  /// must change nothing if the step was skipped.
  std::function<void(const params::Pass& pass)> end_step;
  std::vector<std::int64_t> gate_stats;  ///< Where the step statistics of each layer with experts begin.
  /// Set in a model with experts: reads a step's statistics, on the host.
  std::function<Routing(std::span<const float> step_stats)> routing;
  /// False if a step reads device values on the host, and so cannot be captured.
  bool capturable = true;
  /// False if a ReLU or a gate can turn a rounding error into a different gradient.
  bool is_smooth = true;
  double dropout = 0;  ///< The highest of its rates.

 private:
  [[nodiscard]] std::vector<Trace> trace(const Conditions& conditions, const Extent& batch) const;

  std::vector<Forward> forwards_;
};

}  // namespace dstrain::nn
