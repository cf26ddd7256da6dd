#include "nn/batch_norm.h"

#include <utility>

#include "kernels/batch_norm.h"
#include "ops/differentiable.h"
#include "ops/images.h"
#include "params/layout.h"

namespace dstrain::nn {
namespace {

// PyTorch's.
constexpr float kNormEps = 1e-5F;
constexpr float kNormMomentum = 0.1F;

kernels::FeatureMaps maps_of(const at::Tensor& x, const params::Pass& pass) {
  DS_ASSERT(x.is_contiguous());
  return {dtype_of(x), x.size(0), static_cast<int>(x.size(1) * x.size(2)), static_cast<int>(x.size(3)),
          ops::ImageBatch(pass).real_count()};
}

/// Two fp32 values for each channel of `x`, `count` times.
at::Tensor channel_pairs(const at::Tensor& x, std::int64_t count = 1) {
  return at::empty({count, 2, x.size(3)}, x.options().dtype(at::kFloat));
}

}  // namespace

/// One use of a norm, with what it keeps for backward.
class BatchNorm::Operation {
 public:
  Operation(const BatchNorm& norm, const Value& x, const at::Tensor& shortcut, const BatchNorm* shortcut_norm)
      : maps_(maps_of(x.tensor, *x.pass)),
        inputs_(x.pass->inputs),
        main_(norm, x.tensor, *x.pass),
        shortcut_(shortcut_norm == nullptr ? Term() : Term(*shortcut_norm, shortcut, *x.pass)),
        addend_(shortcut_norm == nullptr ? data_of(shortcut) : nullptr),
        is_identity_(addend_ != nullptr && shortcut.is_leaf()),
        carried_(norm.shortcut_gradient_),
        earlier_block_trains_(std::ranges::any_of(norm.earlier_sets_, &params::ParamSet::trains)) {
    DS_ASSERT((!shortcut.defined() || shortcut.is_contiguous()) && (!is_identity_ || carried_));
    if (shortcut.defined() && x.pass->training)
      mask_ = at::empty({maps_.count() / kernels::kPack}, x.tensor.options().dtype(at::kByte));
  }

  [[nodiscard]] at::Tensor forward() const {
    at::Tensor out = at::empty_like(main_.x);
    kernels::launch(stream_of(out), kernels::BatchNormForward{kernel(), data_of(out)});
    return out;
  }

  /// The gradients of x and of any shortcut.
  [[nodiscard]] ops::Tensors backward(const at::Tensor& grad) const {
    const ShortcutGradient added = carried_ ? std::exchange(*carried_, {}) : ShortcutGradient{};
    const bool returns_grad = addend_ != nullptr && !is_identity_;
    const int strips = kernels::plan_channel_strips(stream_of(grad), maps_).count;
    ops::Tensors scratch;
    const kernels::BatchNormBackward launched{.norm = kernel(),
                                              .strip_count = strips,
                                              .grad = data_of(grad),
                                              .added = data_of(added.values),
                                              .added_mask = data_of<std::uint8_t>(added.mask),
                                              .wants_shortcut_grad = returns_grad,
                                              .main = main_.backward(strips, scratch),
                                              .shortcut = shortcut_.backward(strips, scratch)};
    kernels::launch(stream_of(grad), launched);
    // If backward ends with this block, nothing would take the gradient.
    if (is_identity_ && earlier_block_trains_)
      *carried_ = {grad, launched.rewrites_grad() ? at::Tensor() : mask_};
    if (!mask_.defined()) return {main_.x};
    return {main_.x, returns_grad ? grad : shortcut_.x};
  }

 private:
  /// A tensor that is normalised, or with no members set, none.
  struct Term {
    Term() = default;
    Term(const BatchNorm& norm, const at::Tensor& input, const params::Pass& pass)
        : weight(norm.weight_), bias(norm.bias_), x(input.detach()), moments(norm.moments_of(input, pass)) {}

    /// Adds the memory that it points to to `scratch`.
    kernels::BatchNormBackward::Term backward(int strips, ops::Tensors& scratch) const {
      if (!x.defined()) return {};
      return {data_of<float>(scratch.emplace_back(channel_pairs(x, strips))),
              data_of<float>(scratch.emplace_back(channel_pairs(x))), weight->gradient_out(),
              bias->gradient_out()};
    }

    [[nodiscard]] kernels::NormTerm kernel() const {
      return {data_of(x), data_of<float>(moments), data_of(weight->value), data_of(bias->value)};
    }

    params::Param* weight = nullptr;
    params::Param* bias = nullptr;
    at::Tensor x;
    at::Tensor moments;
  };

  /// Made anew for backward, because the engine may have moved the weights since the forward pass.
  [[nodiscard]] kernels::BatchNorm kernel() const {
    return {maps_, kNormEps, main_.kernel(),
            shortcut_.x.defined() ? shortcut_.kernel() : kernels::NormTerm{addend_},
            data_of<std::uint8_t>(mask_)};
  }

  kernels::FeatureMaps maps_;
  at::Tensor inputs_;  ///< `maps_` points into it.
  Term main_;
  Term shortcut_;
  void* addend_;      ///< A shortcut with no norm. Backward does not read it, so it is not kept.
  bool is_identity_;  ///< Whether that is the block's input.
  std::shared_ptr<ShortcutGradient> carried_;
  bool earlier_block_trains_;
  at::Tensor mask_;
};

BatchNorm::BatchNorm(const Scope& scope, std::int64_t channels,
                     std::shared_ptr<ShortcutGradient> shortcut_gradient)
    : weight_(scope.add({{"weight", {channels}, {.constant = 1}}})),
      bias_(scope.add({{"bias", {channels}}})),
      running_(
          scope.add_statistics({{"running_mean", {channels}}, {"running_var", {channels}, {.constant = 1}}})),
      first_stat_(scope.network().step_stat_count),
      shortcut_gradient_(std::move(shortcut_gradient)) {
  Network& network = scope.network();
  network.is_smooth = false;
  for (const params::Block& block : std::span(network.blocks).first(network.blocks.size() - 1))
    earlier_sets_.insert(earlier_sets_.end(), block.params.begin(), block.params.end());

  // Moves the running moments towards the mean of the step's micro-batches'. The step statistics are spaced
  // as the running ones are in their flat buffer, so the last norm's launch covers those of all the others.
  network.step_stat_count += kernels::round_up(2 * channels, params::kAlignment);
  network.end_step = [first = &network.param_sets.front().params.front(), last = running_,
                      count = first_stat_ + 2 * channels](const params::Pass& pass) {
    auto* running = data_of<float>(first->value);
    DS_ASSERT(running + count == data_of<float>(last->value) + last->value.numel());
    kernels::launch(stream_of(first->value), kernels::UpdateRunningMoments{.count = static_cast<int>(count),
                                                                           .step_stats = pass.step_stats,
                                                                           .momentum = kNormMomentum,
                                                                           .state = pass.state,
                                                                           .running = running});
  };
}

at::Tensor BatchNorm::moments_of(const at::Tensor& x, const params::Pass& pass) const {
  if (!pass.training) return running_->value;
  const kernels::FeatureMaps maps = maps_of(x, pass);
  kernels::ChannelStrips strips = kernels::plan_channel_strips(stream_of(x), maps);
  const at::Tensor partials = channel_pairs(x, strips.count);
  strips.partials = data_of<float>(partials);
  at::Tensor moments = channel_pairs(x);
  kernels::launch(stream_of(x), kernels::MeasureChannels{maps, strips, data_of(x), data_of<float>(moments),
                                                         pass.step_stats + first_stat_, pass.token_weight});
  return moments;
}

Value BatchNorm::operator()(const Value& x, const Value& shortcut, const BatchNorm* shortcut_norm) const {
  if (Trace* trace = x.trace) {
    // Backward needs x, and of a shortcut with no norm only the ReLU's mask. If that shortcut was computed
    // last, x is already counted as kept.
    const std::int64_t mask = shortcut.trace == nullptr ? 0 : x.size.rows * x.size.width / kernels::kPack;
    // With a shortcut it ends the block, whose output and gradient are counted anyway, and works in place.
    const std::int64_t backward = shortcut.trace == nullptr ? 0 : -trace->bytes(x.size);
    return trace->record(
        x.size,
        {.keeps_input = shortcut.order <= x.order, .frees_input = true, .keeps = mask, .backward = backward});
  }
  const Operation operation(*this, x, shortcut.tensor, shortcut_norm);
  const auto forward = [&]() -> ops::Result {
    return {{operation.forward()},
            [operation](const ops::Tensors& grads) { return operation.backward(grads[0].contiguous()); }};
  };
  const bool has_shortcut = shortcut.tensor.defined();
  return x.with(ops::differentiable(
                    has_shortcut ? ops::Tensors{x.tensor, shortcut.tensor} : ops::Tensors{x.tensor}, forward)
                    .front());
}

}  // namespace dstrain::nn
