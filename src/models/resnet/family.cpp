// The ResNets' sizes and recipes. `resnet` is any of ImageNet's. `resnet20` is the paper's CIFAR network, and
// `resnet18` its smallest ImageNet network with a 3 x 3 stem and no max-pooling, as is usual on CIFAR.

#include "models/family.h"
#include "base/error.h"
#include "data/images/cifar10_classes.h"
#include "models/resnet/config_json.h"

namespace dstrain::models::resnet {
namespace {

constexpr const char* kImageNetModel = "resnet";
constexpr const char* kTinyModel = "resnet-tiny";
/// Transformers has no class for the CIFAR networks.
constexpr const char* kCifarType = "dstrain-resnet";

/// The moments are those of CIFAR-10's training set.
constexpr ImageInput kCifarInput{.resize = {},
                                 .mean = {0.4914, 0.4822, 0.4465},
                                 .deviation = {0.2470, 0.2435, 0.2616},
                                 .crop = ImageInput::Crop::kShifted};

bool is_for_cifar(const std::string& name) { return name != kImageNetModel && name != kTinyModel; }
bool is_for_cifar(const HubConfig& hub) { return hub.text("model_type", "") == kCifarType; }

std::optional<Identity> identify(const HubConfig& hub, std::span<const std::string> /*tensors*/) {
  if (is_for_cifar(hub)) return Identity{hub.text("model_name", ""), heads::kImageClass};
  return is_published(hub) ? std::optional(Identity{kImageNetModel, heads::kImageClass}) : std::nullopt;
}

/// Beside their input, weights hand `read` the name of their network under this key. It may be empty for
/// CIFAR's.
constexpr const char* kNetworkKey = "network";

config::Weights::Keys keys_of_network(const std::string& name, const ImageInput& input) {
  config::Weights::Keys keys = keys_of(input);
  keys[kNetworkKey] = config::Node::of_text(name);
  return keys;
}

config::Weights::Keys read_weights(const HubConfig& hub) {
  if (is_for_cifar(hub)) {
    ImageInput input = kCifarInput;
    input.resize.side = image_side_in(hub, "image_size", input.resize.side);
    return keys_of_network(hub.text("model_name", ""), input);
  }
  if (!is_published(hub)) {
    throw InputError(R"({}: "model_type" is "{}", and a ResNet's is "resnet" or "{}". Choose other weights)",
                     hub.file().string(), hub.text("model_type", ""), kCifarType);
  }
  read_architecture(hub);
  return keys_of_network(kImageNetModel, read_input(hub));
}

// Earlier releases saved no names, and had only CIFAR-10's classes.
std::vector<std::string> read_classes(const HubConfig& hub, const std::string& /*head*/) {
  if (!is_for_cifar(hub)) return read_class_names(hub);
  return hub.find("id2label") ? hub.class_names() : data::cifar10_classes();
}

void check_same_network(const config::Weights& weights, const std::string& name) {
  const std::string& saved = weights.keys.at(kNetworkKey).text;
  if (is_for_cifar(name) ? saved == name || saved.empty() : !is_for_cifar(saved)) return;
  const std::string network = saved.empty() ? "resnet18 or resnet20" : saved;
  throw InputError(
      "{} describes a {} for {}, but model.name is {}. Set model.name to {}, or choose other weights",
      weights.source, network, is_for_cifar(saved) ? "CIFAR" : "ImageNet", name, network);
}

/// The name or the weights fix the shape, so there are no keys. Only a config.json can say which network
/// weights are of.
void read(config::Values& /*values*/, const config::ModelContext& context, config::Model& model) {
  model.needs_weights_config = true;
  if (context.weights != nullptr) check_same_network(*context.weights, model.name);
  ImageInput usual = is_for_cifar(model.name) ? kCifarInput : ImageInput();
  if (model.name == kTinyModel) usual.resize.side = 40;
  model.options = config::Options::of(image_input_of(context.weights, usual));
}

Architecture architecture_of(const std::string& name, const std::optional<HubConfig>& weights) {
  if (weights && !is_for_cifar(name)) return read_architecture(*weights);
  if (name == kImageNetModel) return {};
  if (name == kTinyModel) return {.stem_channels = 32, .channels = {32, 64, 128}, .depths = {1, 2, 1}};
  if (name == "resnet20") {
    return {.is_for_imagenet = false,
            .stem_channels = 16,
            .channels = {16, 32, 64},
            .depths = {3, 3, 3},
            .has_bottlenecks = false,
            .projects = false};
  }
  return {.is_for_imagenet = false,
          .channels = {64, 128, 256, 512},
          .depths = {2, 2, 2, 2},
          .has_bottlenecks = false};
}

Model build_from(const config::Model& config, const ModelInputs& inputs) {
  const std::int64_t classes = inputs.vocabulary_size;
  const kernels::ImageTransform input = inputs.images->transform();
  const Architecture architecture = architecture_of(config.name, inputs.pretrained);
  Model model = build(architecture, input, classes);
  if (architecture.is_for_imagenet) {
    model.hub_config = describe(architecture, inputs.pretrained);
    return model;
  }
  model.hub_config = {"DstrainResNet",
                      {{"model_type", kCifarType},
                       {"model_name", config.name},
                       {"num_labels", classes},
                       {"image_size", std::int64_t{input.side}}}};
  return model;
}

/// AdamW, since the weights' scales differ widely with the recipes that made them. The most used ones, timm's
/// "a1", adapt slowly at the lower rates that are usual in fine-tuning.
constexpr const char* kFineTuningRecipe = R"({
  "model": {"pretrained": "microsoft/resnet-50"},
  "train": {"epochs": 10},
  "train_batch_size": 32,
  "gradient_clipping": 1.0,
  "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.01}},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
})";

constexpr const char* kTinyRecipe = R"({
  "model": {"pretrained": false},
  "data": {"train": "synthetic"},
  "optimizer": {"params": {"lr": 3e-3}}
})";

/// The paper's optimizer, with Nesterov's momentum, and a linear rise and fall of the rate in place of its
/// steps.
constexpr const char* kRecipe = R"({
  "model": {"pretrained": false},
  "data": {"train": "data/cifar10", "eval": "data/cifar10"},
  "gradient_clipping": 0,
  "optimizer": {"type": "SGD", "params": {"momentum": 0.9, "nesterov": true}},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
})";

/// The paper's values.
constexpr const char* kResnet20Recipe = R"({
  "train": {"epochs": 164},
  "train_batch_size": 128,
  "optimizer": {"params": {"lr": 0.1, "weight_decay": 1e-4}}
})";

/// A short run needs a stronger decay, and the wider head a lower rate. The batch size suits a tenth of the
/// set too, where 128 would end each epoch with a full step on 8 images.
constexpr const char* kResnet18Recipe = R"({
  "train": {"epochs": 50},
  "train_batch_size": 80,
  "optimizer": {"params": {"lr": 0.04, "weight_decay": 3e-3}}
})";

}  // namespace

extern Family family() {
  const std::vector<config::Preset> presets = {
      {kImageNetModel,
       "An ImageNet ResNet of timm's or Transformers', sized by model.pretrained; else ResNet-50",
       {{heads::kImageClass, {kFineTuningRecipe}}}},
      {kTinyModel,
       "4 bottleneck blocks on 40 x 40 pixels, for tests",
       {{heads::kImageClass, {kFineTuningRecipe, kTinyRecipe}}}},
      {"resnet20",
       "20 layers of 16 to 64 channels, for CIFAR-10",
       {{heads::kImageClass, {kRecipe, kResnet20Recipe}}}},
      {"resnet18",
       "18 layers of 64 to 512 channels, for CIFAR-10",
       {{heads::kImageClass, {kRecipe, kResnet18Recipe}}}}};
  return {.schema = {.presets = presets, .read = read},
          .read_weights = read_weights,
          .build = build_from,
          .identify = identify,
          .takes_unseen_weights = true,
          .read_classes = read_classes};
}

}  // namespace dstrain::models::resnet
