#include "models/resnet/config_json.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"

namespace dstrain::models::resnet {
namespace {

constexpr std::int64_t kMostBlocks = 400;

struct TimmModel {
  std::string_view name;
  bool has_bottlenecks;
  std::array<std::int64_t, 4> depths;
};

/// Those of timm's ResNets that Transformers' class can hold too.
constexpr TimmModel kTimmModels[] = {{"resnet18", false, {2, 2, 2, 2}},  {"resnet26", true, {2, 2, 2, 2}},
                                     {"resnet34", false, {3, 4, 6, 3}},  {"resnet50", true, {3, 4, 6, 3}},
                                     {"resnet101", true, {3, 4, 23, 3}}, {"resnet152", true, {3, 8, 36, 3}},
                                     {"resnet200", true, {3, 24, 36, 3}}};

bool is_timm(const HubConfig& hub) { return hub.find("architecture") && hub.find("pretrained_cfg"); }

Architecture read_timm_architecture(const HubConfig& hub) {
  const std::string name = hub.text("architecture", "");
  const auto* model = std::ranges::find(kTimmModels, name, &TimmModel::name);
  if (model == std::end(kTimmModels)) {
    std::vector<std::string> known;
    for (const TimmModel& each : kTimmModels) known.emplace_back(each.name);
    throw InputError(
        "{}: \"architecture\" is {}, and of timm's models dstrain has only {}. Choose other weights",
        hub.file().string(), json_quote(name), config::join(known, " and "));
  }
  hub.require("global_pool", "avg");
  if (const std::optional<JsonNode> arguments = hub.find("model_args")) {
    // These change only how timm trains, or repeat what the file says elsewhere.
    constexpr std::string_view kHarmless[] = {"drop_rate",      "drop_path_rate", "drop_block_rate",
                                              "zero_init_last", "num_classes",    "in_chans",
                                              "global_pool"};
    hub.require("model_args.global_pool", "avg");
    for (const auto& [key, value] : arguments->members()) {
      if (std::ranges::count(kHarmless, key) == 0)
        throw InputError("{}: \"model_args\" has {}, which makes a variant of {} that dstrain does not have",
                         hub.file().string(), json_quote(key), name);
    }
  }
  Architecture architecture{.depths = {model->depths.begin(), model->depths.end()},
                            .has_bottlenecks = model->has_bottlenecks};
  if (!model->has_bottlenecks) architecture.channels = {64, 128, 256, 512};
  return architecture;
}

/// BatchNorm's kernels take powers of two.
std::int64_t channels_in(const JsonNode& node, std::int64_t least) {
  constexpr std::int64_t kMostChannels = 2048;
  const std::int64_t channels = node.integer();
  node.require(channels >= least && channels <= kMostChannels && std::has_single_bit<std::uint64_t>(channels),
               fmt::format("a power of two from {} to {}", least, kMostChannels));
  return channels;
}

Architecture read_transformers_architecture(const HubConfig& hub) {
  hub.require("hidden_act", "relu");
  hub.require("num_channels", std::int64_t{kernels::ImageTransform::kColours});
  Architecture architecture{.has_bottlenecks = hub.text("layer_type", "") != "basic",
                            .strides_first = hub.flag("downsample_in_bottleneck", false),
                            .first_stage_strides = hub.flag("downsample_in_first_stage", false)};
  if (architecture.has_bottlenecks) hub.require("layer_type", "bottleneck");
  if (const std::optional<JsonNode> stem = hub.find("embedding_size"))
    architecture.stem_channels = channels_in(*stem, kernels::kPack);
  if (const std::optional<JsonNode> sizes = hub.find("hidden_sizes")) {
    architecture.channels.clear();
    const std::int64_t least = kernels::kPack * (architecture.has_bottlenecks ? Architecture::kReduction : 1);
    for (const JsonNode& size : sizes->elements()) architecture.channels.push_back(channels_in(size, least));
  }
  if (const std::optional<JsonNode> depths = hub.find("depths")) {
    architecture.depths.clear();
    for (const JsonNode& depth : depths->elements())
      architecture.depths.push_back(depth.integer_in(1, kMostBlocks));
  }
  const std::vector<std::int64_t>& depths = architecture.depths;
  if (depths.empty() || depths.size() != architecture.channels.size() ||
      std::reduce(depths.begin(), depths.end()) > kMostBlocks) {
    throw InputError(
        R"({}: "depths" and "hidden_sizes" must have a number for each stage, and at most {} blocks in all)",
        hub.file().string(), kMostBlocks);
  }
  return architecture;
}

}  // namespace

bool is_published(const HubConfig& hub) { return hub.text("model_type", "") == "resnet" || is_timm(hub); }

Architecture read_architecture(const HubConfig& hub) {
  return is_timm(hub) ? read_timm_architecture(hub) : read_transformers_architecture(hub);
}

ImageInput read_input(const HubConfig& hub) {
  return is_timm(hub) ? read_timm_input(hub) : read_preprocessor(hub.file().parent_path());
}

// timm keeps ImageNet's names in its own code, so its files have only the count.
std::vector<std::string> read_class_names(const HubConfig& hub) {
  constexpr std::int64_t kMostUnnamed = 1 << 20;
  if (!is_timm(hub))
    return hub.architecture() == "ResNetModel" ? std::vector<std::string>() : hub.class_names();
  const std::int64_t count = hub.count("num_classes", hub.count("pretrained_cfg.num_classes", 0));
  std::vector<std::string> names = placeholder_classes(std::min(count, kMostUnnamed));
  if (const std::optional<JsonNode> named = hub.find("label_names"); named && named->is_list()) {
    const std::vector<JsonNode> list = named->elements();
    if (list.size() == names.size()) std::ranges::transform(list, names.begin(), &JsonNode::name);
  }
  return names;
}

HubConfig::Draft describe(const Architecture& architecture, const std::optional<HubConfig>& weights) {
  HubConfig::Draft draft{"ResNetForImageClassification",
                         {{"model_type", "resnet"},
                          {"num_channels", std::int64_t{kernels::ImageTransform::kColours}},
                          {"embedding_size", architecture.stem_channels},
                          {"layer_type", architecture.has_bottlenecks ? "bottleneck" : "basic"},
                          {"hidden_act", "relu"},
                          {"downsample_in_first_stage", architecture.first_stage_strides},
                          {"downsample_in_bottleneck", architecture.strides_first}}};
  draft.lists = {{"hidden_sizes", architecture.channels}, {"depths", architecture.depths}};
  if (weights && is_timm(*weights)) {
    draft.outdated = {"architecture", "pretrained_cfg", "num_classes", "num_features",      "global_pool",
                      "model_args",   "label_names",    "do_pooling",  "label_descriptions"};
  }
  return draft;
}

}  // namespace dstrain::models::resnet
