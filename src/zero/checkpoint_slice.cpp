#include "zero/checkpoint_slice.h"

#include <algorithm>

namespace dstrain::zero {
namespace {

// Replicas exchange their parts on the device, so an offloaded shard is not divided.
Piece place_of_share(const Unit& unit) {
  const Partition equal_parts(unit.replicas(), !unit.policy().shards && !unit.spec().is_offloaded());
  return {equal_parts.first_of_mine(unit.spec().shard_size),
          equal_parts.size_of_mine(unit.spec().shard_size)};
}

at::Tensor range_of(const params::Segment& segment, const at::Tensor& values) {
  return values.narrow(0, segment.offset, segment.count);
}

}  // namespace

CheckpointSlice::CheckpointSlice(Unit& unit) : unit_(&unit), place_(place_of_share(unit)) {
  DS_ASSERT(!unit.set().gather_only);
}

std::vector<params::Segment> CheckpointSlice::segments_in(Piece piece) const {
  const std::int64_t begin = std::max(piece.first, place_.first);
  const std::int64_t end = std::min(piece.first + piece.count, place_.first + place_.count);
  if (begin >= end) return {};
  std::vector<params::Segment> segments =
      unit_->layout().segments(unit_->partition().first_of_mine(unit_->size()) + begin, end - begin);
  for (params::Segment& segment : segments) segment.offset += begin - piece.first;
  return segments;
}

void CheckpointSlice::visit(std::size_t array, const Visitor& visitor) const {
  for (const Piece piece : cut_into_pieces(unit_->spec().shard_size, unit_->spec().piece_size)) {
    at::Tensor values;
    for (const params::Segment& segment : segments_in(piece)) {
      if (array > 0 && segment.tensor->frozen) continue;
      if (!values.defined()) values = unit_->read(array, piece);
      visitor(segment, range_of(segment, values));
    }
  }
}

void CheckpointSlice::fill_masters(const Visitor& filler) const {
  unit_->state_->fill([&](Piece piece, const at::Tensor& values) {
    for (const params::Segment& segment : segments_in(piece)) filler(segment, range_of(segment, values));
  });
}

void CheckpointSlice::fill(Arrays arrays, const std::vector<Visitor>& fillers) const {
  unit_->sweep(
      [slice = *this, fillers](Piece piece, const optim::Shard& shard) {
        for (std::size_t moment = 0; moment < fillers.size(); ++moment) {
          for (const params::Segment& segment : slice.segments_in(piece)) {
            if (!segment.tensor->frozen) fillers[moment](segment, range_of(segment, shard.moments[moment]));
          }
        }
      },
      /*moves_weights=*/false, arrays);
}

void CheckpointSlice::all_gather_masters(comm::Device& device) const {
  if (!is_part_of_shard()) return;
  const optim::Shard& shard = *unit_->shard_on_device();
  spread({shard.master}, device);
  if (shard.weight.defined()) convert(shard.master, shard.weight);
}

void CheckpointSlice::all_gather(Arrays arrays, comm::Device& device) const {
  if (!is_part_of_shard()) return;
  unit_->sweep([&](Piece /*piece*/, const optim::Shard& shard) { spread(shard.moments, device); },
               /*moves_weights=*/false, arrays);
}

void CheckpointSlice::spread(const std::vector<at::Tensor>& arrays, comm::Device& device) const {
  device.submit([&group = unit_->replicas(), arrays] {
    for (const at::Tensor& array : arrays) group.all_gather(array);
  });
  device.join();
}

}  // namespace dstrain::zero
