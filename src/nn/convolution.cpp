#include "nn/convolution.h"

#include <cmath>
#include <utility>

#include "kernels/filters.h"
#include "kernels/max_pool.h"
#include "ops/differentiable.h"
#include "ops/images.h"

namespace dstrain::nn {
namespace {

using kernels::TransposeFilters;
using ops::Result;
using ops::Tensors;

/// On a CPU without instructions for a 16-bit type, LibTorch's stand-in is many times slower than converting.
bool cpu_convolves_in(DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::kBFloat16) return __builtin_cpu_supports("avx512bf16");
#endif
  return dtype == DType::kFloat32;
}

at::ScalarType convolution_type(const at::Tensor& x) {
  return x.is_cuda() || cpu_convolves_in(dtype_of(x)) ? x.scalar_type() : at::kFloat;
}

// ATen sees our activations and filters as [any, channels, height, width] with channels-last strides. Neither
// direction copies, unless it changes the type.
at::Tensor to_aten(const at::Tensor& x) { return x.to(convolution_type(x)).permute({0, 3, 1, 2}); }
at::Tensor from_aten(const at::Tensor& y, at::ScalarType type) {
  return y.defined() ? y.permute({0, 2, 3, 1}).to(type).contiguous() : y;
}

/// The library's calls for one convolution. Activations and their gradients are as `to_aten` gives them.
class LibraryConvolution {
 public:
  explicit LibraryConvolution(const Filters& filters)
      : filters_(filters.tensor),
        stride_(2, filters.layer->stride),
        padding_(2, filters_.size(1) / 2),
        trains_(filters.layer->weight->trains()) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const {
    return at::convolution(x, to_aten(filters_), {}, stride_, padding_, /*dilation=*/{1, 1},
                           /*transposed=*/false, /*output_padding=*/{0, 0}, /*groups=*/1);
  }

  /// The gradients of x and of the filters. Either may be undefined.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& y_grad, const at::Tensor& x,
                                                           bool wants_x_grad) const {
    if (!trains_ && !wants_x_grad) return {};
    const auto [x_grad, filter_grad, no_bias] =
        at::convolution_backward(y_grad, x, to_aten(filters_), {}, stride_, padding_, {1, 1}, false, {0, 0},
                                 1, {wants_x_grad, trains_, false});
    return {x_grad, from_aten(filter_grad, filters_.scalar_type())};
  }

  /// For 1 x 1 filters, whose share of x's gradient is a matrix product. If the stride divides the side, the
  /// pixels that they read in one column of all images are evenly spaced, so cuBLAS adds to them in place,
  /// with a matrix for each column.
  void add_to_x_grad(const at::Tensor& x_grad, const at::Tensor& y_grad) const {
    const auto by_columns = [](const at::Tensor& maps) {
      return maps.permute({3, 0, 2, 1}).view({maps.size(3), -1, maps.size(1)});
    };
    const at::Tensor pixels = x_grad.slice(2, {}, {}, stride_[0]).slice(3, {}, {}, stride_[1]);
    const at::Tensor matrix = filters_.flatten(1);
    if (x_grad.is_cuda() && x_grad.size(2) % stride_[0] == 0) {
      by_columns(pixels).baddbmm_(by_columns(y_grad), matrix.expand({y_grad.size(3), -1, -1}));
    } else {
      pixels.permute({0, 2, 3, 1}).add_(at::matmul(y_grad.permute({0, 2, 3, 1}), matrix));
    }
  }

 private:
  at::Tensor filters_;
  std::vector<std::int64_t> stride_;
  std::vector<std::int64_t> padding_;
  bool trains_;
};

/// The entry of `TransposeFilters` that copies a tensor of the size of `weight`.
TransposeFilters::Filters transposition(const params::Param& weight, const at::Tensor& from,
                                        const kernels::GradientOut& to) {
  const std::vector<std::int64_t>& shape = weight.tensors.front().shape;
  return {data_of(from), to, static_cast<int>(shape[0]), static_cast<int>(shape[1]),
          static_cast<int>(shape[2] * shape[3])};
}

void store_filter_gradients(const std::vector<params::Param*>& weights, const Tensors& grads) {
  TransposeFilters kernel{.to_channels_last = false};
  kernels::Stream stream;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!grads[i].defined()) continue;
    kernel.dtype = dtype_of(grads[i]);
    kernel.entries[i] = transposition(*weights[i], grads[i], weights[i]->gradient_out());
    stream = stream_of(grads[i]);
  }
  kernels::launch(stream, kernel);
}

/// The first layer's filters, with zeros for the channels that pad the images.
Result padded_filters(params::Param* weight) {
  const at::Tensor unpadded = weight->value.permute({0, 2, 3, 1});
  const std::int64_t colours = unpadded.size(3);
  const at::Tensor filters = at::zeros({unpadded.size(0), unpadded.size(1), unpadded.size(2), kernels::kPack},
                                       unpadded.options().dtype(convolution_type(unpadded)));
  filters.narrow(3, 0, colours).copy_(unpadded);
  return {{filters}, [=](const Tensors& grads) {
            if (grads[0].defined()) weight->add_grad(grads[0].narrow(3, 0, colours).permute({0, 3, 1, 2}));
            return Tensors(1);
          }};
}

/// The size of `images` square maps, of which `real_images` count.
Size maps_of_side(std::int64_t images, double real_images, std::int64_t side, std::int64_t channels) {
  return {images * side * side, channels, real_images * static_cast<double>(side * side)};
}

Size strided(const Value& x, std::int64_t stride, std::int64_t channels) {
  const std::int64_t images = x.trace->conditions.shape.rows;
  const std::int64_t pixels = x.size.rows / std::max<std::int64_t>(images, 1);
  const std::int64_t side = kernels::divide_up(std::llround(std::sqrt(pixels)), stride);
  return maps_of_side(images, x.trace->extent.tokens, side, channels);
}

bool convolves_natively(const Trace& trace) {
  return !trace.on_cpu() || cpu_convolves_in(trace.conditions.dtype);
}

std::int64_t filter_bytes(const Trace& trace, const Convolution& layer) {
  return layer.weight->tensors.front().count() *
         (convolves_natively(trace) ? trace.element_bytes : kFloatBytes);
}

/// Counts a convolution's FLOPs, and returns the size of its output.
Size count_convolution(const Convolution& layer, const Value& x) {
  const Size y = strided(x, layer.stride, layer.weight->tensors.front().shape[0]);
  x.trace->count(*layer.weight, y.real_rows);
  return y;
}

Value trace_convolution(const Convolution& layer, const Value& x) {
  Trace& trace = *x.trace;
  const Size y = count_convolution(layer, x);
  const bool is_native = convolves_natively(trace);
  const std::int64_t in = x.size.rows * x.size.width;
  const std::int64_t out = y.rows * y.width;
  // cuDNN chooses among the algorithms whose workspace fits. This leaves room to copy both sides.
  if (!trace.on_cpu())
    trace.footprint.workspace = std::max(trace.footprint.workspace, trace.bytes(x.size) + trace.bytes(y));
  // The library lays the filters and their gradient out once more.
  const std::int64_t filters = filter_bytes(trace, layer);
  return trace.record(
      y, {.keeps_input = true,
          .forward = filters + (is_native ? trace.bytes(y) : kFloatBytes * (in + out)),
          .backward = 2 * filters + (is_native ? trace.bytes(x.size) : kFloatBytes * (2 * in + out))});
}

}  // namespace

Convolution::Convolution(const Scope& scope, std::int64_t in, std::int64_t out, std::int64_t side,
                         std::int64_t step)
    : stride(step) {
  // He's initial values, by the fan-out.
  const params::Init init{.deviation = std::sqrt(2 / static_cast<float>(out * side * side))};
  weight = scope.add({{"weight", {out, in, side, side}, init, params::TensorSpec::Role::kMatrix}});
}

Value Convolution::on_images(const Value& placeholder, const kernels::ImageTransform& transform) const {
  const int side = transform.side;
  if (Trace* trace = placeholder.trace) {
    // The stored images wait in the input buffer, whatever is recomputed.
    const std::int64_t stored = placeholder.size.rows * transform.stored_bytes();
    trace->footprint.kept += stored;
    trace->footprint.recompute_cache += stored;
    const Size size = maps_of_side(placeholder.size.rows, placeholder.size.real_rows, side, kernels::kPack);
    return trace_convolution(*this, trace->record(size, {}));
  }
  const params::Pass& pass = *placeholder.pass;
  const ops::ImageBatch batch(pass);
  const bool is_resident = pass.data.defined();
  const at::Tensor images = at::empty({pass.shape.rows, side, side, kernels::kPack}, weight->value.options());
  kernels::launch(
      stream_of(images),
      kernels::GatherImages{.images = pass.shape.rows,
                            .data = is_resident ? data_of<std::uint8_t>(pass.data) : batch.pixels(),
                            .is_whole_set = is_resident,
                            .indices = batch.indices(),
                            .transform = transform,
                            .step = pass.training ? &pass.state->attempted : nullptr,
                            .seed = pass.seed,
                            .out = buffer_of(images)});
  const Filters filters{
      this, ops::differentiable({placeholder.tensor}, [&] { return padded_filters(weight); }).front()};
  return filters(placeholder.with(images));
}

Value Filters::operator()(const Value& x) const {
  if (x.trace != nullptr) return trace_convolution(*layer, x);
  const LibraryConvolution library(*this);
  const at::Tensor& input = x.tensor;
  const at::ScalarType type = input.scalar_type();
  const auto forward = [&]() -> Result {
    return {{from_aten(library.forward(to_aten(input)), type)}, [=](const Tensors& grads) -> Tensors {
              const auto [x_grad, filter_grad] =
                  library.backward(to_aten(grads[0]), to_aten(input), input.requires_grad());
              return {from_aten(x_grad, type), filter_grad};
            }};
  };
  return x.with(ops::differentiable({input, tensor}, forward).front());
}

std::pair<Value, Value> Filters::beside(const Filters& projection, const Value& x) const {
  if (Trace* trace = x.trace) {
    // The projection's output is held until backward, which replaces it with its gradient.
    const Size projected = count_convolution(*projection.layer, x);
    trace->footprint.kept += trace->bytes(projected);
    return {trace_convolution(*layer, x), {.trace = trace, .size = projected}};
  }
  DS_ASSERT(projection.tensor.size(1) == 1);
  const LibraryConvolution own(*this);
  const LibraryConvolution other(projection);
  const at::Tensor& input = x.tensor;
  const at::ScalarType type = input.scalar_type();
  const auto backward = [=](const Tensors& grads) -> Tensors {
    const at::Tensor in = to_aten(input);
    const auto [x_grad, own_grad] = own.backward(to_aten(grads[0]), in, /*wants_x_grad=*/true);
    const at::Tensor projected_grad = to_aten(grads[1]);
    other.add_to_x_grad(x_grad, projected_grad);
    const at::Tensor other_grad = other.backward(projected_grad, in, /*wants_x_grad=*/false).second;
    return {from_aten(x_grad, type), own_grad, other_grad};
  };
  const Tensors outputs = ops::differentiable({input, tensor, projection.tensor}, [&]() -> Result {
    const at::Tensor in = to_aten(input);
    const at::Tensor projected = from_aten(other.forward(in), type);
    return {{from_aten(own.forward(in), type), projected}, backward};
  });
  return {x.with(outputs[0]), x.with(outputs[1])};
}

void lay_out(const Value& block_input, std::span<Filters> filters) {
  if (Trace* trace = block_input.trace) {
    // In backward each gives way to its gradient.
    for (const Filters& each : filters) trace->footprint.kept += filter_bytes(*trace, *each.layer);
    return;
  }
  DS_ASSERT(filters.size() <= TransposeFilters::kMostEntries);
  const at::Tensor& x = block_input.tensor;
  const Tensors tensors = ops::differentiable({x}, [&]() -> Result {
    TransposeFilters kernel{.dtype = dtype_of(x), .to_channels_last = true};
    std::vector<params::Param*> weights;
    Tensors copies;
    for (std::size_t i = 0; i < filters.size(); ++i) {
      const at::Tensor& value = weights.emplace_back(filters[i].layer->weight)->value;
      copies.push_back(
          at::empty(value.permute({0, 2, 3, 1}).sizes(), x.options().dtype(convolution_type(x))));
      kernel.entries[i] = transposition(*weights[i], value, {buffer_of(copies[i])});
    }
    kernels::launch(stream_of(x), kernel);
    return {copies, [weights](const Tensors& grads) {
              store_filter_gradients(weights, grads);
              return Tensors(1);
            }};
  });
  for (std::size_t i = 0; i < filters.size(); ++i) filters[i].tensor = tensors[i];
}

Value subsample(const Value& x) {
  if (x.trace == nullptr) {
    const std::int64_t zeros = x.tensor.size(3) / 2;
    return x.with(
        at::constant_pad_nd(x.tensor.slice(1, {}, {}, 2).slice(2, {}, {}, 2), {zeros, zeros}).contiguous());
  }
  return x.trace->record(strided(x, 2, 2 * x.size.width),
                         {.keeps_input = true, .backward = x.trace->bytes(x.size)});
}

Value max_pool(const Value& x, const std::shared_ptr<ShortcutGradient>& shortcut_gradient) {
  if (Trace* trace = x.trace) {
    const Size y = strided(x, 2, x.size.width);
    return trace->record(y,
                         {.frees_input = true, .keeps = y.rows * y.width, .backward = trace->bytes(x.size)});
  }
  const at::Tensor& input = x.tensor;
  const kernels::PooledMaps maps{dtype_of(input), input.size(0), static_cast<int>(input.size(1)),
                                 static_cast<int>(input.size(3))};
  const auto forward = [&]() -> Result {
    const at::Tensor out =
        at::empty({maps.images, maps.out_side(), maps.out_side(), maps.channels}, input.options());
    const at::Tensor winners = x.pass->training ? at::empty_like(out, at::kByte) : at::Tensor();
    kernels::launch(stream_of(out), kernels::MaxPoolForward{maps, data_of(input), data_of(out),
                                                            data_of<std::uint8_t>(winners)});
    return {{out}, [maps, winners, shortcut_gradient](const Tensors& grads) -> Tensors {
              const ShortcutGradient added = std::exchange(*shortcut_gradient, {});
              const at::Tensor grad = grads[0].contiguous();
              at::Tensor x_grad =
                  at::empty({maps.images, maps.side, maps.side, maps.channels}, grad.options());
              kernels::launch(stream_of(grad),
                              kernels::MaxPoolBackward{maps, data_of<std::uint8_t>(winners), data_of(grad),
                                                       data_of(added.values),
                                                       data_of<std::uint8_t>(added.mask), data_of(x_grad)});
              return {x_grad};
            }};
  };
  return x.with(ops::differentiable({input}, forward).front());
}

}  // namespace dstrain::nn
