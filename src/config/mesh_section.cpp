// The keys that divide the ranks: DiLoCo's workers, and the groups of hybrid sharding.

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "config/sections.h"

namespace dstrain::config {
namespace {

constexpr std::string_view kWorkers = "train.diloco.workers";
constexpr std::string_view kInnerSteps = "train.diloco.inner_steps";
constexpr std::string_view kFragments = "train.diloco.fragments";
constexpr std::string_view kDelay = "train.diloco.delay";
constexpr std::string_view kBits = "train.diloco.bits";
constexpr std::string_view kSpreadOfExperts = "model.moe.ep_size";

/// The divisors of `number` that `fit`, as "1, 2 or 4".
template <class Fits>
std::string divisors_that(std::int64_t number, const Fits& fit) {
  std::vector<std::string> words;
  for (const std::int64_t divisor : divisors(number)) {
    if (fit(divisor)) words.push_back(fmt::to_string(divisor));
  }
  return join(words, " or ");
}

void check_workers(Values& values, std::int64_t workers, const Config& config,
                   std::optional<std::int64_t> ranks) {
  const std::int64_t batch = config.batch.global;
  const std::int64_t experts = config.model.moe.ep_size;
  const auto holds_all_experts = [&](std::int64_t count) {
    return !ranks || *ranks % experts != 0 || *ranks / count % experts == 0;
  };
  std::vector<std::string> undivided;
  if (ranks && *ranks % workers != 0) undivided.push_back(fmt::format("the number of ranks, {}", *ranks));
  if (batch % workers != 0) undivided.push_back(values.cite("train_batch_size"));
  if (undivided.empty() && holds_all_experts(workers)) return;
  const std::string fitting = divisors_that(std::gcd(batch, ranks.value_or(0)), holds_all_experts);
  values.refuse(kWorkers,
                undivided.empty()
                    ? fmt::format("which leaves a worker a number of ranks that {} does not divide. "
                                  "Use {}.",
                                  values.cite(kSpreadOfExperts), fitting)
                    : fmt::format("which does not divide {}. Use {}.", join(undivided, " or "), fitting));
}

void check_patience(Values& values, const Diloco& diloco, const Train& train) {
  if (!is_too_impatient(train, diloco)) return;
  values.refuse("train.patience",
                fmt::format("which at {} could run out before DiLoCo has moved every weight once. Make their "
                            "product at least {}.",
                            values.cite("train.eval_every"), diloco.inner_steps + diloco.delay));
}

/// Decides a number of steps or of fragments, of which a round has room for `most`.
std::int64_t take_within_round(Values& values, std::string_view path, std::int64_t usual, std::int64_t most) {
  const std::int64_t value = values.take_or(path, Node::of_whole(std::min(usual, most)), "default").integer();
  if (value > most && !values.is_refused(kInnerSteps)) {
    values.refuse(path, fmt::format("but {} allows at most {}. Lower the one or raise the other.",
                                    values.cite(kInnerSteps), most));
  }
  return value;
}

}  // namespace

// inner_steps has no default in the table of keys, so it is always in the fingerprint: a run with DiLoCo is
// never taken for the same one without. The number of workers is not, so that it may change on a resume.
std::optional<Diloco> read_diloco(Values& values, const Config& config, std::optional<std::int64_t> ranks,
                                  std::int64_t hosts) {
  if (!values.has_section("train.diloco")) return std::nullopt;
  Diloco diloco{.workers = values.take_or(kWorkers, Node::of_whole(hosts), "one for each host").integer()};
  if (diloco.workers == 0) return std::nullopt;
  diloco.inner_steps =
      values.take_or(kInnerSteps, Node::of_whole(kUsualDiloco.inner_steps), "default").integer();
  diloco.outer_lr = values.take("train.diloco.outer_lr").number;
  diloco.outer_momentum = values.take("train.diloco.outer_momentum").number;
  diloco.fragments = take_within_round(values, kFragments, kUsualDiloco.fragments, diloco.inner_steps);
  diloco.delay = take_within_round(values, kDelay, kUsualDiloco.delay, diloco.inner_steps - 1);
  diloco.bits = static_cast<int>(values.take(kBits).integer());
  if (!std::has_single_bit(static_cast<unsigned>(diloco.bits)))
    values.refuse(kBits, "but it must be 2, 4, 8, 16 or 32.");
  check_workers(values, diloco.workers, config, ranks);
  check_patience(values, diloco, config.train);
  return diloco;
}

std::int64_t read_group_size(Values& values, const Config& config, std::optional<std::int64_t> ranks) {
  const Node* given = values.given(kGroupSize);
  if (given == nullptr || given->integer() <= 0) return 0;
  if (config.zero.stage == 0) {
    if (given->integer() > 1 && !values.is_refused("zero_optimization.stage"))
      values.warn(kGroupSize, "which has no effect at stage 0. To shard, raise zero_optimization.stage.");
    return 0;
  }
  const std::int64_t size = values.take(kGroupSize).integer();
  const std::int64_t experts = config.model.moe.ep_size;
  const auto nests = [&](std::int64_t count) { return count % experts == 0 || experts % count == 0; };
  const std::int64_t workers = config.diloco ? config.diloco->workers : 1;
  // Without a rank count, or with one that has been refused, it is checked against one that it divides.
  const std::int64_t of_worker = ranks && *ranks % workers == 0 ? *ranks / workers : std::lcm(size, experts);
  if (of_worker % size == 0 && nests(size)) return size;
  const std::string problem =
      of_worker % size != 0
          ? fmt::format("does not divide the number of ranks{}, {}", workers > 1 ? " in a worker" : "",
                        of_worker)
          : fmt::format("neither divides {} nor is a multiple of it", values.cite(kSpreadOfExperts));
  values.refuse(kGroupSize, fmt::format("which {}. Use {}.", problem, divisors_that(of_worker, nests)));
  return size;
}

}  // namespace dstrain::config
