#include "zero/shard_state.h"

#include "comm/tensors.h"
#include "kernels/flat.h"

namespace dstrain::zero {
namespace {

/// Keeps everything on the device. At stage 3 a unit with masters has no 16-bit copy of its shard: each
/// gather casts the masters, which costs what a copy would. 0/1 Adam's local weights are the exception.
class DeviceState final : public ShardState {
 public:
  DeviceState(const UnitSpec& spec, const at::Tensor& persistent, const comm::Device& device)
      : spec_(spec),
        device_(&device),
        shard_{.master = allocate(spec.master, device),
               .weight = persistent.defined() ? persistent : allocate(spec.weight_shard, device)} {
    if (!shard_.master.defined() && !spec.set->gather_only) std::swap(shard_.master, shard_.weight);
  }

  void fill(const Filler& filler) override {
    for (const Piece piece : cut_into_pieces(spec_.shard_size, spec_.piece_size)) {
      const at::Tensor values = shard_.master.defined()
                                    ? piece.of(shard_.master)
                                    : at::zeros({piece.count}, shard_.weight.options().dtype(at::kFloat));
      filler(piece, values);
      if (shard_.weight.defined()) convert(values, piece.of(shard_.weight));
    }
  }

  void prepare_training(int moment_count, const at::Tensor& gradient, const ChunksOf& chunks_of) override {
    shard_.chunks = chunks_on(device_->torch_device(), chunks_of({0, spec_.shard_size}));
    shard_.grad = gradient;
    for (int i = 0; i < moment_count; ++i) shard_.moments.push_back(allocate(spec_.moment, *device_));
    for (int i = 0; i < spec_.outer_array_count; ++i) outer_.push_back(allocate(spec_.moment, *device_));
  }

  void sweep(const Work& work, bool /*moves_weights*/, Arrays arrays) override {
    optim::Shard shard = shard_;
    if (arrays == Arrays::kOuter) shard.moments = outer_;
    work({0, spec_.shard_size}, shard);
  }
  [[nodiscard]] const optim::Shard* on_device() const override {
    return shard_.master.defined() ? &shard_ : nullptr;
  }

  void copy_weights(const at::Tensor& out) const override {
    convert(shard_.weight.defined() ? shard_.weight : shard_.master, out);
  }
  [[nodiscard]] at::Tensor read(std::size_t array, Piece piece) const override {
    const std::size_t moments = shard_.moments.size();
    if (array > moments) return piece.of(outer_.at(array - 1 - moments));
    return piece.of(array == 0 ? shard_.master : shard_.moments[array - 1]);
  }

 private:
  UnitSpec spec_;
  const comm::Device* device_;
  optim::Shard shard_;
  std::vector<at::Tensor> outer_;
};

}  // namespace

std::vector<Piece> cut_into_pieces(std::int64_t count, std::int64_t size) {
  std::vector<Piece> pieces;
  for (std::int64_t first = 0; first < count; first += size)
    pieces.push_back({first, std::min(size, count - first)});
  return pieces;
}

// Only weights and gradients cross between the host and the device, so optimizer state is not pinned.
at::Tensor allocate(const Buffer& buffer, const comm::Device& device) {
  if (buffer.count == 0) return {};
  if (buffer.tier != Tier::kNone)
    return device.host_memory(buffer.count, buffer.dtype, /*pinned=*/buffer.use != Buffer::Use::kOptimizer);
  return at::zeros({buffer.count}, at::dtype(scalar_type(buffer.dtype)).device(device.torch_device()));
}

void convert(const at::Tensor& from, const at::Tensor& to, bool add) {
  kernels::launch(stream_of(to), kernels::SumInto{to.numel(), buffer_of(from), {buffer_of(to), add}});
}

at::Tensor chunks_on(at::Device device, const std::vector<kernels::Chunk>& chunks) {
  const at::Tensor bytes =
      at::empty({static_cast<std::int64_t>(chunks.size() * sizeof(kernels::Chunk))}, at::kByte);
  std::ranges::copy(chunks, data_of<kernels::Chunk>(bytes));
  return bytes.to(device);
}

std::shared_ptr<ShardState> make_device_state(const UnitSpec& spec, const at::Tensor& persistent,
                                              const comm::Device& device) {
  return std::make_shared<DeviceState>(spec, persistent, device);
}

}  // namespace dstrain::zero
