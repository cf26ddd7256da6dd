#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/part_writer.h"
#include "engine/engine.h"
#include "job/job.h"

namespace dstrain::train {

/// One rank's part of a checkpoint: lists the masters, moments and extra state that the rank saves, and
/// writes them to its file.
class CheckpointPart {
 public:
  /// The engine must be prepared for training. If it `takes_snapshot`, it sets host memory aside.
  /// Collective.
  CheckpointPart(const comm::World& world, const job::Job& job, engine::Engine& engine, comm::Device& device,
                 bool takes_snapshot);

  /// The manifest, with all that does not change from one checkpoint to the next.
  [[nodiscard]] const checkpoint::Manifest& manifest() const { return manifest_; }
  /// The tensors of this rank's part.
  [[nodiscard]] std::span<const checkpoint::TensorEntry> entries() const { return entries_; }
  [[nodiscard]] std::int64_t bytes() const { return count_ * bytes_of(DType::kFloat32); }
  /// Whether `copy_to_host` copies everything, so that training may go on during `write`.
  [[nodiscard]] bool has_snapshot() const { return copy_.defined(); }

  /// Makes the copy, if there is to be one, and waits until the device is idle.
  void copy_to_host();
  /// Writes the part, from the copy if there is one. Another thread may call it.
  void write(checkpoint::PartWriter& writer) const;

 private:
  using Sink = std::function<void(const at::Tensor& values)>;

  void add_unit(zero::Unit& unit, std::int64_t number, const config::Config& config, int rank);
  void add_extra_state(const comm::World& world, const engine::Engine& engine);

  comm::Device* device_;
  checkpoint::Manifest manifest_;
  std::vector<checkpoint::TensorEntry> entries_;
  std::vector<std::function<void(const Sink&)>> sources_;  ///< In turn, they give the values of all entries.
  std::int64_t count_ = 0;                                 ///< Of those values.
  at::Tensor copy_;
};

/// The name that a manifest gives an optimizer. Those of one family keep the same moments, with the same
/// meaning.
std::string optimizer_family(config::Optimizer::Type type);

}  // namespace dstrain::train
