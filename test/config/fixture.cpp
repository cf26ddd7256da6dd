#include "config/fixture.h"

#include <fstream>

#include "job/catalog.h"
#include "models/moe_options.h"

namespace dstrain::config {

const Catalog& test_catalog() {
  static const Catalog kCatalog = [] {
    const std::string squad = R"({
      "model": {"dropout": 0.1},
      "data": {"train": "squad/train.json", "eval": "squad/dev.json", "tokenizer": "hub/uncased",
               "max_length": 384, "doc_stride": 128, "max_query_length": 64, "max_answer_length": 30},
      "train": {"epochs": 2},
      "train_batch_size": 24,
      "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "weight_decay": 0.01}},
      "scheduler": {"type": "WarmupDecayLR",
                    "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}})";
    const std::string large = R"({"model": {"layers": 24, "hidden": 1024, "heads": 16, "ffn": 4096,
      "max_positions": 512, "pre_layer_norm": false, "pretrained": "hub/large"}})";
    const std::string base = R"({"model": {"layers": 12, "hidden": 768, "heads": 12, "ffn": 3072,
      "pretrained": "hub/base"}})";
    const std::string tiny = R"({"model": {"layers": 2, "hidden": 128, "heads": 2, "ffn": 512,
      "pretrained": false}})";
    const std::string mlm = R"({"model": {"pretrained": false},
      "data": {"train": "wikipedia", "tokenizer": "hub/uncased", "max_length": 128},
      "train": {"max_steps": 70}, "train_batch_size": 24})";
    const std::string lm = R"({"model": {"pre_layer_norm": true},
      "data": {"train": "wikitext", "tokenizer": "hub/gpt2", "max_length": 1024}, "train_batch_size": 24})";
    const std::string gpt2 = R"({"model": {"layers": 12, "hidden": 768, "heads": 12, "max_positions": 1024,
      "pretrained": "hub/gpt2"}})";
    const std::string moe = R"({"model": {"pretrained": false, "moe": {"num_experts": 8}}})";
    const std::string classify = R"({"data": {"train": "cifar10"}, "train_batch_size": 24})";
    using namespace models::heads;
    const auto family = [](std::vector<Preset> presets) {
      FamilySchema schema = job::family_of({.name = presets.front().name}).schema;
      schema.presets = std::move(presets);
      return schema;
    };
    std::vector<TaskSchema> schemas;
    for (const tasks::TaskKind& kind : tasks::kinds()) schemas.push_back(kind.schema);
    return Catalog({family({{.name = "bert-large", .recipes = {{kSpan, {squad, large}}}},
                            {.name = "bert-base",
                             .recipes = {{kSpan, {squad, large, base}},
                                         {kTextClass, {large, base, classify}},
                                         {kTokenClass, {large, base, classify}}}},
                            {.name = "bert-tiny",
                             .recipes = {{kSpan, {squad, large, tiny}}, {kMaskedToken, {large, tiny, mlm}}}},
                            {.name = "bert", .recipes = {{kSpan, {squad}}}}}),
                    family({{.name = "gpt2", .recipes = {{kNextToken, {lm, gpt2}}}},
                            {.name = "gpt", .recipes = {{kNextToken, {lm}}}},
                            {.name = "moe-gpt", .recipes = {{kNextToken, {lm, gpt2, moe}}}}}),
                    family({{.name = "resnet20", .recipes = {{kImageClass, {classify}}}}})},
                   schemas);
  }();
  return kCatalog;
}

Settings settings_of(const std::string& text, const std::vector<std::string>& overrides,
                     std::optional<std::int64_t> ranks, bool strict) {
  const test::ScratchFolder folder;
  const fs::path file = folder.path() / "ds.json";
  std::ofstream(file) << text;
  return {{.files = {file}, .overrides = overrides, .ranks = ranks, .strict = strict}, test_catalog()};
}

std::string error_of(const std::string& text, const std::vector<std::string>& overrides,
                     std::optional<std::int64_t> ranks, bool strict) {
  return test::input_error_of([&] { settings_of(text, overrides, ranks, strict); });
}

void add_weights(Settings& settings, const Shape& shape, const std::string& source) {
  if (const Model& model = settings.config().model; model.head == models::heads::kImageClass) {
    const test::ScratchFolder folder;
    const models::HubConfig hub(folder.write("config.json", R"({"model_type": "dstrain-resnet"})"));
    return settings.add({.weights = Weights{job::family_of(model).read_weights(hub), source}});
  }
  Weights::Keys keys = models::keys_of(
      {shape.layers, shape.hidden, shape.heads, shape.ffn, shape.max_positions, shape.pre_layer_norm}, {});
  keys.merge(models::keys_of(shape.moe));
  settings.add({.weights = Weights{keys, source}});
}

std::string joined(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  return text;
}

}  // namespace dstrain::config
