#include "config/fixture.h"

namespace dstrain::config {
namespace {

constexpr const char* kSharded =
    R"({"bf16": {"enabled": true}, "train_batch_size": 24, "zero_optimization": {"stage": 3}})";
constexpr const char* kExperts = R"({"bf16": {"enabled": true}, "train_batch_size": 24,
    "zero_optimization": {"stage": 2}, "model": {"name": "moe-gpt", "moe": {"num_experts": 4, "ep_size": 2}}})";

TEST_CASE("a sharding group counts from stage 1, and 0 or less is off") {
  const auto size_of = [](const std::vector<std::string>& keys) {
    return config_of(kSharded, keys, 6).zero.group_size;
  };
  CHECK(size_of({"zero_optimization.mics_shard_size=3"}) == 3);
  CHECK(size_of({"zero_optimization.mics_shard_size=-1"}) == 0);
  const std::vector<std::string> unsharded = {"zero_optimization.mics_shard_size=4",
                                              "zero_optimization.stage=0"};
  CHECK(size_of(unsharded) == 0);
  CHECK_CONTAINS(joined(settings_of(kSharded, unsharded, 6).warnings()), "no effect at stage 0");
}

TEST_CASE("a sharding group that does not fit is refused with the sizes that do") {
  CHECK_CONTAINS(error_of(kSharded, {"zero_optimization.mics_shard_size=4"}, 6),
                 "does not divide the number of ranks, 6. Use 1, 2, 3 or 6.");
  CHECK_CONTAINS(error_of(kSharded, {"zero_optimization.mics_shard_size=4", "train.diloco.workers=2"}, 4),
                 "ranks in a worker, 2. Use 1 or 2.");
  CHECK_CONTAINS(error_of(kExperts, {"zero_optimization.mics_shard_size=3"}, 6),
                 "nor is a multiple of it. Use 1, 2 or 6.");
}

TEST_CASE("a number of workers that does not fit is refused with those that do") {
  CHECK_CONTAINS(error_of(kSharded, {"train.diloco.workers=4"}, 6),
                 "does not divide the number of ranks, 6. Use 1, 2, 3 or 6.");
  const std::string without_ranks = error_of(kSharded, {"train.diloco.workers=5"}, std::nullopt);
  CHECK_CONTAINS(without_ranks, "does not divide train_batch_size");
  CHECK_CONTAINS(without_ranks, "Use 1, 2, 3, 4, 6, 8, 12 or 24.");
  CHECK_CONTAINS(error_of(kExperts, {"train.diloco.workers=2"}, 6), "does not divide. Use 1 or 3.");
  CHECK_FALSE(config_of(kSharded, {"train.diloco.workers=0", "train.diloco.bits=8"}).diloco);
}

TEST_CASE("fragments and their delay fit in a round") {
  const Diloco usual = config_of(kSharded, {"train.diloco.workers=1"}).diloco.value();
  CHECK((usual.fragments > 1 && usual.delay > 0 && usual.bits == 4));
  const Diloco shortest =
      config_of(kSharded, {R"(train.diloco={"workers": 1, "inner_steps": 1})"}).diloco.value();
  CHECK((shortest.fragments == 1 && shortest.delay == 0));
  const std::string error = error_of(
      kSharded, {R"(train.diloco={"workers": 1, "inner_steps": 4, "fragments": 5, "delay": 4, "bits": 3})"});
  for (const char* part : {"allows at most 4", "allows at most 3", "must be 2, 4, 8, 16 or 32"})
    CHECK_CONTAINS(error, part);
}

TEST_CASE("patience must outlast a round") {
  std::vector<std::string> keys = {R"(train.diloco={"inner_steps": 10, "delay": 2})", "train.eval_every=4",
                                   "train.patience=2"};
  CHECK_CONTAINS(error_of(kSharded, keys), "Make their product at least 12.");
  keys.emplace_back("train.patience=3");
  CHECK(config_of(kSharded, keys).train.patience == 3);
}

TEST_CASE("a compressed optimizer needs groups to work with ZeRO, and cannot be offloaded") {
  std::vector<std::string> keys = {"optimizer.type=OneBitAdam"};
  CHECK_CONTAINS(error_of(kSharded, keys, 4), "Set zero_optimization.mics_shard_size");
  keys.emplace_back("zero_optimization.mics_shard_size=2");
  CHECK(config_of(kSharded, keys, 4).compression);
  keys.emplace_back("zero_optimization.offload_optimizer.device=cpu");
  CHECK_CONTAINS(error_of(kSharded, keys, 4), "cannot be offloaded");
}

}  // namespace
}  // namespace dstrain::config
