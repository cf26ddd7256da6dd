#include <cstdlib>

#include "config/fixture.h"
#include "data/squad/window_options.h"

namespace dstrain::config {
namespace {

using Texts = std::vector<std::string>;

constexpr Shape kSmallWeights{.layers = 6, .hidden = 384, .heads = 12, .ffn = 1536, .max_positions = 96};
constexpr const char* kPlainBert = R"({"model": {"name": "bert", "pretrained": "small"}})";

Config launched(const Texts& overrides, std::int64_t samples) {
  Settings settings = settings_of("{}", overrides);
  settings.add({.training_samples = samples});
  return settings.config();
}

/// The keys of a batch triple, without those that are 0.
Texts triple(const Batch& batch) {
  Texts keys;
  if (batch.global != 0) keys.push_back("train_batch_size=" + std::to_string(batch.global));
  if (batch.micro != 0) keys.push_back("train_micro_batch_size_per_gpu=" + std::to_string(batch.micro));
  if (batch.accumulation != 0)
    keys.push_back("gradient_accumulation_steps=" + std::to_string(batch.accumulation));
  return keys;
}

TEST_CASE("DeepSpeed's bsz24 config means BERT-large on SQuAD") {
  Settings settings({.files = {"configs/deepspeed_bsz24_config.json"}, .ranks = 8}, test_catalog());
  settings.add({.training_samples = 1000});
  const Config& config = settings.config();
  CHECK(config.batch == Batch{24, 3, 1});
  CHECK(config.precision ==
        Precision{DType::kFloat16, DType::kFloat32, DType::kFloat16, {true, 65536, 1, 1000, 2}});
  CHECK(config.optimizer == Optimizer{.lr = 3e-5, .weight_decay = 0, .bias_correction = false});
  CHECK(config.train.steps == 84);
  CHECK(config.schedule == Schedule{Schedule::Type::kWarmupDecay, 0, 3e-5, false, 9, 84});
  CHECK((config.model.name == "bert-large" && config.model.task == "squad" &&
         config.model.pretrained == "hub/large"));
  CHECK(transformer_of(config) == models::TransformerOptions{24, 1024, 16, 4096, 512, false, 0.1});
  CHECK(config.data.eval == Texts{"squad/dev.json"});
  CHECK(config.train.output_dir.string().starts_with("runs/bert-large-squad-"));
  CHECK(settings.warnings().empty());
  CHECK_CONTAINS(joined(settings.notes()), "the recipe fills train: epochs 2\n");
}

TEST_CASE("ZeRO without fp16 is refused with the three ways out, and each works") {
  const std::string text = "{\n\"zero_optimization\": {\"stage\": 1}}";
  const std::string error = error_of(text);
  CHECK_CONTAINS(error, "ds.json:2: zero_optimization.stage is 1");
  for (const std::string way_out : {R"("fp16": {"enabled": true})", R"("bf16": {"enabled": true})",
                                    R"("data_types": {"param_dtype": "fp32"})"}) {
    CHECK_CONTAINS(error, way_out);
    CHECK(config_of("{" + way_out + "," + text.substr(1)).zero.stage == 1);
  }
  CHECK_CONTAINS(error_of(text, {"zero_optimization.stage=3"}), "ZeRO without fp16");
}

TEST_CASE("a dtype that contradicts the precision is a mismatch") {
  for (const std::string key : {"model.dtype", "data.dtype", "data_types.param_dtype"}) {
    CHECK_CONTAINS(error_of(R"({"fp16": {"enabled": true}})", {key + "=fp32"}),
                   key + " is \"fp32\", a dtype mismatch");
    CHECK_CONTAINS(error_of("{}", {key + "=bf16"}), "set bf16.enabled to true");
    CHECK_NOTHROW(settings_of(R"({"fp16": {"enabled": true}})", {key + "=half"}));
  }
}

TEST_CASE("fp16 with bf16, an unknown model and an unknown task are refused with a way out") {
  CHECK_CONTAINS(error_of("{}", {"fp16.enabled=true", "bf16.enabled=true"}),
                 "both fp16 and bf16. Set one to false");
  CHECK(error_of("{}", {"model.name=bert-lrage"}) ==
        R"(--set: model.name is "bert-lrage", which is an unknown model. Did you mean "bert-large"? )"
        "Use bert-large, bert-base, bert-tiny, bert, gpt2, gpt, moe-gpt or resnet20.");
  CHECK_CONTAINS(error_of("{}", {"model.task=mlm"}), "unknown task for bert-large. Use squad.");
}

TEST_CASE("all errors come together, each with its line, and none follows from another") {
  const std::string error = error_of(R"({"train_batch_size": 10,
      "fp16": {"enabled": "maybe"},
      "zero_optimization": {"stage": 1, "overlap_com": true},
      "optimizer": {"type": "MuSGD", "params": {"momentum": 0.3}},
      "model": {"name": "gpt5"}, "model": {},
      "gradient_cliping": 1})",
                                     {}, 4);
  CHECK_CONTAINS(error, "the config has 6 errors");
  for (const char* part :
       {"ds.json:1: train_batch_size is 10", "ds.json:2: fp16.enabled is \"maybe\"",
        "ds.json:3: zero_optimization.overlap_com is true", "ds.json:4: optimizer.type is \"MuSGD\"",
        "ds.json:5: model.name is \"gpt5\"", "ds.json:5: model is given twice",
        "ds.json:6: gradient_cliping is an unknown key"}) {
    CHECK_CONTAINS(error, part);
  }
}

TEST_CASE("the batch triple is completed as DeepSpeed does it, and by the recipe only if it must be") {
  const std::vector<std::pair<Batch, Batch>> on_two_ranks = {
      {{48, 3, 8}, {48, 3, 8}},  {{48, 3, 0}, {48, 3, 8}}, {{48, 0, 4}, {48, 6, 4}}, {{0, 5, 7}, {70, 5, 7}},
      {{48, 0, 0}, {48, 24, 1}}, {{0, 5, 0}, {10, 5, 1}},  {{0, 0, 4}, {24, 3, 4}},  {{0, 0, 0}, {24, 12, 1}},
  };
  for (const auto& [given, expected] : on_two_ranks)
    CHECK(config_of("{}", triple(given), 2).batch == expected);
  CHECK(config_of(R"({"train_micro_batch_size_per_gpu": "auto", "train_batch_size": 8})", {}, 2).batch ==
        Batch{8, 4, 1});
}

TEST_CASE("a batch that does not divide is refused with values that do") {
  for (const int ranks : {1, 2, 4, 8})
    CHECK(config_of("{}", triple({24, 3, 0}), ranks).batch.accumulation == 8 / ranks);
  CHECK(error_of("{}", triple({24, 3, 0}), 3) ==
        "--set: train_batch_size is 24, which does not divide by train_micro_batch_size_per_gpu 3 (--set) x "
        "3 ranks "
        "= 9. Set train_batch_size to 18 or 27; or make the number of ranks 1, 2, 4 or 8; or set "
        "train_micro_batch_size_per_gpu to 1, 2, 4 or 8.");
  CHECK_CONTAINS(error_of("{}", triple({24, 3, 0}), 16), "Set train_batch_size to 48;");
  CHECK_CONTAINS(error_of("{}", triple({24, 3, 1}), 4),
                 "ranks 8; or set train_micro_batch_size_per_gpu to 6; or remove");
  CHECK_CONTAINS(error_of("{}", {}, 5),
                 "the bert-large recipe: train_batch_size is 24, which does not divide by 5 ranks");
  CHECK_CONTAINS(error_of("{}", {}, 0), "from 1 to");
}

TEST_CASE("without a rank count, any consistent triple passes and finds the training run's folder") {
  CHECK(config_of("{}", triple({48, 3, 2}), std::nullopt).batch == Batch{48, 3, 2});
  CHECK(config_of("{}", triple({48, 3, 0}), std::nullopt).batch == Batch{48, 3, 16});
  CHECK_CONTAINS(error_of("{}", triple({48, 5, 2}), std::nullopt), "train_batch_size is 48");
  CHECK_CONTAINS(error_of("{}", triple({4, 5, 2}), std::nullopt), "train_batch_size is 4");
  for (const Batch& given : {Batch{48, 3, 2}, Batch{48, 0, 0}, Batch{0, 3, 0}}) {
    CHECK(config_of("{}", triple(given), std::nullopt).train.output_dir ==
          config_of("{}", triple(given), 8).train.output_dir);
  }
  CHECK(config_of("{}", triple({0, 3, 0})).train.output_dir !=
        config_of("{}", triple({0, 4, 0})).train.output_dir);
}

TEST_CASE("automatic precision is bf16 where the file offers it, else fp16") {
  const auto chosen = [](const std::string& fp16, const std::string& bf16) {
    return config_of("{}", {"fp16.enabled=" + fp16, "bf16.enabled=" + bf16}).precision.parameters;
  };
  CHECK(chosen("auto", "auto") == DType::kBFloat16);
  CHECK(chosen("false", "auto") == DType::kBFloat16);
  CHECK(chosen("auto", "true") == DType::kBFloat16);
  CHECK(chosen("auto", "null") == DType::kFloat16);
  CHECK(chosen("auto", "false") == DType::kFloat16);
  CHECK(chosen("true", "auto") == DType::kFloat16);
}

TEST_CASE("the loss scale is static when given, 1 without fp16, and always has a floor") {
  const std::string fp16 = R"({"fp16": {"enabled": true, "initial_scale_power": 32}})";
  CHECK(config_of(fp16).precision.loss_scale.initial == 4294967296.0);
  CHECK(config_of(fp16, {"fp16.loss_scale=128"}).precision.loss_scale == LossScale{.initial = 128});
  CHECK(config_of(fp16, {"fp16.enabled=false", "bf16.enabled=true"}).precision.loss_scale == LossScale());
  const Settings floorless = settings_of(fp16, {"fp16.min_loss_scale=0"});
  CHECK(floorless.config().precision.loss_scale.minimum == 1);
  CHECK_CONTAINS(joined(floorless.warnings()), "Using 1");
  CHECK_CONTAINS(error_of(fp16, {"fp16.min_loss_scale=1e10"}), "above the first scale");
}

TEST_CASE(
    "a named optimizer or scheduler keeps DeepSpeed's defaults, and takes the recipe's only for \"auto\"") {
  CHECK(config_of("{}", {"optimizer.type=AdamW"}).optimizer == Optimizer{.lr = 1e-3});
  CHECK(config_of("{}", {"optimizer.type=AdamW", "optimizer.params.lr=auto"}).optimizer ==
        Optimizer{.lr = 3e-5});
  CHECK(config_of("{}", {"optimizer.params.lr=0.5"}).optimizer == Optimizer{.lr = 0.5, .weight_decay = 0.01});
  CHECK(config_of("{}", {"optimizer=auto"}).optimizer == Optimizer{.lr = 3e-5, .weight_decay = 0.01});
  CHECK(launched({"scheduler.type=WarmupDecayLR"}, 240).schedule ==
        Schedule{Schedule::Type::kWarmupDecay, 0, 3e-5, true, 1000, 20});
  CHECK(launched({"scheduler.type=WarmupLR", "scheduler.params.warmup_num_steps=auto"}, 240).schedule ==
        Schedule{Schedule::Type::kWarmup, 0, 3e-5, true, 2, 0});
  CHECK(launched({"scheduler.params.warmup_num_steps=0"}, 240).schedule.warmup_steps == 0);
}

TEST_CASE("a parameter of another optimizer or scheduler is an error") {
  CHECK_CONTAINS(error_of("{}", {"optimizer.params.momentum=0.9"}),
                 "belongs to SGD and Muon, not to optimizer.type \"AdamW\"");
  CHECK_CONTAINS(error_of("{}", {"scheduler.type=WarmupLR", "scheduler.params.total_num_steps=9"}),
                 "belongs to WarmupDecayLR");
  CHECK_CONTAINS(error_of("{}", {"optimizer.type=SGD", "optimizer.params.nesterov=true"}),
                 "needs a momentum");
}

TEST_CASE("a shadowed value and a schedule that does not fit the run draw warnings") {
  const auto warnings = [](const Texts& overrides) {
    Settings settings = settings_of("{}", overrides);
    settings.add({.training_samples = 240});
    return joined(settings.warnings());
  };
  CHECK_CONTAINS(warnings({"optimizer.params.lr=1", "scheduler.params.warmup_max_lr=2"}), "shadows it");
  CHECK(warnings({"optimizer.params.lr=2", "scheduler.params.warmup_max_lr=2"}).empty());
  CHECK_CONTAINS(warnings({"optimizer.params.adam_w_mode=false"}), "use the type Adam");
  CHECK_CONTAINS(warnings({"scheduler.type=WarmupLR"}), "never reaches its peak");
  CHECK_CONTAINS(warnings({"scheduler.params.total_num_steps=19"}), "ends at a rate of 0");
}

TEST_CASE("the run's length is whole steps of each epoch, unless max_steps gives it") {
  CHECK(launched({}, 25).train.steps == 4);
  CHECK(launched({"train.epochs=0.1"}, 30L * 24).train.steps == 3);
  CHECK(launched({"train.epochs=1.1"}, 50L * 24).train.steps == 55);
  CHECK(launched({"train.epochs=1e-9"}, 1).train.steps == 1);
  CHECK(launched({"train.epochs=3", "train.max_steps=7"}, 1000).train.steps == 7);
  CHECK(config_of("{}", {"train.max_steps=50"}).schedule.warmup_steps == 5);
  CHECK(launched({"model.name=bert-tiny", "model.task=mlm"}, 24).train.steps == 70);
  CHECK(launched({"model.name=bert-tiny", "model.task=mlm", "train.epochs=3"}, 24).train.steps == 3);
}

TEST_CASE("evaluation data is assumed only for the recipe's training data or the synthetic task") {
  CHECK(config_of("{}", {"data.train=mine.json"}).data.eval.empty());
  CHECK(config_of("{}", {"data.eval=false"}).data.eval.empty());
  CHECK(config_of("{}", {"data.eval_fraction=0.1"}).data.eval.empty());
  CHECK(config_of("{}", {"data.train=synthetic", "data.eval_fraction=0.1"}).data.eval.empty());
  CHECK(config_of("{}", {"data.train=synthetic"}).data.eval == Texts{"synthetic"});
  CHECK(config_of("{}", {"data.train=synthetic", "data.eval=false"}).data.eval.empty());
  CHECK_CONTAINS(error_of("{}", {R"(data.train=["a", "synthetic"])"}), "cannot be mixed");
}

TEST_CASE("the tokenizer is the user's, else the weights', else the synthetic task's or the recipe's") {
  const auto tokenizer = [](const Texts& overrides) {
    return config_of(R"({"model": {"name": "bert-tiny"}})", overrides).data.tokenizer.value_or("none");
  };
  CHECK(tokenizer({}) == "hub/uncased");
  CHECK(tokenizer({"model.pretrained=mine"}) == "mine");
  CHECK(tokenizer({"model.pretrained=mine", "data.tokenizer=words"}) == "words");
  CHECK(tokenizer({"data.train=synthetic"}) == "none");
  CHECK(tokenizer({"data.train=synthetic", "model.pretrained=mine"}) == "mine");
  CHECK(tokenizer({"data.train=synthetic", "data.eval=dev.json"}) == "hub/uncased");
}

TEST_CASE("the recipe's lengths shrink to fit, and the user's are refused") {
  const auto small =
      config_of("{}", {"model.max_positions=32"}).data.options.as<data::SquadOptions>().windows;
  CHECK(small.max_length == 32);
  CHECK(small.max_query_length == 16);
  CHECK_CONTAINS(error_of("{}", {"data.max_length=513"}), "Use 512 or less");
  CHECK_NOTHROW(settings_of("{}", {"data.max_length=32", "data.max_query_length=28"}));
  CHECK_CONTAINS(error_of("{}", {"data.max_length=32", "data.max_query_length=29"}), "Use 28 or less");
}

TEST_CASE("widths that the kernels cannot take are refused") {
  CHECK_CONTAINS(error_of("{}", {"model.hidden=100"}), "multiple of 8, such as 104");
  CHECK_CONTAINS(error_of("{}", {"model.ffn=100"}), "model.ffn is 100");
  for (const std::string heads : {"1", "5", "64"}) {
    CHECK_CONTAINS(error_of("{}", {"model.hidden=256", "model.heads=" + heads}),
                   "Use 2, 4, 8, 16 or 32 heads");
  }
}

TEST_CASE("plain bert takes its sizes from the weights, and keeps its folder") {
  CHECK_CONTAINS(error_of("{}", {"model.name=bert", "model.layers=2"}),
                 "Set model.pretrained, or give model.hidden");
  Settings settings = settings_of(kPlainBert);
  const Config& config = settings.config();
  const fs::path folder = config.train.output_dir;
  CHECK(transformer_of(config).hidden == 0);
  CHECK_CONTAINS(settings.origin_of("model.hidden"), "resolved at launch");

  Shape sizes = kSmallWeights;
  sizes.pre_layer_norm = true;
  add_weights(settings, sizes, "small/config.json");
  settings.add({.training_samples = 100});
  CHECK(transformer_of(config) == models::TransformerOptions{6, 384, 12, 1536, 96, true, 0.1});
  CHECK(config.data.options.as<data::SquadOptions>().windows.max_length == 96);
  CHECK(config.train.output_dir == folder);
  CHECK(settings.origin_of("model.hidden") == "small/config.json");
  CHECK(!test::contains(settings.to_json(), "layers\": \"auto"));
}

TEST_CASE("weights that contradict the config, or cannot be trained, are refused") {
  const auto refusal = [](const Texts& overrides, const Shape& sizes) {
    Settings settings = settings_of(kPlainBert, overrides);
    return test::input_error_of([&] { add_weights(settings, sizes, "small/config.json"); });
  };
  const std::string preset = refusal({"model.name=bert-large"}, kSmallWeights);
  CHECK_CONTAINS(preset, "small/config.json: the weights have layers 6, hidden 384");
  CHECK_CONTAINS(preset, "set model.name to \"bert\"");
  CHECK_CONTAINS(preset, "set model.pretrained to false");
  CHECK_CONTAINS(refusal({"model.pre_layer_norm=true"}, kSmallWeights), "model.pre_layer_norm true (--set)");
  CHECK_CONTAINS(refusal({"data.max_length=128"}, kSmallWeights),
                 "model.max_positions 96 (small/config.json)");
  CHECK_CONTAINS(refusal({}, {4, 312, 12, 1200, 512}), "model.heads is 12");
  CHECK_CONTAINS(refusal({}, {4, 384, 0, 1200, 512}), "model.heads is 0");
}

TEST_CASE("the resolved config runs as it stands, before and after launch") {
  const std::vector<Texts> cases = {
      {},
      {"fp16.enabled=auto", "zero_optimization.stage=2", "gradient_accumulation_steps=3", "train.epochs=0.3"},
      {"optimizer.type=SGD", "optimizer.params.lr=0.30000000000000004", "scheduler.type=Constant",
       "data.train=a"},
      {"zero_optimization.stage=1", "data_types.param_dtype=fp32", "train.max_steps=9",
       "data.max_examples=5"},
      {R"(data.train=["$${a}", "$$${b", "c\"\\\n中$"])", "model.freeze=x", "debug.overflow_steps=[3, 4]"},
      {"model.name=bert-tiny", "model.pretrained=false", "data.train=synthetic",
       "train_micro_batch_size_per_gpu=5"},
  };
  for (const Texts& overrides : cases) {
    CAPTURE(joined(overrides));
    Settings original = settings_of(kPlainBert, overrides, 2);
    Settings early_copy = settings_of(original.to_json(), {}, 2, /*strict=*/true);
    CHECK(early_copy.config() == original.config());
    for (Settings* settings : {&original, &early_copy}) {
      if (settings->config().model.pretrained) add_weights(*settings, kSmallWeights, "config.json");
      settings->add({.training_samples = 1000});
    }
    CHECK(early_copy.config() == original.config());
    const Settings late_copy = settings_of(original.to_json(), {}, 2, /*strict=*/true);
    CHECK(late_copy.config() == original.config());
    CHECK(late_copy.warnings().empty());
  }
}

TEST_CASE("check shows each value with its origin, and the other keys by class") {
  const std::string shown = settings_of(R"({"gradient_clipping": "auto", "colour": 1,
      "zero_optimization": {"reduce_bucket_size": 5e8, "zero_quantized_weights": false}})")
                                .describe();
  CHECK_CONTAINS(shown, "default, for \"auto\" at ");
  CHECK_CONTAINS(shown, "the bert-large recipe\n");
  CHECK_CONTAINS(shown, "resolved at launch: 10% of the run\n");
  CHECK_CONTAINS(shown, "No effect here: zero_optimization.reduce_bucket_size\n");
  CHECK_CONTAINS(shown, "Unsupported, but switched off: zero_optimization.zero_quantized_weights\n");
  CHECK_CONTAINS(shown, "Unknown, and ignored: colour\n");
}

TEST_CASE("the data cache follows XDG_CACHE_HOME, else HOME") {
  setenv("HOME", "/home/someone", 1);
  setenv("XDG_CACHE_HOME", "/fast", 1);
  CHECK(config_of("{}").data.cache_dir == "/fast/dstrain/data");
  unsetenv("XDG_CACHE_HOME");
  CHECK(config_of("{}").data.cache_dir == "/home/someone/.cache/dstrain/data");
}

}  // namespace
}  // namespace dstrain::config
