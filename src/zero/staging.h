#pragma once

#include <cstdint>

#include "config/config.h"

namespace dstrain::zero {

/// Whether a save first copies masters and moments to host memory, and writes the copy while training goes
/// on.
///
/// State that is on the host or in a file already is written from where it lies, and only the wait for the
/// disk is in the background. The page cache is then the copy: it costs as long to make, and the system can
/// take it back, where a second set of masters and moments could cost the job its place in memory.
inline bool stages_saves(const config::Config& config, bool on_gpu) {
  return (on_gpu || config.debug.mimic_gpu) && config.zero.optimizer.device == config::Offload::Device::kNone;
}

/// `train.save_every` 0 does not stop a run that was told when to end from saving there.
inline bool may_save(const config::Config& config) {
  return config.checkpoints.enabled || config.train.stop_after_step > 0 || config.train.time_limit_s > 0;
}

/// The host memory that saving takes for a rank that saves this many fp32 `values`. At every stage those are
/// an equal share of the masters and moments, and the rank's own extra state.
inline std::int64_t staging_bytes(const config::Config& config, bool on_gpu, std::int64_t values) {
  return may_save(config) && stages_saves(config, on_gpu) ? values * bytes_of(DType::kFloat32) : 0;
}

}  // namespace dstrain::zero
