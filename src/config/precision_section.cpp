#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "config/sections.h"

namespace dstrain::config {
namespace {

using std::string_view_literals::operator""sv;

constexpr std::string_view kFp16 = "fp16.enabled";
constexpr std::string_view kBf16 = "bf16.enabled";
constexpr std::string_view kParamDType = "data_types.param_dtype";
constexpr std::array kSwitches = {std::pair(kFp16, DType::kFloat16), std::pair(kBf16, DType::kBFloat16)};

DType dtype_of(const Node& name) {
  if (name.text == name_of(DType::kFloat16)) return DType::kFloat16;
  return name.text == name_of(DType::kBFloat16) ? DType::kBFloat16 : DType::kFloat32;
}

Node node_of(DType dtype) { return Node::of_text(std::string(name_of(dtype))); }

/// A section that is on wins. Among those that are "auto": the one that param_dtype names, else bf16, else
/// fp16.
DType choose_dtype(const Values& values) {
  const auto is_on = [&](std::string_view path) {
    return values.stated(path) != nullptr && values.stated(path)->flag;
  };
  if (is_on(kFp16)) return DType::kFloat16;
  if (is_on(kBf16)) return DType::kBFloat16;
  if (const Node* stated = values.stated(kParamDType)) {
    const DType dtype = dtype_of(*stated);
    if (dtype == DType::kFloat32 || values.is_auto(dtype == DType::kFloat16 ? kFp16 : kBf16)) return dtype;
  }
  if (values.is_auto(kBf16)) return DType::kBFloat16;
  return values.is_auto(kFp16) ? DType::kFloat16 : DType::kFloat32;
}

/// Whether the config leaves the precision open, and does not rule out `dtype`.
bool leaves_room_for(const Values& values, DType dtype) {
  if (values.given(kParamDType) != nullptr || (!values.is_auto(kFp16) && !values.is_auto(kBf16)))
    return false;
  return std::ranges::all_of(kSwitches, [&](const auto& row) {
    const Node* is_on = values.given(row.first);
    return is_on == nullptr || is_on->flag == (row.second == dtype);
  });
}

void check_dtype(Values& values, std::string_view path, DType dtype) {
  const DType stated = dtype_of(values.take_or(path, node_of(dtype), "follows fp16 and bf16"));
  if (stated == dtype) return;
  const std::string cause = dtype == DType::kFloat32
                                ? "neither fp16 nor bf16 is enabled, so"
                                : values.cite(dtype == DType::kFloat16 ? kFp16 : kBf16) + " means that";
  std::vector<std::string> switches;
  if (dtype != DType::kFloat32) switches.push_back(fmt::format("{}.enabled to false", name_of(dtype)));
  if (stated != DType::kFloat32) switches.push_back(fmt::format("{}.enabled to true", name_of(stated)));
  values.refuse(path, fmt::format("a dtype mismatch: {} weights and inputs are {}. Remove {}, or set {}.",
                                  cause, name_of(dtype), path, join(switches, " and ")));
}

LossScale read_loss_scale(Values& values) {
  if (const double fixed = values.take("fp16.loss_scale").number; fixed > 0) return {.initial = fixed};
  LossScale scale{
      .dynamic = true,
      .initial = std::exp2(values.take("fp16.initial_scale_power").number),
      .minimum = values.take("fp16.min_loss_scale").number,
      .window = values.take("fp16.loss_scale_window").integer(),
      .hysteresis = values.take("fp16.hysteresis").integer(),
      .consecutive_hysteresis = values.take("fp16.consecutive_hysteresis").flag,
  };
  if (scale.minimum == 0) {
    values.warn("fp16.min_loss_scale", "which would let a diverged run halve its scale for ever. Using 1.");
    scale.minimum = values.derive("fp16.min_loss_scale", Node::of_whole(1), "in place of 0").number;
  }
  if (scale.minimum > scale.initial && !values.is_refused("fp16.")) {
    values.refuse("fp16.min_loss_scale",
                  fmt::format("which is above the first scale, {}, from {}. Lower one or raise "
                              "the other.",
                              scale.initial, values.cite("fp16.initial_scale_power")));
  }
  return scale;
}

}  // namespace

Precision read_precision(Values& values, const Zero& zero, const std::optional<EarlierRun>& earlier) {
  DType dtype = choose_dtype(values);
  const bool is_kept = earlier && earlier->precision != dtype && leaves_room_for(values, earlier->precision);
  if (is_kept) {
    dtype = earlier->precision;
    values.note(fmt::format("the precision stays {}, {}", name_of(dtype), kAsItBegan));
  }
  const auto take_switch = [&](std::string_view path, DType own) {
    if (is_kept) return values.derive(path, Node::of_flag(dtype == own), kAsItBegan).flag;
    return (values.is_auto(path) ? values.derive(path, Node::of_flag(dtype == own), "automatic precision")
                                 : values.take(path))
        .flag;
  };
  const bool fp16 = take_switch(kFp16, DType::kFloat16);
  const bool bf16 = take_switch(kBf16, DType::kBFloat16);
  if (fp16 && bf16) {
    values.refuse(kBf16, fmt::format("beside {}, but a run cannot use both fp16 and bf16. Set one to false.",
                                     values.cite(kFp16)));
  } else if (!values.is_refused(kFp16) && !values.is_refused(kBf16) && !values.is_refused(kParamDType)) {
    if (zero.stage > 0 && dtype == DType::kFloat32 && values.stated(kParamDType) == nullptr && !is_kept) {
      values.refuse("zero_optimization.stage",
                    R"(but ZeRO without fp16 or bf16 is usually a mistake. Add "fp16": {"enabled": true} or )"
                    R"("bf16": {"enabled": true}, or ask for full precision on purpose with )"
                    R"("data_types": {"param_dtype": "fp32"}.)");
    }
    for (const std::string_view path : {kParamDType, "model.dtype"sv, "data.dtype"sv})
      check_dtype(values, path, dtype);
  }
  return {
      .parameters = dtype,
      .accumulation = dtype_of(values.take("data_types.grad_accum_dtype")),
      .communication =
          dtype_of(values.take_or("communication_data_type", node_of(dtype), "follows fp16 and bf16")),
      .loss_scale = fp16 ? read_loss_scale(values) : LossScale(),
  };
}

}  // namespace dstrain::config
