#pragma once

#include "compress/diloco.h"
#include "compress/one_bit_lamb.h"
#include "compress/zero_one_adam.h"

namespace dstrain::engine {

/// Makes the strategy by which the ranks of one worker update their weights.
inline std::unique_ptr<zero::UpdateStrategy> choose_inner_update(const zero::UpdateContext& context) {
  using Type = config::Optimizer::Type;
  const Type type = context.config.optimizer.type;
  if (type == Type::kOneBitAdam) return std::make_unique<compress::OneBitAdam>(context);
  if (type == Type::kZeroOneAdam) return std::make_unique<compress::ZeroOneAdam>(context);
  if (type == Type::kOneBitLamb) return std::make_unique<compress::OneBitLamb>(context);
  if (context.config.zero.optimizer.device != config::Offload::Device::kNone)
    return std::make_unique<zero::OffloadedUpdate>(context);
  return std::make_unique<zero::DeviceUpdate>(context);
}

/// Makes the update strategy that the config asks for. A new strategy is added in this file.
inline std::unique_ptr<zero::UpdateStrategy> choose_update(const zero::UpdateContext& context) {
  if (!context.config.diloco) return choose_inner_update(context);
  return std::make_unique<compress::Diloco>(context, choose_inner_update(context));
}

}  // namespace dstrain::engine
