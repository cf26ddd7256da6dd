#include "config/key_table.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <random>
#include <set>

#include "base/error.h"
#include "config/fixture.h"

namespace dstrain::config {
namespace {

using Class = Key::Class;

std::string section_of(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

std::string name_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

/// A config with `members` inside the section at a dotted path.
std::string inside(const std::string& section, const std::string& members) {
  const std::string object = "{" + members + "}";
  return section.empty() ? object : inside(section_of(section), '"' + name_of(section) + "\": " + object);
}

/// What the user is told about an unknown key. Sections in which DeepSpeed or dstrain refuses one must fail.
std::string complaint_about(const std::string& section, const std::string& name) {
  static const std::set<std::string> kLenient = {"",           "aio",           "activation_checkpointing",
                                                 "checkpoint", "data_types",    "flops_profiler",
                                                 "matrix",     "optimizer",     "scheduler",
                                                 "amp",        "torch_autocast"};
  const std::string text = inside(section, '"' + name + "\": 1");
  if (!kLenient.contains(section)) return error_of(text);
  CHECK_CONTAINS(error_of(text, {}, 1, /*strict=*/true), name + " is 1, but there is no such key");
  return joined(settings_of(text).warnings());
}

/// A value that the key's rule takes, and that is not its default.
std::string switched_on(const Key& key) {
  if (key.rule.type == Rule::Type::kFlag) return key.fallback.flag ? "false" : "true";
  if (key.rule.type == Rule::Type::kBlock) return R"({"enabled": true})";
  if (key.rule.type == Rule::Type::kChoice) return key.rule.choices.back();
  if (key.rule.type == Rule::Type::kDType) return "fp16";
  return key.rule.max == 1 ? "0.25" : "2";
}

/// For a parameter of an optimizer or a scheduler, the override that picks a type that has it.
std::vector<std::string> owner_of(const Key& key, std::size_t type = 0) {
  if (key.types.empty()) return {};
  return {section_of(section_of(key.path)) + ".type=" + key.types[type]};
}

std::vector<std::string> with(std::vector<std::string> overrides, const std::string& more) {
  overrides.push_back(more);
  return overrides;
}

/// Whether training is the same whatever the key's value, as long as its section is not enabled.
bool is_harmless(const Key& key) {
  static const std::set<std::string> kSections = {"tensorboard",    "csv_monitor", "comms_logger",
                                                  "flops_profiler", "amp",         "torch_autocast"};
  return kSections.contains(section_of(key.path)) && name_of(key.path) != "enabled";
}

TEST_CASE("the table has each key once, described") {
  std::set<std::string> paths;
  for (const Key& key : test_catalog().keys().all()) {
    CAPTURE(key.path);
    CHECK(paths.insert(key.path).second);
    CHECK(!key.help.empty());
    CHECK(test_catalog().keys().names_in(key.path).empty());
  }
}

TEST_CASE("every key and section with one letter changed draws its place and the right spelling") {
  std::set<std::string> paths;
  for (const Key& key : test_catalog().keys().all()) {
    for (std::string path = key.path; !path.empty(); path = section_of(path)) paths.insert(path);
  }
  for (const std::string& path : paths) {
    std::string name = name_of(path);
    name[name.size() / 3] = 'q' == name[name.size() / 3] ? 'j' : 'q';
    const std::string complaint = complaint_about(section_of(path), name);
    CHECK_CONTAINS(complaint, "ds.json:1: " + path.substr(0, path.size() - name.size()) + name + " is ");
    CHECK_CONTAINS(complaint, "Did you mean " + path + "?");
  }
}

TEST_CASE("every key in the wrong section is pointed to its own") {
  for (const Key& key : test_catalog().keys().all()) {
    const std::string name = name_of(key.path);
    for (const std::string section : {"", "train"}) {
      const std::vector<std::string> at_home = test_catalog().keys().names_in(section);
      if (std::ranges::find(at_home, name) != at_home.end()) continue;
      const std::string complaint = complaint_about(section, name);
      CHECK_CONTAINS(complaint, name + " is ");
      if (name == "enabled") continue;  // Too many sections have one for a guess to help.
      if (name == "steps") continue;    // Far more often meant as train.max_steps.
      CHECK_CONTAINS(complaint.substr(complaint.find("Did you mean")),
                     name == "max_grad_norm" ? "gradient_clipping" : key.path);
    }
  }
}

TEST_CASE("every key given twice is an error with both lines") {
  for (const Key& key : test_catalog().keys().all()) {
    const std::string member = '"' + name_of(key.path) + "\": null";
    const std::string error = error_of(inside(section_of(key.path), fmt::format("{0},\n{0}", member)));
    CHECK_CONTAINS(error, "ds.json:2: " + key.path + " is given twice");
    CHECK_CONTAINS(error, "ds.json:1. Remove one");
  }
}

struct Trial {
  std::string value;
  std::vector<std::string> setting;
};

/// A value that is not the key's default, and the overrides under which it matters.
Trial trial_of(const Key& key, std::size_t type) {
  const std::vector<std::string> fp16 = {"fp16.enabled=true"};
  const std::vector<std::string> nvme = {
      "zero_optimization.offload_optimizer.device=nvme", "zero_optimization.offload_optimizer.nvme_path=a",
      "zero_optimization.offload_param.device=nvme", "zero_optimization.offload_param.nvme_path=b"};
  const std::vector<std::string> texts = {"model.name=bert-base", "model.task=text-classify",
                                          "data.train=rows.csv"};
  const std::vector<std::string> words = {"model.name=bert-base", "model.task=token-classify",
                                          "data.train=rows.csv"};
  const std::vector<std::string> images = {"model.name=resnet20"};
  const std::map<std::string, Trial> special = {
      {"model.name", {"bert-base"}},
      {"model.task", {"mlm"}},
      {"model.moe.every", {"3"}},
      {"model.moe.top2_2nd_expert_sampling", {"false", {"model.moe.k=2"}}},
      {"data.mask_probability", {"0.5", {"model.task=mlm"}}},
      {"data.columns.text", {"body", {"model.task=mlm"}}},
      {"data.columns.text_pair", {"body", texts}},
      {"data.columns.label", {"kind", texts}},
      {"data.columns.tokens", {"parts", words}},
      {"data.columns.tags", {"kinds", words}},
      {"data.labels", {R"(["a", "b"])", images}},
      {"data.image_size", {"64", images}},
      {"data.random_crop", {"false", images}},
      {"data.random_flip", {"false", images}},
      {"data.chat_date", {"2025-01-01"}},
      {"model.layers", {"3"}},
      {"model.hidden", {"64"}},
      {"model.heads", {"4"}},
      {"model.ffn", {"64"}},
      {"model.max_positions", {"400"}},
      {"data.max_length", {"200"}},
      {"train.epochs", {"0.5"}},
      {"data_types.param_dtype", {"fp16", {"fp16.enabled=auto", "bf16.enabled=auto"}}},
      {"fp16.loss_scale", {"2", fp16}},
      {"fp16.initial_scale_power", {"2", fp16}},
      {"fp16.loss_scale_window", {"2", fp16}},
      {"fp16.hysteresis", {"3", fp16}},
      {"fp16.consecutive_hysteresis", {"true", fp16}},
      {"fp16.min_loss_scale", {"2", fp16}},
      {"zero_optimization.sub_group_size", {"4096", nvme}},
      {"zero_optimization.offload_optimizer.device", {"cpu"}},
      {"zero_optimization.offload_optimizer.nvme_path", {"c", nvme}},
      {"zero_optimization.offload_param.device", {"cpu"}},
      {"zero_optimization.offload_param.nvme_path", {"c", nvme}},
      {"optimizer.params.betas", {"[0.5, 0.6]"}},
      {"optimizer.params.nesterov", {"true", {"optimizer.params.momentum=0.9"}}},
      {"optimizer.params.min_coeff", {"0.5"}},
      {"scheduler.params.warmup_num_steps", {"3"}},
      {"scheduler.params.decay_lr_rate", {"2", {"scheduler.params.decay_step_size=5"}}},
      {"scheduler.params.decay_mom_rate", {"2", {"scheduler.params.decay_step_size=5"}}},
      {"amp.opt_level", {"O0", {"amp.enabled=true"}}},
      {"amp.loss_scale", {"2", {"amp.enabled=true"}}},
      {"torch_autocast.dtype", {"torch.bfloat16", {"torch_autocast.enabled=true"}}},
      {"comms_logger.prof_ops", {"all_gather", {"comms_logger.prof_all=false"}}},
      {"train.diloco.delay", {"3"}},
      {"train.keep_last", {"3"}},
      {"train.best_metric", {"exact_match", {"train.eval_every=5"}}},
      {"train.patience", {"3", {"train.eval_every=5"}}},
      {"scheduler.type", {"WarmupLR"}},
  };
  const std::set<std::string> monitors = {"tensorboard", "csv_monitor", "comms_logger", "flops_profiler"};
  const std::string section = section_of(key.path);
  Trial trial = special.contains(key.path) ? special.at(key.path) : Trial{switched_on(key)};
  std::vector<std::string> setting = owner_of(key, type);
  setting.insert(setting.end(), trial.setting.begin(), trial.setting.end());
  if (key.path == "train_batch_size") trial.value = "48";
  if (key.path == "train_micro_batch_size_per_gpu") setting = {"train_batch_size=24"};
  if (key.path == "optimizer.params.bias_correction" && type > 2) trial.value = "true";
  const std::set<std::string> of_chats = {"data.columns.messages", "data.columns.prompt",
                                          "data.columns.completion"};
  if (of_chats.contains(key.path) || key.path.starts_with("data.chat_"))
    setting.insert(setting.end(), {"model.name=gpt2", "model.task=chat", "data.train=chats.jsonl"});
  if (section == "train.diloco") setting.emplace_back("train.diloco.workers=4");
  if (section == "model.moe") setting.emplace_back("model.name=moe-gpt");
  if (monitors.contains(section) && name_of(key.path) != "enabled")
    setting.push_back(section + ".enabled=true");
  if (key.path.starts_with("zero_optimization."))
    setting.insert(setting.end(), {"fp16.enabled=true", "zero_optimization.stage=3"});
  return {trial.value, setting};
}

TEST_CASE("every honoured key changes the config, and the run's folder if it defines the experiment") {
  const auto launch = [](const std::vector<std::string>& overrides) {
    Settings settings = settings_of(R"({"model": {"name": "bert-tiny"}})", overrides, 4);
    settings.add({.training_samples = 2400});
    return settings.config();
  };
  // These take the parameter, as in DeepSpeed, and are listed as having no use for it.
  const std::set<std::string> idle = {"AdamW adam_w_mode", "Muon torch_adam", "OneBitAdam eps_inside_sqrt",
                                      "ZeroOneAdam eps_inside_sqrt", "OneBitLamb eps_inside_sqrt"};
  const auto try_out = [&](const Key& key, std::size_t type) {
    const std::string section = section_of(key.path);
    const Trial trial = trial_of(key, type);
    CAPTURE(joined(trial.setting));
    const Config before = launch(trial.setting);
    Config after = launch(with(trial.setting, key.path + "=" + trial.value));
    if (!key.types.empty() && idle.contains(key.types[type] + " " + name_of(key.path))) {
      CHECK(after == before);
      return;
    }
    const bool moves_folder = key.defines_experiment || key.path == "train.output_dir" ||
                              key.path == "train.epochs" || key.path == "train.max_steps" ||
                              key.path == "optimizer.params.torch_adam" || section == "amp" ||
                              section == "torch_autocast";
    CHECK((after.train.output_dir != before.train.output_dir) == moves_folder);
    if (key.path != "train.output_dir") after.train.output_dir = before.train.output_dir;
    CHECK(after != before);
  };
  for (const Key& key : test_catalog().keys().all()) {
    // These only state a fact, and have tests of their own. The matrix section is for `dstrain matrix`.
    const bool states_fact =
        key.path == "model.dtype" || key.path == "data.dtype" || key.path == "train.resolved_for_ranks";
    if (key.key_class != Class::kHonoured || states_fact || section_of(key.path) == "matrix") continue;
    CAPTURE(key.path);
    for (std::size_t type = 0; type < std::max<std::size_t>(1, key.types.size()); ++type) try_out(key, type);
  }
}

TEST_CASE("every key with no effect leaves the config alone and is listed") {
  for (const Key& key : test_catalog().keys().all()) {
    const bool is_idle = key.key_class == Class::kNoEffect || key.key_class == Class::kNoOutput;
    if (!is_idle && section_of(key.path) != "matrix") continue;
    if (key.path == "extends" || key.path == "bfloat16" || key.path == "fp32_allreduce")
      continue;  // see layers
    CAPTURE(key.path);
    const Settings settings =
        settings_of("{}", with(owner_of(key), key.path + "=" + switched_on(key)), 1, /*strict=*/true);
    CHECK(settings.config() == config_of("{}", owner_of(key)));
    CHECK(settings.notes().back() == "no effect here: " + key.path);
    CHECK(test::contains(joined(settings.warnings()), "does not write") ==
          (key.key_class == Class::kNoOutput));
  }
}

TEST_CASE("every parameter is refused under every type that lacks it") {
  for (const Key& key : test_catalog().keys().all()) {
    if (key.types.empty()) continue;
    const std::string type_key = section_of(section_of(key.path)) + ".type";
    const std::string value = key.rule.count == Rule::Count::kTwo ? "[0.5, 0.5]" : switched_on(key);
    for (const std::string& type : test_catalog().keys().find(type_key)->rule.choices) {
      if (std::ranges::find(key.types, type) != key.types.end()) continue;
      CHECK_CONTAINS(error_of("{}", {fmt::format("{}={}", type_key, type), key.path + "=" + value}),
                     "but it belongs to " + key.types.front());
    }
  }
}

TEST_CASE("an honoured key that this config does not use is listed as having no effect") {
  const Settings settings =
      settings_of(R"({"fp16": {"hysteresis": 3}, "train": {"epochs": 1, "max_steps": 5}})");
  CHECK(settings.notes().back() == "no effect here: train.epochs, fp16.hysteresis");
}

TEST_CASE("every unsupported key is an error when on and accepted when off") {
  for (const Key& key : test_catalog().keys().all()) {
    for (const std::string& value : key.unsupported_values) {
      CHECK_CONTAINS(error_of(R"({"amp": {"enabled": true}})", {key.path + "=" + value}),
                     "which dstrain does not support");
    }
    if (key.key_class != Class::kUnsupported) continue;
    CHECK_CONTAINS(error_of("{}", with(owner_of(key), key.path + "=" + switched_on(key))),
                   "--set: " + key.path + " is ");
    const std::string off =
        key.rule.type == Rule::Type::kBlock ? R"({"enabled": false, "x": 1})" : to_line(key.fallback);
    CHECK(config_of("{}", with(owner_of(key), key.path + "=" + off)) == config_of("{}", owner_of(key)));
  }
  CHECK_CONTAINS(error_of(R"({"sparse_attention": {"mode": "fixed"}})"), "does not support sparse attention");
  CHECK_CONTAINS(error_of(R"({"compression_training": {"a": {"enabled": false}, "b": {"enabled": true}}})"),
                 "does not support");
}

TEST_CASE("every key takes \"auto\", and refuses a value of another type") {
  const Config plain = config_of("{}");
  for (const Key& key : test_catalog().keys().all()) {
    if (key.path == "extends" || key.path == "bfloat16") continue;
    CAPTURE(key.path);
    const std::string section = section_of(key.path);
    const bool turns_on = section == "model.lora" || section == "train.diloco";  // The section itself does.
    const Config expected = turns_on ? config_of("{}", {section + "={}"}) : plain;
    if (name_of(key.path) != "enabled") CHECK(config_of("{}", {key.path + "=auto"}) == expected);
    if (key.rule.type == Rule::Type::kAny) continue;
    const std::string wrong = key.path + "=[[]]";
    if (!is_harmless(key)) {
      CHECK_CONTAINS(error_of("{}", {wrong}), key.path + " is [[]], but it must be ");
      continue;
    }
    const Settings lenient = settings_of("{}", {wrong});
    CHECK_CONTAINS(joined(lenient.warnings()), key.path + " is [[]], and is ignored, because it must be ");
    CHECK(lenient.config() == plain);
  }
}

TEST_CASE(
    "every parameter takes \"auto\" under every type that has it, and nothing is left open after launch") {
  for (const std::string section : {"optimizer", "scheduler"}) {
    for (const std::string& type : test_catalog().keys().find(section + ".type")->rule.choices) {
      CAPTURE(type);
      std::vector<std::string> overrides = {"model.name=bert-tiny", fmt::format("{}.type={}", section, type)};
      for (const Key& key : test_catalog().keys().all()) {
        if (key.path.starts_with(section + ".params.")) overrides.push_back(key.path + "=auto");
      }
      Settings settings = settings_of("{}", overrides);
      settings.add({.training_samples = 2400});
      CHECK(!test::contains(settings.describe(), "resolved at launch"));
      CHECK(config_of(settings.to_saved_json()) == settings.config());
    }
  }
}

/// A few overrides of neighbouring honoured keys, which are the ones that have rules between them.
std::vector<std::string> random_overrides(std::mt19937_64& random) {
  const auto any_of = [&](const auto& items) { return items[random() % items.size()]; };
  std::vector<std::string> overrides = {"model.name=bert-tiny"};
  for (const std::string type : {"optimizer.type", "scheduler.type"}) {
    if (random() % 3 != 0)
      overrides.push_back(type + "=" + any_of(test_catalog().keys().find(type)->rule.choices));
  }
  const std::span<const Key> nearby =
      test_catalog().keys().all().subspan(random() % (test_catalog().keys().all().size() - 25), 25);
  for (int count = 0; count < 6; ++count) {
    const Key key = any_of(nearby);
    const auto is_chosen = [&](const std::string& type) {
      return test::contains(joined(overrides), "=" + type + "\n");
    };
    if (key.key_class != Class::kHonoured ||
        (!key.types.empty() && std::ranges::none_of(key.types, is_chosen)))
      continue;
    std::vector<std::string> values = {switched_on(key), "auto", to_line(key.fallback)};
    if (key.rule.min == 0 && !key.rule.excludes_min) values.emplace_back("0");
    values.insert(values.end(), key.rule.choices.begin(), key.rule.choices.end());
    overrides.push_back(key.path + "=" + any_of(values));
  }
  return overrides;
}

TEST_CASE("any config that is accepted is saved as one that means the same, and continues its own run") {
  std::mt19937_64 random(3);
  const test::ScratchFolder folder;
  const fs::path saved = folder.path() / "config.resolved.json";
  const auto launch = [](const std::string& text, const std::vector<std::string>& overrides) {
    Settings settings = settings_of(text, overrides, 2, /*strict=*/true);
    settings.add({.training_samples = 1000});
    return settings;
  };
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    const std::vector<std::string> overrides = random_overrides(random);
    CAPTURE(joined(overrides));
    std::optional<Settings> first;
    try {
      first.emplace(launch("{}", overrides));
    } catch (const InputError&) {
      continue;
    }
    ++accepted;
    std::ofstream(saved) << first->to_saved_json();
    const Config before = first->config();
    const Settings again = launch(first->to_saved_json(),
                                  {before.train.overwrite ? "train.resume=overwrite" : "train.resume=auto"});
    CHECK(again.config() == before);
    CHECK(joined(again.differences_from(saved)) == "");
    first->add({.earlier_config = saved});
    CHECK(first->config() == before);
    CHECK(joined(first->differences_from(saved)) == "");
  }
  CHECK(accepted > 500);
}

TEST_CASE("values are coerced as in DeepSpeed's strict sections, within their ranges") {
  const Config config =
      config_of(R"({"train_batch_size": "5.0", "steps_per_print": 2e16, "gradient_clipping": "1e-3",
      "fp16": {"enabled": "yes"}, "train": {"deterministic": 1, "seed": 9223372036854775807, "device": "CPU"},
      "communication_data_type": "BFloat16"})");
  CHECK(config.batch.global == 5);
  CHECK(config.steps_per_print == 20'000'000'000'000'000);
  CHECK(config.gradient_clipping == 1e-3);
  CHECK(config.precision.parameters == DType::kFloat16);
  CHECK(config.precision.communication == DType::kBFloat16);
  CHECK(config.train.deterministic);
  CHECK(config.train.seed == 9223372036854775807U);
  CHECK(config.train.device == Train::Device::kCpu);
  for (const std::string bad :
       {"train_batch_size=2.5", "train_batch_size=0", "train_batch_size=true",
        "train.seed=9223372036854775808", "gradient_clipping=nan", "gradient_clipping=inf",
        "gradient_clipping=-1", "fp16.initial_scale_power=101", "fp16.enabled=2", "model.dropout=1",
        "model.pretrained=true", "optimizer.params.eps=0", "optimizer.params.betas=[0.9]", "data.train=[]",
        "train.output_dir=", "fp16=true"}) {
    CHECK_CONTAINS(error_of("{}", {bad}), bad.substr(0, bad.find('=')) + " is ");
  }
}

TEST_CASE("configs from other projects save memory as they ask, and resolve to a config that means the same" *
          doctest::skip(!test::real_data())) {
  using enum Offload::Device;
  struct Memory {
    int stage = 0;
    Offload::Device optimizer = kNone;
    Offload::Device parameters = kNone;
    bool recomputes = false;

    bool operator==(const Memory&) const = default;
  };
  // The other files that resolve keep everything on the device, below stage 3.
  const std::map<std::string, Memory> saves_memory = {
      {"Xirider__finetune-gpt2xl__ds_config_gptneo", {2, kCpu}},
      {"aqlaboratory__openfold__deepspeed_config", {2, kCpu, kNone, true}},
      {"axolotl-ai-cloud__axolotl__ds_config", {3, kCpu, kCpu}},
      {"axolotl-ai-cloud__axolotl__zero3_bf16_cpuoffload_all", {3, kCpu, kCpu}},
      {"databrickslabs__dolly__a100_config", {3}},
      {"deepspeedai__DeepSpeedExamples__ds_zero_stage_3_config_release", {3, kCpu, kCpu}},
      {"deepspeedai__DeepSpeed__ds_config_func_bs8_zero2_offload", {2, kCpu, kNone, true}},
      {"hiyouga__LLaMA-Factory__ds_z2_offload_config", {2, kCpu}},
      {"hiyouga__LLaMA-Factory__ds_z3_config", {3}},
      {"hiyouga__LLaMA-Factory__ds_z3_fp8_config", {3, kCpu}},
      {"huggingface__accelerate__ds_config_zero3", {3, kCpu, kCpu}},
      {"huggingface__transformers__ds_config_zero2", {2, kCpu}},
      {"huggingface__transformers__ds_config_zero3", {3, kCpu, kCpu}},
      {"lm-sys__FastChat__deepspeed_config_s2", {2, kCpu}},
  };
  const fs::path folder = test::real_data().value_or("") / "../configs";
  int count = 0;
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() != ".json") continue;
    const std::string name = file.path().stem();
    CAPTURE(name);
    std::optional<Settings> loaded;
    try {
      loaded.emplace(Request{.files = {file.path()}}, test_catalog());
    } catch (const InputError&) {
      continue;  // test_sample_configs.py says which, and why.
    }
    ++count;
    const Settings& settings = *loaded;
    const Config& config = settings.config();
    CHECK(config_of(settings.to_json(), {}, std::nullopt) == config);
    CHECK(Memory{config.zero.stage, config.zero.optimizer.device, config.zero.parameters.device,
                 config.recomputes} ==
          (saves_memory.contains(name) ? saves_memory.at(name) : Memory{std::min(config.zero.stage, 2)}));
  }
  CHECK(count == 39);

  const auto on_eight_ranks = [](const fs::path& file) {
    return Settings({.files = {file}, .ranks = 8, .strict = true}, test_catalog()).config();
  };
  CHECK(on_eight_ranks(folder / "deepspeedai__DeepSpeedExamples__deepspeed_bsz24_config.json") ==
        on_eight_ranks("configs/deepspeed_bsz24_config.json"));
}

}  // namespace
}  // namespace dstrain::config
