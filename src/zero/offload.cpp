#include "zero/offload.h"

#include "comm/tensors.h"

namespace dstrain::zero {
namespace {

/// Rounds the masters that lie in no chunk: padding and frozen tensors, which an update does not write.
void round_untrained(const kernels::ShardView& view, const at::Tensor& master, const at::Tensor& weights) {
  std::int64_t done = 0;
  const auto round_until = [&](std::int64_t end) {
    if (const Piece gap{done, end - done}; gap.count > 0) convert(gap.of(master), gap.of(weights));
  };
  for (const kernels::Chunk& chunk : std::span(view.chunks, view.chunk_count)) {
    round_until(chunk.first);
    done = kernels::round_up(chunk.first + chunk.count, kernels::kPack);
  }
  round_until(master.numel());
}

}  // namespace

/// A flat array, at first zero, in memory or in a file. It is worked on a piece at a time through a
/// *window*: the piece itself, or its copy in a buffer that starts on a page.
class Offload::Array {
 public:
  explicit Array(at::Tensor memory) : memory_(std::move(memory)) {}
  Array(const Buffer& buffer, const Offload& offload) {
    if (buffer.tier == Tier::kNvme) {
      file_ = buffer.use == Buffer::Use::kWeights ? offload.weights_file_ : offload.optimizer_file_;
      offset_ = file_->extend(buffer.bytes());
    } else {
      memory_ = allocate(buffer, *offload.device_);
    }
  }

  [[nodiscard]] bool is_file() const { return file_ != nullptr; }
  [[nodiscard]] const at::Tensor& memory() const { return memory_; }

  [[nodiscard]] at::Tensor window(Piece piece, const at::Tensor& buffer) const {
    return is_file() ? buffer.narrow(0, 0, piece.count) : piece.of(memory_);
  }
  void load(Piece piece, const at::Tensor& window) const {
    if (is_file()) file_->read(offset_ + piece.first * window.element_size(), pages_of(window));
  }
  void save(Piece piece, const at::Tensor& window) const {
    if (is_file()) file_->write(offset_ + piece.first * window.element_size(), pages_of(window));
  }

 private:
  static std::span<std::byte> pages_of(const at::Tensor& window) {
    const std::int64_t bytes =
        kernels::round_up(window.numel() * window.element_size(), ScratchFile::kAlignment);
    return {data_of<std::byte>(window), static_cast<std::size_t>(bytes)};
  }

  at::Tensor memory_;
  std::shared_ptr<ScratchFile> file_;
  std::int64_t offset_ = 0;
};

class Offload::State final : public ShardState {
 public:
  State(std::shared_ptr<Offload> shared, const UnitSpec& spec, const at::Tensor& persistent)
      : shared_(std::move(shared)),
        spec_(spec),
        pieces_(cut_into_pieces(spec.shard_size, spec.piece_size)),
        weights_(persistent.defined() ? Array(persistent) : Array(spec.weight_shard, *shared_)) {
    if (spec.master.count > 0) state_.emplace_back(spec.master, *shared_);
  }

  void fill(const Filler& filler) override {
    for (const Piece piece : pieces_) {
      modify(piece, {.loads = false}, [=](const Tensors& state, const at::Tensor& weights) {
        const at::Tensor values = state.empty() ? at::empty({piece.count}, at::kFloat) : state.front();
        filler(piece, values.zero_());
        convert(values, weights);
      });
    }
    shared_->finish();
  }

  void prepare_training(int moment_count, const at::Tensor& gradient, const ChunksOf& chunks_of) override {
    gradient_ = gradient;
    first_outer_ = 1 + moment_count;
    for (int i = 0; i < moment_count + spec_.outer_array_count; ++i)
      state_.emplace_back(spec_.moment, *shared_);
    for (const Piece piece : pieces_) {
      if (const std::vector<kernels::Chunk> chunks = chunks_of(piece); !chunks.empty())
        training_.emplace_back(piece, chunks_on(at::kCPU, chunks));
    }
  }

  void sweep(const Work& work, bool moves_weights, Arrays arrays) override {
    for (const auto& entry : training_) {
      const Piece piece = entry.first;
      modify(piece, {.moves_weights = moves_weights, .arrays = arrays},
             [=, chunks = entry.second, grad = piece.of(gradient_)](const Tensors& state,
                                                                    const at::Tensor& weights) {
               const optim::Shard shard{
                   chunks, grad, state.front(), weights, {state.begin() + 1, state.end()}};
               work(piece, shard);
               if (moves_weights) round_untrained(shard.view(), shard.master, weights);
             });
    }
  }

  void copy_weights(const at::Tensor& out) const override {
    if (!weights_.is_file()) {
      out.copy_(weights_.memory(), /*non_blocking=*/true);
      return;
    }
    for (const Piece piece : pieces_) {
      UploadBuffer& buffer =
          shared_->gather_buffers_[shared_->next_gather_buffer_++ % shared_->gather_buffers_.size()];
      weights_.load(piece, weights_.window(piece, buffer.acquire()));
      buffer.upload(piece.of(out), *shared_->device_);
    }
  }

  [[nodiscard]] at::Tensor read(std::size_t array, Piece piece) const override {
    const std::int64_t skipped = piece.first % (ScratchFile::kAlignment / bytes_of(DType::kFloat32));
    const Piece from_page{piece.first - skipped, piece.count + skipped};
    const at::Tensor window =
        state_.at(array).window(from_page, shared_->state_buffer(shared_->lanes_.front(), 0));
    state_.at(array).load(from_page, window);
    return window.slice(0, skipped);
  }

 private:
  using Tensors = std::vector<at::Tensor>;
  struct Access {
    bool loads = true;
    bool moves_weights = true;
    Arrays arrays = Arrays::kMoments;
  };

  /// The masters, if there are any, and then `arrays`.
  [[nodiscard]] std::vector<Array> masters_and(Arrays arrays) const {
    std::vector<Array> chosen;
    for (std::size_t i = 0; i < state_.size(); ++i) {
      if (i == 0 || (i >= first_outer_) == (arrays == Arrays::kOuter)) chosen.push_back(state_[i]);
    }
    return chosen;
  }

  /// Has `change` called, some time before `Offload::finish`, with a piece of the masters and moments. It
  /// must write all of the working weights, if it moves them. Everything then goes back to where it is kept.
  void modify(Piece piece, Access access,
              const std::function<void(const Tensors& state, const at::Tensor& weights)>& change) {
    Lane& lane = shared_->lanes_[shared_->pipeline_.wait_for_lane()];
    const std::vector<Array> arrays = masters_and(access.arrays);
    Tensors state;
    state.reserve(arrays.size());
    for (const Array& array : arrays)
      state.push_back(array.window(piece, shared_->state_buffer(lane, state.size())));
    const at::Tensor& buffer = lane.weights.acquire();
    const bool uploads = spec_.weight_shard.tier == Tier::kNone;
    const at::Tensor weights = uploads ? buffer.narrow(0, 0, piece.count) : weights_.window(piece, buffer);

    OffloadPipeline::Job job;
    job.work = [=, &lane, device = shared_->device_,
                out = uploads && access.moves_weights ? piece.of(weights_.memory()) : at::Tensor()] {
      change(state, weights);
      if (out.defined()) lane.weights.upload(out, *device);
    };
    if (spec_.master.tier == Tier::kNvme && access.loads) {
      job.read = [=] {
        for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].load(piece, state[i]);
      };
    }
    if (spec_.master.tier == Tier::kNvme || spec_.weight_shard.tier == Tier::kNvme) {
      job.write = [=, weights_array = weights_] {
        for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].save(piece, state[i]);
        if (access.moves_weights) weights_array.save(piece, weights);
      };
    }
    shared_->pipeline_.push(std::move(job));
  }

  std::shared_ptr<Offload> shared_;
  UnitSpec spec_;
  std::vector<Piece> pieces_;
  Array weights_;             ///< The working weights, which may be on the device.
  std::vector<Array> state_;  ///< The masters, the moments, and DiLoCo's arrays.
  std::size_t first_outer_ = 1;
  std::vector<std::pair<Piece, at::Tensor>> training_;  ///< The pieces that train, with their chunks.
  at::Tensor gradient_;
};

std::shared_ptr<ScratchFile> open_offload_file(const config::Offload& offload, const std::string& what) {
  if (offload.device != Tier::kNvme) return nullptr;
  return std::make_shared<ScratchFile>(offload.nvme_path, what,
                                       "zero_optimization.offload_" + what + ".nvme_path");
}

Offload::Offload(const config::Zero& zero, const Schedule::OffloadBuffers& buffers, comm::Device& device)
    : device_(&device),
      state_buffer_(buffers.state),
      optimizer_file_(open_offload_file(zero.optimizer, "optimizer")),
      weights_file_(open_offload_file(zero.parameters, "param")),
      gather_buffers_(buffers.for_gathers) {
  for (Lane& lane : lanes_) lane.weights.memory = allocate(buffers.weights, device);
  for (UploadBuffer& buffer : gather_buffers_) buffer.memory = allocate(buffers.weights, device);
}

std::shared_ptr<ShardState> Offload::make_state(const UnitSpec& spec, const at::Tensor& persistent) {
  return std::make_shared<State>(shared_from_this(), spec, persistent);
}

at::Tensor Offload::state_buffer(Lane& lane, std::size_t index) const {
  while (lane.state.size() <= index) lane.state.push_back(allocate(state_buffer_, *device_));
  return lane.state[index];
}

}  // namespace dstrain::zero
