#include "zero/units.h"

#include <c10/core/CPUAllocator.h>

#include <map>

#include "base/hash.h"
#include "comm/tensors.h"
#include "support/support.h"

namespace dstrain::zero {
namespace {

using params::ParamSet;
using Weights = std::map<std::string, at::Tensor>;

constexpr std::int64_t kWidth = 4608;  // More than a piece, and a multiple of the alignment on 1 to 4 ranks.
constexpr std::size_t kBlocks = 5;
constexpr int kMoments = 2;
constexpr int kSteps = 2;

const comm::World& world() {
  static const comm::World ranks;
  return ranks;
}

/// A tensor's starting values, which no 16-bit type holds exactly.
at::Tensor start_of(const params::TensorSpec& tensor) {
  return (at::arange(tensor.count(), at::kFloat) + static_cast<double>(hash_text(tensor.name) % 1000)).cos();
}

/// Each block computes x * base + adapter. Some hold a base of experts too, and the ends share a tied base.
/// The first block's adapter is frozen.
struct Toy {
  explicit Toy(bool gather_only) {
    const auto add_base = [&](ParamSet::Kind kind, const std::string& name, int tensors) {
      ParamSet& set = sets.emplace_back(ParamSet{.kind = kind});
      std::vector<params::TensorSpec> specs(tensors, {.shape = {kWidth}, .frozen = !gather_only});
      for (int i = 0; i < tensors; ++i) specs[i].name = fmt::format("base.{}.{}", name, i);
      set.add(specs);
      if (gather_only) set.make_gather_only();
      return &set;
    };
    ParamSet* tied = add_base(ParamSet::Kind::kDense, "tied", 1);
    for (std::size_t index = 0; index < kBlocks; ++index) {
      const std::string number = std::to_string(index);
      ParamSet* base = add_base(ParamSet::Kind::kDense, number, index == 2 ? 3 : 1);
      // A frozen base must share its set with what trains, because a block has one dense set with masters.
      ParamSet* adapter = gather_only ? &sets.emplace_back() : base;
      bases.push_back(&base->params.front());
      adapters.push_back(
          adapter->add({{.name = "adapter." + number, .shape = {kWidth}, .frozen = index == 0}}));
      std::vector<ParamSet*>& used = blocks.emplace_back().params;
      used.push_back(base);
      if (gather_only) used.push_back(adapter);
      if (index % 2 == 0) used.push_back(add_base(ParamSet::Kind::kExperts, "experts" + number, 4));
      if (index == 0 || index + 1 == kBlocks) used.push_back(tied);
    }
  }

  std::deque<ParamSet> sets;
  std::vector<params::Block> blocks;
  std::vector<params::Param*> bases;
  std::vector<params::Param*> adapters;
};

/// Adds up the CPU's tensors while it lives. Smaller ones than any `Buffer`, the optimizer's tables, are left
/// out.
class AllocationCounter final : public c10::Allocator {
 public:
  AllocationCounter() { c10::SetCPUAllocator(this); }
  ~AllocationCounter() override { c10::SetCPUAllocator(inner_); }

  c10::DataPtr allocate(std::size_t size) override {
    if (size >= 2 * params::kAlignment) bytes += static_cast<std::int64_t>(size);
    return inner_->allocate(size);
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

  std::int64_t bytes = 0;

 private:
  c10::Allocator* inner_ = c10::GetCPUAllocator();
};

std::int64_t bytes_of_open_files_in(const fs::path& folder) {
  std::int64_t bytes = 0;
  for (const fs::directory_entry& open : fs::directory_iterator("/proc/self/fd")) {
    if (fs::read_symlink(open).parent_path() == fs::canonical(folder))
      bytes += static_cast<std::int64_t>(fs::file_size(open));
  }
  return bytes;
}

/// Drives the toy's units as the engine does.
class ToyRun {
 public:
  ToyRun(config::Config config, bool gather_only) : config_(std::move(config)), toy_(gather_only) {
    config_.zero.optimizer.nvme_path = config_.zero.parameters.nvme_path = folder_.path();
    device_ = comm::open_device(world(), config_);
    {
      const AllocationCounter counter;
      units_.emplace(toy_.sets, toy_.blocks, config_, *device_).prepare_training(kMoments, &state_);
      device_bytes_ = counter.bytes;
    }
    for (Unit& unit : *units_) {
      unit.fill([](const params::Segment& segment, const at::Tensor& values) {
        values.copy_(start_of(*segment.tensor).narrow(0, segment.first_element, segment.count));
      });
    }
    units_->start_gathers();
    device_->join();
  }

  [[nodiscard]] Units& units() { return *units_; }
  [[nodiscard]] Schedule schedule() const {
    return {toy_.sets, toy_.blocks, config_, device_->groups().mesh(), false};
  }
  [[nodiscard]] std::int64_t device_bytes() const { return device_bytes_; }
  [[nodiscard]] std::int64_t file_bytes() const { return bytes_of_open_files_in(folder_.path()); }
  [[nodiscard]] std::int64_t bytes_sent() const { return device_->groups().bytes_sent(); }

  /// Two micro-batches, then plain gradient descent.
  void step() {
    micro_batch({.first = true, .last = false});
    micro_batch({.first = false, .last = true});
    for (Unit* unit : units_->training()) {
      unit->sweep(
          [](Piece /*piece*/, const optim::Shard& shard) {
            for (const kernels::Chunk& chunk : std::span(shard.view().chunks, shard.view().chunk_count)) {
              const Piece trained{chunk.first, chunk.count};
              trained.of(shard.master).sub_(trained.of(shard.grad).to(at::kFloat) / 64);
            }
            if (shard.weight.defined()) convert(shard.master, shard.weight);
          },
          /*moves_weights=*/true);
    }
    units_->finish_sweeps();
  }

  /// What saving the model would write.
  Weights save() {
    units_->start_gathers();
    device_->join();
    Weights saved;
    for (Unit* unit : units_->checkpointed()) {
      unit->visit_masters([&](const params::Segment& segment, std::span<const float> values) {
        const at::Tensor& whole = saved.try_emplace(segment.tensor->name, at::zeros({kWidth})).first->second;
        std::ranges::copy(values, data_of<float>(whole) + segment.first_element);
      });
    }
    return saved;
  }

 private:
  void micro_batch(MicroStep at) {
    at::Tensor x = at::full({kWidth}, 1.0 + world().rank());
    for (std::size_t block = 0; block < kBlocks; ++block) {
      units_->begin_forward(block, /*after_update=*/at.first);
      x = x * base_of(block) + toy_.adapters[block]->value;
    }
    for (std::size_t block = kBlocks; block-- > units_->first_training_block();) {
      units_->begin_backward(block, at);
      toy_.adapters[block]->add_grad(x);
      x = x * base_of(block);
      units_->end_backward(block, at);
    }
    device_->join();
  }

  /// Checks all the bases that the block uses, and returns the one that it computes with.
  [[nodiscard]] at::Tensor base_of(std::size_t block) const {
    for (const ParamSet* set : toy_.blocks[block].params) {
      const params::Param& param = set->params.front();
      if (!param.tensors.front().name.starts_with("base")) continue;
      const at::Tensor rows = param.value.view({-1, kWidth});
      const std::int64_t first =
          set->kind == ParamSet::Kind::kExperts ? device_->groups().expert_parallel().first_of_mine(4) : 0;
      for (std::int64_t row = 0; row < rows.size(0); ++row)
        CHECK(at::equal(rows[row],
                        start_of(param.tensors[first + row]).to(scalar_type(config_.precision.parameters))));
    }
    return toy_.bases[block]->value.narrow(0, 0, kWidth);
  }

  test::ScratchFolder folder_;
  config::Config config_;
  Toy toy_;
  std::unique_ptr<comm::Device> device_;
  kernels::StepState state_;
  std::optional<Units> units_;
  std::int64_t device_bytes_ = 0;
};

config::Config layout(int stage, DType dtype = DType::kBFloat16, Tier optimizer = Tier::kNone,
                      Tier weights = Tier::kNone) {
  config::Config config;
  config.batch.accumulation = 2;
  config.precision = {.parameters = dtype, .communication = dtype};
  config.zero = {.stage = stage, .optimizer = {optimizer}, .parameters = {weights}, .sub_group_size = 1};
  config.model.moe.ep_size = world().size() % 2 == 0 ? 2 : 1;
  config.train.device = config::Train::Device::kCpu;
  config.train.timeout_s = 60;
  config.debug.poison_buffers = true;
  return config;
}

config::Config in_groups(std::int64_t size, config::Config config) {
  config.zero.group_size = world().size() % size == 0 ? size : 1;
  return config;
}

std::map<std::string, config::Config> layouts() {
  return {{"stage 0", layout(0)},
          {"stage 0 in fp32", layout(0, DType::kFloat32)},
          {"stage 1, offloaded", layout(1, DType::kBFloat16, Tier::kCpu)},
          {"stage 2", layout(2)},
          {"stage 3", layout(3)},
          {"stage 2 in groups of 2", in_groups(2, layout(2))},
          {"stage 3 in groups of 2, all on cpu",
           in_groups(2, layout(3, DType::kBFloat16, Tier::kCpu, Tier::kCpu))},
          {"stage 3 in fp32", layout(3, DType::kFloat32)},
          {"stage 3, optimizer on nvme", layout(3, DType::kBFloat16, Tier::kNvme)},
          {"stage 3, all on cpu", layout(3, DType::kBFloat16, Tier::kCpu, Tier::kCpu)},
          {"stage 3, all on nvme", layout(3, DType::kBFloat16, Tier::kNvme, Tier::kNvme)}};
}

std::int64_t bytes_in(const Schedule& schedule, Tier tier) {
  std::int64_t bytes = 0;
  for (const Buffer& buffer : schedule.buffers(kMoments)) bytes += buffer.tier == tier ? buffer.bytes() : 0;
  return bytes;
}

std::int64_t bytes_sent_in(const Schedule& schedule, MicroStep at) {
  std::int64_t bytes = 0;
  const auto add = [&](const std::vector<Action>& actions) {
    for (const Action action : actions) {
      for (const Transfer& transfer : schedule.transfers_of(action, at)) bytes += transfer.bytes_sent();
    }
  };
  for (std::size_t block = 0; block < kBlocks; ++block) {
    add(schedule.before_forward(block, at.first));
    add(schedule.within_forward(block, at.first));
    if (block < schedule.first_training_block) continue;
    add(schedule.before_backward(block));
    add(schedule.within_backward(block, at));
    add(schedule.after_backward(block, at));
  }
  return bytes;
}

Weights train(const config::Config& config, bool gather_only) {
  ToyRun run(config, gather_only);
  for (int step = 0; step < kSteps; ++step) {
    run.step();
    static_cast<void>(run.save());  // A save must not disturb the next step.
  }
  return run.save();
}

TEST_CASE("units allocate and send exactly what their schedule adds up to") {
  for (const auto& named : layouts()) {
    for (const bool gather_only : {false, true}) {
      INFO(named.first, gather_only ? ", gather-only" : ", frozen");
      ToyRun run(named.second, gather_only);
      const Schedule schedule = run.schedule();
      CHECK(run.device_bytes() == bytes_in(schedule, Tier::kNone));
      CHECK(run.file_bytes() == bytes_in(schedule, Tier::kNvme));
      const std::int64_t before = run.bytes_sent();
      run.step();
      CHECK(run.bytes_sent() - before == bytes_sent_in(schedule, {.first = true, .last = false}) +
                                             bytes_sent_in(schedule, {.first = false, .last = true}));
    }
  }
}

TEST_CASE("a gather-only base trains its adapters as a frozen one does") {
  for (const auto& named : layouts()) {
    INFO(named.first);
    const Weights frozen = train(named.second, /*gather_only=*/false);
    const Weights gathered = train(named.second, /*gather_only=*/true);
    REQUIRE(gathered.size() == kBlocks);
    for (const auto& entry : frozen) {
      const std::string& name = entry.first;
      INFO(name);
      const at::Tensor start = start_of({.name = name, .shape = {kWidth}});
      const bool is_base = name.starts_with("base");
      if (!is_base) CHECK(at::equal(gathered.at(name), entry.second));
      CHECK(at::equal(entry.second, start) == (is_base || name == "adapter.0"));
    }
  }
}

TEST_CASE("a gather-only base is kept once, in the model's type, and is left out of checkpoints") {
  constexpr std::int64_t kTensorBytes = 2 * kWidth;
  // Only the base's sets, without the adapters.
  const auto device_bytes = [](const config::Config& config) {
    Toy toy(/*gather_only=*/true);
    std::deque<ParamSet> sets;
    std::vector<params::Block> blocks(16);
    for (params::Block& block : blocks) block.params = {&sets.emplace_back(toy.sets.front())};
    return bytes_in({sets, blocks, config, comm::Mesh(4, config), false}, Tier::kNone);
  };
  CHECK(device_bytes(layout(0)) == 16 * kTensorBytes);
  CHECK(device_bytes(layout(3)) == 16 * kTensorBytes / 4 + 2 * kTensorBytes);
  CHECK(device_bytes(layout(3, DType::kBFloat16, Tier::kCpu, Tier::kCpu)) == 2 * kTensorBytes);

  ToyRun run(layout(0), /*gather_only=*/true);
  REQUIRE(run.units().checkpointed().size() == kBlocks);
  for (const Unit* unit : run.units().checkpointed())
    CHECK(unit->set().params.front().tensors.front().name.starts_with("adapter"));
}

}  // namespace
}  // namespace dstrain::zero
