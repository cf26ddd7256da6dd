#include "zero/shard_state.h"

#include <bit>

#include "comm/tensors.h"
#include "kernels/flat.h"

namespace dstrain::zero {
namespace {

/// In a ring no 16-bit copy of the shard is kept: each gather rounds the masters, which costs what a copy
/// would.
class DeviceState final : public ShardState {
 public:
  DeviceState(Spec spec, std::int64_t piece_size, at::Device device)
      : spec_(std::move(spec)), piece_size_(piece_size) {
    if (spec_.weights.defined() && spec_.weights.scalar_type() == at::kFloat && !spec_.weights_drift) {
      shard_.master = spec_.weights;
    } else {
      shard_.weight = spec_.weights;
      shard_.master = at::zeros({spec_.count}, at::dtype(at::kFloat).device(device));
    }
  }

  void fill(const Filler& filler) override {
    for (const Piece piece : cut_into_pieces(spec_.count, piece_size_))
      filler(piece, piece.of(shard_.master));
    if (shard_.weight.defined()) convert(shard_.master, shard_.weight);
  }

  void prepare_training(int moment_count, const at::Tensor& reduced) override {
    shard_.chunks = chunks_on(shard_.master.device(), spec_.chunks_of({0, spec_.count}));
    shard_.grad = reduced;
    for (int i = 0; i < moment_count; ++i) shard_.moments.push_back(at::zeros_like(shard_.master));
  }

  void sweep(const Work& work, bool /*moves_weights*/) override { work({0, spec_.count}, shard_); }
  [[nodiscard]] const optim::Shard* on_device() const override { return &shard_; }

  void copy_weights(const at::Tensor& out) const override { convert(shard_.master, out); }
  [[nodiscard]] at::Tensor peek(std::size_t array, Piece piece) const override {
    return piece.of(array == 0 ? shard_.master : shard_.moments.at(array - 1));
  }

 private:
  Spec spec_;
  std::int64_t piece_size_;
  optim::Shard shard_;
};

}  // namespace

std::int64_t piece_size(const config::Zero& zero) {
  constexpr std::int64_t kSmallest = 2048;    // A page of 16-bit values, as files need.
  constexpr std::int64_t kLargest = 1 << 21;  // Enough to run a disk or a bus at full speed.
  return static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::clamp(zero.sub_group_size, kSmallest, kLargest)));
}

std::vector<Piece> cut_into_pieces(std::int64_t count, std::int64_t size) {
  std::vector<Piece> pieces;
  for (std::int64_t first = 0; first < count; first += size)
    pieces.push_back({first, std::min(size, count - first)});
  return pieces;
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

std::shared_ptr<ShardState> make_device_state(ShardState::Spec spec, const config::Zero& zero,
                                              at::Device device) {
  return std::make_shared<DeviceState>(std::move(spec), piece_size(zero), device);
}

}  // namespace dstrain::zero
