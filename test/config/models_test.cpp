#include "config/fixture.h"
#include "models/heads.h"
#include "models/image_input.h"

/// What the config means for each family of models, and for experts.
namespace dstrain::config {
namespace {

using Texts = std::vector<std::string>;

constexpr const char* kMlm = R"({"model": {"name": "bert-tiny", "task": "mlm"}})";
constexpr const char* kGpt2 = R"({"model": {"name": "gpt2"}})";
constexpr const char* kMoeGpt = R"({"model": {"name": "moe-gpt"}})";
constexpr const char* kPlainGpt = R"({"model": {"name": "gpt", "pretrained": "small"}})";
constexpr const char* kResNet = R"({"model": {"name": "resnet20"}})";

constexpr Shape kDenseWeights{6, 384, 12, 1024, 96, true};
constexpr Moe kSavedMoe{.num_experts = 4,
                        .k = 2,
                        .every = 3,
                        .eval_capacity_factor = 1.5,
                        .min_capacity = 9,
                        .use_residual = true};

Shape weights_with(const Moe& moe) {
  Shape sizes = kDenseWeights;
  sizes.moe = moe;
  return sizes;
}

Texts moe_keys(Texts overrides) {
  for (std::string& text : overrides) text.insert(0, "model.moe.");
  return overrides;
}

/// The keys that are listed as having no effect.
std::string idle_keys(const Settings& settings) {
  const std::string title = "no effect here: ";
  const std::string last = settings.notes().back();
  return last.starts_with(title) ? last.substr(title.size()) : "";
}

Settings adopted(const std::string& text, const Texts& overrides, const Shape& sizes) {
  Settings settings = settings_of(text, overrides, 4);
  add_weights(settings, sizes, "small/config.json");
  return settings;
}

std::string refusal_of(const std::string& text, const Texts& overrides, const Shape& sizes) {
  return test::input_error_of([&] { adopted(text, overrides, sizes); });
}

TEST_CASE("the folders that version 0.1.0 named are still known") {
  const auto named = [](const Settings& settings) {
    return settings.default_folder(settings.fingerprints().first_release_folder);
  };
  CHECK(named(settings_of("{}")) == "runs/bert-large-squad-739217ae");
  CHECK(named(settings_of("{}", {"model.name=bert", "model.pretrained=small"})) ==
        "runs/bert-squad-010b6cd9");
}

TEST_CASE("the data keys of another task have no effect") {
  const Texts keys = {"data.doc_stride=7", "data.max_query_length=500", "data.max_answer_length=7",
                      "data.mask_probability=0.4"};
  const std::string windows = "data.doc_stride, data.max_query_length, data.max_answer_length";
  CHECK(idle_keys(settings_of("{}", {keys.back()})) == "data.mask_probability");
  CHECK(config_of("{}", {keys.back()}) == config_of("{}"));
  CHECK(idle_keys(settings_of(kMlm, keys)) == windows);
  CHECK(idle_keys(settings_of(kGpt2, keys)) == windows + ", data.mask_probability");
  CHECK(config_of(kGpt2, keys) == config_of(kGpt2));
}

TEST_CASE("mlm masks 15% of the tokens, or any share above 0") {
  CHECK(settings_of(kMlm).value_of("data.mask_probability")->number == 0.15);
  CHECK(settings_of(kMlm, {"data.mask_probability=1"}).value_of("data.mask_probability")->number == 1);
  CHECK(config_of(kMlm, {"data.mask_probability=1"}).data != config_of(kMlm).data);
  for (const std::string share : {"0", "15"}) {
    CHECK_CONTAINS(error_of(kMlm, {"data.mask_probability=" + share}), "above 0 and at most 1");
  }
}

TEST_CASE("a ResNet has no sizes, tokenizer or lengths") {
  const Settings settings = adopted(
      kResNet, {"model.pretrained=small", "model.dropout=0", "data.tokenizer=x", "data.max_length=9"}, {});
  const Model& model = settings.config().model;
  CHECK(model.options.as<models::ImageInput>().resize.side == 32);
  CHECK(model == Model{.name = "resnet20",
                       .task = "classify",
                       .head = models::heads::kImageClass,
                       .pretrained = "small",
                       .options = model.options,
                       .needs_weights_config = true});
  const Data& data = settings.config().data;
  CHECK(data == Data{.train = {"cifar10"}, .cache_dir = data.cache_dir, .options = data.options});
  CHECK(idle_keys(settings) == "model.dropout, data.tokenizer, data.max_length");
  for (const std::string key : {"layers", "hidden", "heads", "ffn", "max_positions"}) {
    CHECK_CONTAINS(error_of(kResNet, {"model." + key + "=64"}),
                   key + " is 64, but resnet20 has no such option");
  }
  CHECK_CONTAINS(error_of(kResNet, {"model.pre_layer_norm=false"}), "resnet20 has no such option");
  CHECK_CONTAINS(error_of(kResNet, {"model.dropout=0.1"}), "resnet20 has no such option");
}

TEST_CASE("a GPT has LayerNorm first, and an MLP four times its width unless told otherwise") {
  CHECK(transformer_of(config_of(kGpt2)) == models::TransformerOptions{12, 768, 12, 3072, 1024, true, 0.1});
  CHECK(transformer_of(config_of(kMoeGpt, {"model.hidden=96"})).ffn == 384);
  CHECK(transformer_of(config_of(kMoeGpt, {"model.ffn=64"})).ffn == 64);
  CHECK(transformer_of(adopted(kPlainGpt, {"model.hidden=384"}, kDenseWeights).config()).ffn == 1024);
  CHECK_CONTAINS(error_of(kGpt2, {"model.pre_layer_norm=false"}), "gpt2 always has its norm before");
  CHECK_CONTAINS(error_of(kPlainGpt, {"model.pretrained=false", "model.layers=2", "model.heads=2"}),
                 "give model.hidden and model.max_positions.");
  CHECK(error_of(kMoeGpt, {"model.hidden=99"}).starts_with("--set: model.hidden is 99"));
}

TEST_CASE("the keys of experts have DeepSpeed's defaults, on any GPT") {
  const Moe defaults{8, 1, 1, 2, 1, 1, 4, true, Moe::Noise::kNone, true, true, false, 0.01};
  CHECK(config_of(kMoeGpt).model.moe == defaults);
  CHECK(config_of(kGpt2, moe_keys({"num_experts=8"})).model.moe == defaults);
  CHECK(config_of(kGpt2).model.moe == Moe());
  CHECK(config_of(kMoeGpt,
                  moe_keys({"num_experts=6", "ep_size=2", "every=3", "capacity_factor=1.25",
                            "eval_capacity_factor=2", "min_capacity=0", "noisy_gate_policy=RSample",
                            "use_rts=false", "use_residual=true", "aux_loss_coef=0"}),
                  2)
            .model.moe == Moe{6, 2, 1, 3, 1.25, 2, 0, true, Moe::Noise::kRSample, false, true, true, 0});
  for (const std::string none : {"none", "None", "null"}) {
    CHECK(config_of(kMoeGpt, moe_keys({"noisy_gate_policy=" + none})) == config_of(kMoeGpt));
  }
}

TEST_CASE("the keys of experts are refused without experts, unless a count of 0 is given") {
  CHECK_CONTAINS(error_of(kGpt2, moe_keys({"k=2"})),
                 "k is 2, but the model has no experts. Set model.moe.num");
  for (const char* text : {"{}", kMlm, kResNet}) {
    CHECK_CONTAINS(error_of(text, moe_keys({"num_experts=4"})),
                   "has no such option. Remove it, or set model.name to a model that has, such as gpt2");
  }
  const Settings baseline = settings_of(kMoeGpt, moe_keys({"ep_size=8", "k=2", "num_experts=0"}));
  CHECK(baseline.config().model.moe == Moe());
  CHECK(idle_keys(baseline) == "model.moe.ep_size, model.moe.k");
  CHECK(config_of("{}", moe_keys({"num_experts=0", "k=2"})) == config_of("{}"));
}

TEST_CASE("counts and factors out of range are refused, each by itself") {
  for (const std::string bad : {"num_experts=1025", "num_experts=-1", "ep_size=0", "k=0", "k=9", "every=0",
                                "every=13", "capacity_factor=0", "eval_capacity_factor=0", "min_capacity=-1",
                                "aux_loss_coef=-1", "noisy_gate_policy=Gumbel"}) {
    CAPTURE(bad);
    const std::string error = error_of(kMoeGpt, moe_keys({"k=2", bad}));
    CHECK(error.starts_with("--set: model.moe." + bad.substr(0, bad.find('=')) + " is "));
  }
  CHECK_NOTHROW(settings_of(kMoeGpt, moe_keys({"num_experts=1024", "k=8", "every=12"})));
  CHECK_CONTAINS(error_of(kMoeGpt, moe_keys({"num_experts=2", "k=3"})),
                 "num_experts 2 (--set). Use 2 or less");
  CHECK_CONTAINS(error_of(kMoeGpt, {"model.layers=1"}), "so no layer has experts. Use 1 or less");
}

TEST_CASE("an ep_size that does not divide the experts or the ranks is refused with those that do") {
  CHECK(error_of(kMoeGpt, moe_keys({"ep_size=3"}), 12) ==
        "--set: model.moe.ep_size is 3, which does not divide model.moe.num_experts 8 (the moe-gpt recipe). "
        "Use 1, 2 or 4.");
  CHECK(
      error_of(kMoeGpt, moe_keys({"ep_size=4"}), 6) ==
      "--set: model.moe.ep_size is 4, which does not divide the number of ranks, 6. Use 1 or 2, or run on a "
      "multiple of 4 ranks.");
  CHECK_CONTAINS(error_of(kMoeGpt, moe_keys({"ep_size=5"}), 3), "recipe) or the number of ranks, 3. Use 1.");
}

TEST_CASE("without a rank count, ep_size answers to the experts, and to a count that the batch implies") {
  CHECK(config_of(kMoeGpt, moe_keys({"ep_size=8"}), std::nullopt).train.output_dir ==
        config_of(kMoeGpt).train.output_dir);
  CHECK_CONTAINS(error_of(kMoeGpt, moe_keys({"ep_size=3"}), std::nullopt), "Use 1, 2, 4 or 8.");
  Texts keys = {"model.moe.ep_size=4", "train_batch_size=24", "train_micro_batch_size_per_gpu=3"};
  CHECK_NOTHROW(settings_of(kMoeGpt, keys, std::nullopt));
  keys.emplace_back("gradient_accumulation_steps=4");
  CHECK_CONTAINS(error_of(kMoeGpt, keys, std::nullopt), "the number of ranks, 2.");
  keys.emplace_back("gradient_accumulation_steps=2");
  CHECK_NOTHROW(settings_of(kMoeGpt, keys, std::nullopt));
}

TEST_CASE("a key of the gate that cannot matter has no effect") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"k=2", "use_rts=false"},
      {"k=2", "noisy_gate_policy=RSample"},
      {"k=1", "top2_2nd_expert_sampling=false"},
      {"k=3", "top2_2nd_expert_sampling=false"},
      {"drop_tokens=false", "capacity_factor=2"},
      {"drop_tokens=false", "eval_capacity_factor=2"},
      {"drop_tokens=false", "min_capacity=2"},
      {"drop_tokens=false", "use_rts=false"},
  };
  for (const auto& [mode, idle] : cases) {
    const Settings settings = settings_of(kMoeGpt, moe_keys({mode, idle}));
    CHECK(idle_keys(settings) == "model.moe." + idle.substr(0, idle.find('=')));
    CHECK(settings.config() == config_of(kMoeGpt, moe_keys({mode})));
  }
  CHECK(config_of(kMoeGpt, moe_keys({"k=2", "noisy_gate_policy=jitter"})).model.moe.noise ==
        Moe::Noise::kJitter);
}

TEST_CASE("weights with experts fix their shape, and supply the routing that the user leaves open") {
  const Shape sizes = weights_with(kSavedMoe);
  const Settings plain = adopted(kPlainGpt, {}, sizes);
  CHECK(plain.config().model.moe == kSavedMoe);
  CHECK(plain.origin_of("model.moe.k") == "small/config.json");
  CHECK_FALSE(adopted(kPlainGpt, {}, weights_with({.num_experts = 4, .drop_tokens = false}))
                  .config()
                  .model.moe.drop_tokens);

  Moe expected = kSavedMoe;
  expected.k = 1;
  expected.min_capacity = 0;
  CHECK(adopted(kPlainGpt, moe_keys({"k=1", "min_capacity=0"}), sizes).config().model.moe == expected);
  CHECK(adopted(kPlainGpt, moe_keys({"ep_size=2"}), sizes).config().train.output_dir ==
        plain.config().train.output_dir);

  for (const std::string clash : {"num_experts=0", "num_experts=8", "every=2", "use_residual=false"}) {
    const std::string error = refusal_of(kPlainGpt, moe_keys({clash}), sizes);
    CHECK(error.starts_with("small/config.json: the weights have " + clash.substr(0, clash.find('='))));
    CHECK_CONTAINS(error, "remove your own values");
  }
  CHECK_CONTAINS(refusal_of(kPlainGpt, moe_keys({"ep_size=4"}), weights_with({.num_experts = 6})),
                 "model.moe.num_experts 6 (small/config.json). Use 1 or 2.");
  CHECK_CONTAINS(refusal_of(kPlainGpt, {}, weights_with({.num_experts = 16, .k = 9})), "Use other weights");
}

TEST_CASE("dense weights take experts, but not their other keys alone") {
  CHECK(adopted(kPlainGpt, moe_keys({"num_experts=4", "k=2"}), kDenseWeights).config().model.moe ==
        Moe{.num_experts = 4, .k = 2});
  Settings settings = settings_of(kPlainGpt, moe_keys({"k=2"}));
  CHECK_CONTAINS(test::input_error_of([&] { add_weights(settings, kDenseWeights, "config.json"); }),
                 "the model has no experts");
  // Weights without a config.json are never described.
  CHECK_CONTAINS(test::input_error_of([&] { settings.add({.training_samples = 9}); }),
                 "the model has no experts");
}

TEST_CASE("a GPT preset that meets other weights advises plain gpt, and how to keep its experts") {
  const Texts small = {"model.pretrained=small"};
  CHECK_CONTAINS(refusal_of(kGpt2, small, kDenseWeights), R"(set model.name to "gpt". )");
  CHECK_CONTAINS(refusal_of(kMoeGpt, small, kDenseWeights),
                 R"(set model.name to "gpt" and model.moe.num_experts to 8. )");
  CHECK_CONTAINS(refusal_of(kMoeGpt, small, weights_with(kSavedMoe)), R"(set model.name to "gpt". )");
}

TEST_CASE("the resolved config of every task runs as it stands, before and after launch") {
  struct Case {
    std::string text;
    Texts overrides;
    std::optional<Shape> weights;
  };
  const std::vector<Case> cases = {
      {kMlm},
      {kResNet},
      {kResNet, {"model.pretrained=small"}, Shape()},
      {kGpt2, {}, Shape{12, 768, 12, 3072, 1024, true}},
      {kMoeGpt, moe_keys({"ep_size=2", "k=2", "drop_tokens=false", "use_rts=false"})},
      {kPlainGpt, {}, kDenseWeights},
      {kPlainGpt, moe_keys({"num_experts=2"}), kDenseWeights},
      {kPlainGpt, {}, weights_with(kSavedMoe)},
      {kPlainGpt, moe_keys({"ep_size=2", "top2_2nd_expert_sampling=false"}), weights_with(kSavedMoe)},
      {kPlainGpt, moe_keys({"num_experts=4", "top2_2nd_expert_sampling=false"}), weights_with(kSavedMoe)},
  };
  for (const Case& each : cases) {
    CAPTURE(each.text + joined(each.overrides));
    Settings original = settings_of(each.text, each.overrides, 2);
    Settings early_copy = settings_of(original.to_json(), {}, 2, /*strict=*/true);
    CHECK(early_copy.config() == original.config());
    for (Settings* settings : {&original, &early_copy}) {
      if (each.weights) add_weights(*settings, *each.weights, "config.json");
      settings->add({.training_samples = 1000});
    }
    CHECK(early_copy.config() == original.config());
    CHECK(settings_of(original.to_json(), {}, 2, /*strict=*/true).config() == original.config());
  }
}

}  // namespace
}  // namespace dstrain::config
