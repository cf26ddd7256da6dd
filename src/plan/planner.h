#pragma once

#include "plan/estimate.h"

/// The memory and disk space that a job has, and the search for a layout that fits in them.
namespace dstrain::plan {

enum class Fit : std::uint8_t {
  kYes,
  kDoubtful,  ///< Within the estimate's error of the limit, on either side, or only by swapping.
  kNo,
};

/// Memory or disk space that some ranks share.
struct Pool {
  enum class Kind : std::uint8_t { kGpu, kHost, kDisk, kOptimizerDisk, kWeightsDisk };

  Kind kind = Kind::kHost;
  std::string name;       ///< As in "... has 3 GiB free".
  std::int64_t free = 0;  ///< For the job, with what it holds already.
  std::int64_t swap = 0;
  std::int64_t ranks = 1;

  /// By all its ranks together.
  [[nodiscard]] std::int64_t needed(const Estimate& estimate) const;
  [[nodiscard]] Fit fit(const Estimate& estimate) const;
};

/// All the pools that one rank uses. Whatever has no pool is taken to be ample.
struct Capacity {
  std::vector<Pool> pools;

  /// The pool that the job fits worst, or null if it fits them all.
  [[nodiscard]] const Pool* tightest(const Estimate& estimate) const;
  [[nodiscard]] Fit fit(const Estimate& estimate) const;
  [[nodiscard]] bool has(Pool::Kind kind) const;

  /// Adds this host's memory and its cgroups' limits, or `stated` in their place, for one rank that holds
  /// `held`.
  void add_host(std::optional<std::int64_t> stated, std::int64_t held);
  /// Adds the disks of those nvme_path that exist.
  void add_disks(const config::Zero& zero);
};

/// Searches the layouts of one job for those that fit. A layout is a config that differs from the user's only
/// in its sharding, offload, recomputation, ranks and micro-batches, and so trains the same model.
class Planner {
 public:
  using Config = config::Config;

  Planner(Workload workload, Capacity capacity)
      : workload_(std::move(workload)), capacity_(std::move(capacity)) {}

  [[nodiscard]] const Workload& workload() const { return workload_; }
  [[nodiscard]] const Capacity& capacity() const { return capacity_; }
  /// False for a GPU of unknown size, of which nothing can be said to fit.
  [[nodiscard]] bool knows_capacity() const {
    return capacity_.has(workload_.on_gpu() ? Pool::Kind::kGpu : Pool::Kind::kHost);
  }
  /// A host with no room for a checkpoint's copy does without it, and training waits for the write instead.
  [[nodiscard]] Estimate estimate(const Config& config) const;
  [[nodiscard]] bool fits(const Config& config) const { return capacity_.fit(estimate(config)) == Fit::kYes; }

  /// The range of stages that `config`'s offload and optimizer allow.
  [[nodiscard]] static int lowest_stage(const Config& config);
  [[nodiscard]] static int highest_stage(const Config& config);

  /// `config` at each stage and offload, without recomputation and with it, from the fastest to the most
  /// frugal. A compressed optimizer has no offload, and without hybrid sharding only stage 0.
  [[nodiscard]] static std::vector<Config> layouts(const Config& config);

  /// The largest divisor of `config`'s micro-batch that fits, or else the one that comes nearest.
  [[nodiscard]] std::int64_t automatic_micro_batch(const Config& config) const;
  /// `config` with the largest micro-batch that fits, up to its own. Evaluation's shrinks too if it must.
  [[nodiscard]] std::optional<Config> with_fitting_batch(const Config& config) const;

  /// The lowest stage that fits as the config stands, or else the fastest layout that any micro-batch fits.
  /// Under LoRA, stage 3 comes after recomputation.
  [[nodiscard]] std::optional<Config> pick(const Config& config) const;

  /// For a config that does not fit: the smallest change of each kind that is enough on its own, or else the
  /// fastest combination. Hosts keep their number of ranks.
  [[nodiscard]] std::vector<Config> remedies(const Config& config) const;

 private:
  [[nodiscard]] std::optional<Config> with_more_ranks(const Config& config) const;

  Workload workload_;
  Capacity capacity_;
};

}  // namespace dstrain::plan
