#pragma once

#include "zero/unit.h"

namespace dstrain::zero {

/// The slice of a unit that one rank saves and restores: its shard, or an equal part of masters that are not
/// sharded. Under hybrid sharding several ranks of a worker have the same slice: one of them writes it, and
/// all read it.
class CheckpointSlice {
 public:
  /// Is given a range of one tensor, on the host or on the device.
  using Visitor = std::function<void(const params::Segment& segment, const at::Tensor& values)>;

  /// `unit` is one of `Units::checkpointed`.
  explicit CheckpointSlice(Unit& unit);

  [[nodiscard]] std::int64_t size() const { return place_.count; }
  /// How many ranks of a worker have this slice.
  [[nodiscard]] std::int64_t copies() const { return is_part_of_shard() ? 1 : unit_->spec().replicas.size(); }
  /// What it holds of each tensor, in order.
  [[nodiscard]] std::vector<params::Segment> segments() const { return segments_in(place_); }

  /// Shows `visitor` the slice, in order. `array` is as in `ShardState::read`, and `values` last only for the
  /// call. Frozen tensors have no moments to show.
  void visit(std::size_t array, const Visitor& visitor) const;

  /// Has `filler` write the slice's masters. Follow it with `all_gather_masters`.
  void fill_masters(const Visitor& filler) const;
  /// The same with one filler for each of `arrays`. Complete only after `Units::finish_sweeps`.
  void fill(Arrays arrays, const std::vector<Visitor>& fillers) const;
  /// All-gathers the slices, where every rank needs all of them. Collective.
  void all_gather_masters(comm::Device& device) const;
  void all_gather(Arrays arrays, comm::Device& device) const;

 private:
  [[nodiscard]] bool is_part_of_shard() const { return place_.count < unit_->spec().shard_size; }
  /// What lies in `piece` of the shard and in the slice, with offsets counted from the start of `piece`.
  [[nodiscard]] std::vector<params::Segment> segments_in(Piece piece) const;
  void spread(const std::vector<at::Tensor>& arrays, comm::Device& device) const;

  Unit* unit_;
  Piece place_;  ///< Within the shard.
};

}  // namespace dstrain::zero
