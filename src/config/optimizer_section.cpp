#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "config/key_table.h"
#include "config/sections.h"

namespace dstrain::config {
namespace {

constexpr std::string_view kType = "optimizer.type";
constexpr std::string_view kLr = "optimizer.params.lr";
constexpr std::string_view kMuonLr = "optimizer.params.muon_lr";
constexpr std::string_view kAdamLr = "optimizer.params.adam_lr";
constexpr std::string_view kBetas = "optimizer.params.betas";
constexpr std::string_view kEps = "optimizer.params.eps";
constexpr std::string_view kMomentum = "optimizer.params.momentum";
constexpr std::string_view kDecoupled = "optimizer.params.adam_w_mode";
constexpr std::string_view kBiasCorrection = "optimizer.params.bias_correction";

constexpr auto kTypes = std::to_array<std::pair<std::string_view, Optimizer::Type>>({
    {"SGD", Optimizer::Type::kSgd},
    {"Lamb", Optimizer::Type::kLamb},
    {"Lion", Optimizer::Type::kLion},
    {"Adagrad", Optimizer::Type::kAdagrad},
    {"Muon", Optimizer::Type::kMuon},
    {"OneBitAdam", Optimizer::Type::kOneBitAdam},
    {"ZeroOneAdam", Optimizer::Type::kZeroOneAdam},
    {"OneBitLamb", Optimizer::Type::kOneBitLamb},
});

Optimizer::Type type_named(std::string_view name) {
  const auto* const row =
      std::ranges::find(kTypes, name, &std::pair<std::string_view, Optimizer::Type>::first);
  return row == kTypes.end() ? Optimizer::Type::kAdam : row->second;
}

bool is_compressed(Optimizer::Type type) {
  return type == Optimizer::Type::kOneBitAdam || type == Optimizer::Type::kZeroOneAdam ||
         type == Optimizer::Type::kOneBitLamb;
}

/// For a parameter whose default under this optimizer is not the table's.
const Node& take_with_default(Values& values, std::string_view path, Node fallback) {
  return values.take_or(path, std::move(fallback),
                        "default of " + values.decisions().find(kType)->second.value.text);
}

void set_betas(const Node& betas, Optimizer& optimizer) {
  optimizer.beta1 = betas.children[0].number;
  optimizer.beta2 = betas.children[1].number;
}

void read_sgd(Values& values, Optimizer& sgd) {
  sgd.decoupled_decay = false;
  sgd.momentum = values.take(kMomentum).number;
  sgd.dampening = values.take("optimizer.params.dampening").number;
  sgd.nesterov = values.take("optimizer.params.nesterov").flag;
  if (sgd.nesterov && (sgd.momentum == 0 || sgd.dampening != 0) && !values.is_refused("optimizer.")) {
    values.refuse("optimizer.params.nesterov",
                  "which needs a momentum above 0 and no dampening. Set those, or remove it.");
  }
}

void read_moments(Values& values, Optimizer& optimizer) {
  set_betas(values.take(kBetas), optimizer);
  optimizer.eps = values.take(kEps).number;
  optimizer.bias_correction = is_compressed(optimizer.type)
                                  ? take_with_default(values, kBiasCorrection, Node::of_flag(false)).flag
                                  : values.take(kBiasCorrection).flag;
}

void read_adam(Values& values, const std::string& type, Optimizer& adam) {
  read_moments(values, adam);
  if (type == "Adam") {
    adam.decoupled_decay = values.take(kDecoupled).flag;
  } else if (const Node* mode = values.given(kDecoupled); type == "AdamW" && mode != nullptr && !mode->flag) {
    values.warn(kDecoupled, "but AdamW always decouples its decay. For L2 decay, use the type Adam.");
  }
  if (values.take("optimizer.params.torch_adam").flag && adam.decoupled_decay) {
    adam.weight_decay =
        values.take_or("optimizer.params.weight_decay", Node::of_real(0.01), "PyTorch's default").number;
  }
}

void read_lamb(Values& values, Optimizer& lamb) {
  constexpr std::string_view kLeast = "optimizer.params.min_coeff";
  constexpr std::string_view kMost = "optimizer.params.max_coeff";
  read_moments(values, lamb);
  lamb.min_coeff = values.take(kLeast).number;
  lamb.max_coeff = values.take(kMost).number;
  if (lamb.min_coeff > lamb.max_coeff && !values.is_refused(kLeast) && !values.is_refused(kMost)) {
    values.refuse(kLeast,
                  fmt::format("which is above {}. Lower one or raise the other.", values.cite(kMost)));
  }
  if (lamb.type == Optimizer::Type::kLamb)
    lamb.eps_inside_sqrt = values.take("optimizer.params.eps_inside_sqrt").flag;
}

void read_adagrad(Values& values, Optimizer& adagrad) {
  adagrad.decoupled_decay = false;
  adagrad.lr = take_with_default(values, kLr, Node::of_real(1e-2)).number;
  adagrad.eps = take_with_default(values, kEps, Node::of_real(1e-10)).number;
}

void read_muon_rates(Values& values, Optimizer& muon) {
  const bool has_lr = values.stated(kLr) != nullptr;
  const auto take_rate = [&](std::string_view path, double fallback) {
    return has_lr ? values.take_or(path, values.take(kLr), std::string(kLr)).number
                  : take_with_default(values, path, Node::of_real(fallback)).number;
  };
  muon.lr = take_rate(kMuonLr, 0.02);
  const double adam_lr = take_rate(kAdamLr, 3e-4);
  if (const Node* lr = values.given(kLr); lr != nullptr && lr->number != muon.lr && lr->number != adam_lr) {
    values.warn(
        kLr, fmt::format("but {} and {} shadow it. Remove it.", values.cite(kMuonLr), values.cite(kAdamLr)));
  }
  if (adam_lr > muon.lr * 1e12) {
    values.refuse(kMuonLr,
                  fmt::format("but {} is scheduled as a multiple of it. Raise it, or keep the matrices "
                              "still with model.freeze.",
                              values.cite(kAdamLr)));
  } else if (muon.lr > 0) {
    muon.adam_lr_share = adam_lr / muon.lr;
  }
}

void read_muon(Values& values, Optimizer& muon) {
  read_muon_rates(values, muon);
  if (values.given(kDecoupled) != nullptr) muon.decoupled_decay = values.take(kDecoupled).flag;
  muon.momentum = take_with_default(values, kMomentum, Node::of_real(0.95)).number;
  const Node betas{.kind = Node::Kind::kList, .children = {Node::of_real(0.9), Node::of_real(0.95)}};
  set_betas(take_with_default(values, kBetas, betas), muon);
  muon.eps = take_with_default(values, kEps, Node::of_real(1e-10)).number;
}

}  // namespace

std::string read_type(Values& values, const std::string& section) {
  const std::string path = section + ".type";
  const std::string params = section + ".params.";
  // A type that the user names keeps DeepSpeed's defaults, not the recipe's.
  if (values.given(path) != nullptr) values.drop_recipe(params);
  std::string type = values.take(path).text;
  if (values.is_refused(path)) return type;
  for (const Key& key : values.keys().all()) {
    if (!key.path.starts_with(params) || key.types.empty() || values.given(key.path) == nullptr) continue;
    if (std::ranges::find(key.types, type) != key.types.end()) continue;
    values.refuse(key.path, fmt::format("but it belongs to {}, not to {}. Remove it.",
                                        join(key.types, " and "), values.cite(path)));
  }
  return type;
}

Optimizer read_optimizer(Values& values) {
  const std::string type = read_type(values, "optimizer");
  Optimizer optimizer{.type = type_named(type),
                      .weight_decay = values.take("optimizer.params.weight_decay").number};
  if (optimizer.type != Optimizer::Type::kMuon) optimizer.lr = values.take(kLr).number;
  switch (optimizer.type) {
    case Optimizer::Type::kAdam:
      read_adam(values, type, optimizer);
      break;
    case Optimizer::Type::kSgd:
      read_sgd(values, optimizer);
      break;
    case Optimizer::Type::kLamb:
    case Optimizer::Type::kOneBitLamb:
      read_lamb(values, optimizer);
      break;
    case Optimizer::Type::kLion:
      set_betas(values.take(kBetas), optimizer);
      break;
    case Optimizer::Type::kAdagrad:
      read_adagrad(values, optimizer);
      break;
    case Optimizer::Type::kMuon:
      read_muon(values, optimizer);
      break;
    case Optimizer::Type::kOneBitAdam:
    case Optimizer::Type::kZeroOneAdam:
      read_moments(values, optimizer);
      break;
  }
  return optimizer;
}

std::string_view rate_key(const Values& values, const Optimizer& optimizer) {
  const bool has_own = optimizer.type == Optimizer::Type::kMuon &&
                       (values.given(kMuonLr) != nullptr || values.stated(kLr) == nullptr);
  return has_own ? kMuonLr : kLr;
}

std::optional<Compression> read_compression(Values& values, const Optimizer& optimizer, const Zero& zero,
                                            std::int64_t run_steps) {
  if (!is_compressed(optimizer.type)) return std::nullopt;
  const std::string_view plain = optimizer.type == Optimizer::Type::kOneBitLamb ? "Lamb" : "Adam";
  if (zero.stage > 0 && zero.group_size == 0 && !values.is_refused(kGroupSize)) {
    values.refuse(kType,
                  fmt::format("which exchanges signs between ranks that hold the same weights, but {} "
                              "gives each rank others. Set {} to the ranks of a host, to shard inside "
                              "each host and send signs between them; or set the stage to 0; or use the "
                              "type {}.",
                              values.cite("zero_optimization.stage"), kGroupSize, plain));
  }
  if (zero.optimizer.device != Offload::Device::kNone) {
    values.refuse(kType, fmt::format("which cannot be offloaded. Remove zero_optimization.offload_optimizer "
                                     "and offload_param, or use the type {}, which train.diloco also serves.",
                                     plain));
  }
  const bool is_zero_one = optimizer.type == Optimizer::Type::kZeroOneAdam;
  const std::string_view freeze =
      is_zero_one ? "optimizer.params.var_freeze_step" : "optimizer.params.freeze_step";
  Compression compression{.freeze_step = values.take(freeze).integer()};
  if (is_zero_one) {
    compression.var_update_scaler = values.take("optimizer.params.var_update_scaler").integer();
    compression.local_step_scaler = values.take("optimizer.params.local_step_scaler").integer();
    compression.local_step_clipper = values.take("optimizer.params.local_step_clipper").integer();
  } else if (optimizer.type == Optimizer::Type::kOneBitLamb) {
    compression.coeff_beta = values.take("optimizer.params.coeff_beta").number;
    compression.factor_max = values.take("optimizer.params.factor_max").number;
    compression.factor_min = values.take("optimizer.params.factor_min").number;
    compression.factor_threshold = values.take("optimizer.params.factor_threshold").number;
  }
  if (run_steps > 0 && run_steps <= compression.freeze_step && !values.is_refused(freeze)) {
    values.warn(freeze,
                fmt::format("but the run has {} steps, so {}. A fifth of the run is usual.", run_steps,
                            is_zero_one ? "the variance never freezes and no step is local"
                                        : "nothing is ever compressed"));
  }
  return compression;
}

}  // namespace dstrain::config
