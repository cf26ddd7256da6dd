#include <csignal>

#include "config/fixture.h"

namespace dstrain::config {
namespace {

using Texts = std::vector<std::string>;

std::string warnings_of(const Texts& overrides) {
  Settings settings =
      settings_of(R"({"model": {"name": "bert-tiny"}, "train": {"max_steps": 100}})", overrides);
  return joined(settings.warnings());
}

TEST_CASE("each optimizer has DeepSpeed's defaults") {
  using enum Optimizer::Type;
  const auto named = [](const std::string& type) { return config_of("{}", {"optimizer.type=" + type}); };
  CHECK(named("lamb").optimizer == Optimizer{.type = kLamb, .lr = 1e-3});
  CHECK(named("Lion").optimizer == Optimizer{.type = kLion, .lr = 1e-3});
  CHECK(named("Adagrad").optimizer ==
        Optimizer{.type = kAdagrad, .lr = 1e-2, .eps = 1e-10, .decoupled_decay = false});
  CHECK(named("Muon").optimizer == Optimizer{.type = kMuon,
                                             .lr = 0.02,
                                             .beta2 = 0.95,
                                             .eps = 1e-10,
                                             .momentum = 0.95,
                                             .adam_lr_share = 3e-4 / 0.02});
  CHECK(!named("Lamb").compression);
  for (const auto& [name, type] :
       {std::pair("OnebitAdam", kOneBitAdam), {"ZeroOneAdam", kZeroOneAdam}, {"OneBitLamb", kOneBitLamb}}) {
    CHECK(named(name).optimizer == Optimizer{.type = type, .lr = 1e-3, .bias_correction = false});
    CHECK(named(name).compression == Compression());
  }
}

TEST_CASE("Muon's two rates each fall back on lr") {
  const auto rates = [](const std::string& params) {
    const Config config = config_of(R"({"optimizer": {"type": "Muon", "params": {)" + params + "}}}");
    return std::pair(config.optimizer.lr, config.optimizer.adam_lr_share);
  };
  CHECK(rates("lr: 0.5") == std::pair(0.5, 1.0));
  CHECK(rates("lr: 0.5, muon_lr: 2") == std::pair(2.0, 0.25));
  CHECK(rates("lr: 0.5, adam_lr: 2") == std::pair(0.5, 4.0));
  CHECK(rates("lr: 0") == std::pair(0.0, 1.0));
  CHECK_CONTAINS(error_of("{}", {"optimizer.type=Muon", "optimizer.params.muon_lr=0"}), "a multiple of it");
  CHECK_CONTAINS(
      warnings_of({R"(optimizer={"type": "Muon", "params": {"lr": 1, "muon_lr": 2, "adam_lr": 3}})"}),
      "shadow it");
}

TEST_CASE("compression refuses ZeRO and crossed bounds, and says when it would never start") {
  CHECK_CONTAINS(error_of("{}", {"optimizer.type=OneBitLamb", "zero_optimization=true", "fp16.enabled=true"}),
                 "set the stage to 0; or use the type Lamb.");
  CHECK_CONTAINS(error_of("{}", {"optimizer.type=Lamb", "optimizer.params.max_coeff=0.001"}),
                 "min_coeff is 0.01, which is above optimizer.params.max_coeff 0.001");
  CHECK_CONTAINS(warnings_of({"optimizer.type=OneBitAdam", "optimizer.params.freeze_step=100"}),
                 "nothing is ever compressed");
  CHECK(warnings_of({"optimizer.type=OneBitAdam", "optimizer.params.freeze_step=99"}).empty());
}

TEST_CASE("a schedule says what it shadows, and takes a rate that is repeated for each group") {
  CHECK_CONTAINS(warnings_of({"optimizer.params.lr=1", "scheduler.type=LRRangeTest"}),
                 "lr_range_test_min_lr 0.001 (default) shadows it");
  CHECK_CONTAINS(warnings_of({"optimizer.params.betas=[0.5, 0.9]", "scheduler.type=OneCycle"}),
                 "shadows the first");
  CHECK_CONTAINS(
      warnings_of({"optimizer.type=SGD", "scheduler.type=OneCycle", "scheduler.params.cycle_momentum=true"}),
      "does not cycle");
  CHECK(config_of("{}", {"scheduler.params.warmup_max_lr=[0.5, 0.5]"}).schedule.max_lr == 0.5);
  CHECK_CONTAINS(error_of("{}", {"scheduler.params.warmup_max_lr=[0.5, 0.1]"}), "a list of equal ones");
}

TEST_CASE("amp and torch_autocast are the precision that they ask for") {
  const Config fp16 = config_of("fp16: {enabled: true}");
  const Config bf16 = config_of("bf16: {enabled: true}");
  for (const auto& [text, expected] : std::vector<std::pair<std::string, Config>>{
           {"amp: {enabled: true, opt_level: 'O2', loss_scale: 'dynamic'}, fp16: {enabled: false}", fp16},
           {"amp: {enabled: 'auto', opt_level: 'auto'}", config_of("{}")},
           {"amp: {enabled: false, opt_level: 'O3', loss_scale: 0}", config_of("{}")},
           {"amp: {enabled: 'auto'}, bf16: {enabled: 'auto'}", bf16},
           {"amp: {enabled: true}, bf16: {enabled: 'auto'}", fp16},
           {"amp: {enabled: true, opt_level: 'O0'}", config_of("{}")},
           {"amp: {enabled: true, loss_scale: '128.0'}", config_of("fp16: {enabled: true, loss_scale: 128}")},
           {"torch_autocast: {enabled: true}", fp16},
           {"torch_autocast: {enabled: true}, bf16: {enabled: true}", bf16},
           {"torch_autocast: {enabled: true, dtype: 'torch.bfloat16'}, data_types: {param_dtype: 'fp32'}",
            bf16},
       }) {
    CAPTURE(text);
    const Settings settings = settings_of(text, {}, 1, /*strict=*/true);
    CHECK(settings.config() == expected);
    CHECK(config_of(settings.to_json()) == expected);
  }
  CHECK(config_of("amp: {enabled: 'auto'}, zero_optimization: {stage: 1}").precision == fp16.precision);
  CHECK(config_of("torch_autocast: {enabled: true}, zero_optimization: {stage: 3}").zero.stage == 3);
  CHECK_CONTAINS(error_of("amp: {enabled: true}, bf16: {enabled: true}"), "cannot use both bf16 and fp16");
  CHECK_CONTAINS(error_of("amp: {enabled: true, opt_level: 'O3'}"), "which dstrain does not support");
}

TEST_CASE("checkpoints are by time unless they are by steps, and can be turned off") {
  const auto of = [](const Texts& overrides) { return config_of("{}", overrides).checkpoints; };
  CHECK(of({}) == Checkpoints{.every_s = 1800, .keep_last = 2});
  CHECK(of({"train.save_every=5"}) == Checkpoints{.every_steps = 5});
  CHECK(of({"train.save_every=5", "train.save_every_s=60"}) == Checkpoints{.every_steps = 5, .every_s = 60});
  CHECK(!of({"train.save_every=0", "train.save_every_s=60"}).enabled);
  CHECK_CONTAINS(warnings_of({"train.save_every=0", "train.save_every_s=60"}), "turns checkpoints off");
}

TEST_CASE("a monitor writes to output_path/job_name, else under the run's folder") {
  const Monitors monitors = config_of(R"({"train": {"output_dir": "out"},
      "tensorboard": {"enabled": true, "output_path": "logs", "job_name": "a"},
      "csv_monitor": {"enabled": true, "output_path": ""}})")
                                .monitors;
  CHECK(monitors.tensorboard == "logs/a");
  CHECK(monitors.csv == "out/csv_monitor/DeepSpeedJobName");
}

TEST_CASE("a signal goes by its name or its number") {
  for (const std::string name : {"SIGTERM", "term", "15"})
    CHECK(config_of("{}", {"debug.signal=" + name}).debug.signal == SIGTERM);
  CHECK_CONTAINS(error_of("{}", {"debug.signal=SIGNONE"}), "which is no signal");
}

}  // namespace
}  // namespace dstrain::config
