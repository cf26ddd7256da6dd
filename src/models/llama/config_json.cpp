#include "models/llama/config_json.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "models/llama/types.h"

namespace dstrain::models::llama {
namespace {

using Scaling = nn::Rope::Scaling;

[[noreturn]] void refuse_key(const HubConfig& hub, std::string_view key, std::string_view reason) {
  throw InputError("{}: \"{}\" {}", hub.file().string(), key, reason);
}

/// The object that holds the rope's settings, with a dot. Transformers 4's wins, as it does in
/// Transformers 5.
std::string rope_section(const HubConfig& hub) {
  const std::optional<JsonNode> old = hub.find("rope_scaling");
  const char* name =
      old && !(old->is_object() && old->members().empty()) ? "rope_scaling" : "rope_parameters";
  if (const std::optional<JsonNode> section = hub.find(name)) {
    if (!section->is_object()) refuse_key(hub, name, "must be an object, or null");
    for (const auto& [key, value] : section->members()) {
      if (value.is_object())
        refuse_key(hub, name, "differs by the kind of layer, and dstrain has one rope. Choose other weights");
    }
  }
  return fmt::format("{}.", name);
}

void read_yarn(const HubConfig& hub, const std::string& section, nn::Rope& rope) {
  const auto gain_for = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(1.0, rope.factor));
  };
  const bool has_weights = hub.find(section + "mscale") && hub.find(section + "mscale_all_dim");
  const double gain = has_weights ? gain_for(hub.number(section + "mscale", 1)) /
                                        gain_for(hub.number(section + "mscale_all_dim", 1))
                                  : gain_for(1);
  rope.scaling = Scaling::kYarn;
  rope.gain = hub.number(section + "attention_factor", gain);
  rope.few_turns = hub.number(section + "beta_slow", 1);
  rope.many_turns = hub.number(section + "beta_fast", 32);
  rope.rounds_ramp = hub.flag(section + "truncate", true);
}

nn::Rope rope_in(const HubConfig& hub, const Type& type, std::int64_t max_positions) {
  const std::string section = rope_section(hub);
  const auto needed = [&](const char* key) {
    if (!hub.find(section + key))
      refuse_key(hub, section + key, "is missing, and this kind of rope needs it");
    return hub.number(section + key, 0);
  };
  for (const std::string& place : {section, std::string()}) hub.require(place + "partial_rotary_factor", 1.0);
  nn::Rope rope{.theta = hub.number(section + "rope_theta", hub.number("rope_theta", type.rope_theta))};
  const std::string kind_key = section + (hub.find(section + "rope_type") ? "rope_type" : "type");
  const std::string kind = hub.text(kind_key, "default");
  if (kind == "default") return rope;
  if (kind != "linear" && kind != "llama3" && kind != "yarn") {
    refuse_key(
        hub, kind_key,
        fmt::format(
            R"(is "{}", and dstrain has "default", "linear", "llama3" and "yarn". Choose other weights)",
            kind));
  }

  const auto longest = static_cast<double>(max_positions);
  rope.original_length = hub.number("original_max_position_embeddings",
                                    hub.number(section + "original_max_position_embeddings", longest));
  rope.factor =
      kind == "yarn" ? hub.number(section + "factor", longest / rope.original_length) : needed("factor");
  rope.scaling = kind == "llama3" ? Scaling::kLlama3 : Scaling::kLinear;
  if (kind == "yarn") read_yarn(hub, section, rope);
  if (kind == "llama3") {
    rope.few_turns = needed("low_freq_factor");
    rope.many_turns = needed("high_freq_factor");
  }
  return rope;
}

std::int64_t window_in(const HubConfig& hub, const Type& type) {
  if (type.windows == Type::Windows::kNone || hub.is_null("sliding_window")) return 0;
  if (type.windows != Type::Windows::kAllLayers && !hub.flag("use_sliding_window", false)) return 0;
  return hub.find("sliding_window") ? hub.size("sliding_window") : type.sliding_window;
}

std::vector<bool> windowed_layers_in(const HubConfig& hub, const Type& type, const Keys& keys) {
  constexpr std::int64_t kUsualFullLayers = 28;
  const bool is_by_layer = type.windows == Type::Windows::kByLayer;
  // Transformers takes a Mistral with that key for another model, Ministral.
  const bool is_listed =
      type.windows != Type::Windows::kNone && type.experts == Type::Experts::kNone && hub.find("layer_types");
  const std::int64_t full_layers = is_by_layer && keys.sliding_window > 0 && !is_listed
                                       ? hub.count("max_window_layers", kUsualFullLayers)
                                       : 0;
  std::vector<bool> windowed(keys.layers);
  for (std::int64_t layer = 0; layer < keys.layers; ++layer) {
    const std::string key = fmt::format("layer_types.{}", layer);
    const std::string kind = is_listed ? hub.text(key, "") : "";
    if (is_listed && kind != "full_attention" && (kind != "sliding_attention" || keys.sliding_window == 0))
      refuse_key(hub, key, R"(must be "full_attention", or "sliding_attention" in a model with a window)");
    windowed[layer] = is_listed ? kind == "sliding_attention" : layer >= full_layers;
  }
  return windowed;
}

Keys keys_in(const HubConfig& hub, const Type& type) {
  Keys keys{{.layers = hub.size("num_hidden_layers"),
             .hidden = hub.size("hidden_size"),
             .heads = hub.size("num_attention_heads"),
             .ffn = hub.size("intermediate_size"),
             .max_positions = hub.size("max_position_embeddings", type.max_positions),
             .dropout = hub.fraction("attention_dropout", 0)}};
  const bool has_usual_kv_heads = type.kv_heads > 0 && !hub.is_null("num_key_value_heads");
  keys.type = type.name;
  keys.kv_heads = hub.size("num_key_value_heads", has_usual_kv_heads ? type.kv_heads : keys.heads);
  keys.head_dim = hub.size("head_dim", type.head_dim > 0 ? type.head_dim : keys.hidden / keys.heads);
  keys.vocab_size = hub.size("vocab_size");
  keys.sliding_window = window_in(hub, type);
  keys.norm_eps = hub.number("rms_norm_eps", type.norm_eps);
  keys.ties_embeddings = hub.flag("tie_word_embeddings", false);
  return keys;
}

/// As Transformers 5 lays it out. Transformers 4 reads the same, if it scales, under another name.
HubConfig::Values rope_object(const nn::Rope& rope) {
  const auto length = static_cast<std::int64_t>(rope.original_length);
  if (rope.scaling == Scaling::kNone) return {{"rope_type", "default"}};
  if (rope.scaling == Scaling::kLinear) return {{"rope_type", "linear"}, {"factor", rope.factor}};
  HubConfig::Values object{{"factor", rope.factor}, {"original_max_position_embeddings", length}};
  if (rope.scaling == Scaling::kLlama3) {
    object.insert({{"rope_type", "llama3"},
                   {"low_freq_factor", rope.few_turns},
                   {"high_freq_factor", rope.many_turns}});
    return object;
  }
  object.insert({{"rope_type", "yarn"},
                 {"attention_factor", rope.gain},
                 {"beta_slow", rope.few_turns},
                 {"beta_fast", rope.many_turns}});
  if (!rope.rounds_ramp) object["truncate"] = false;
  return object;
}

}  // namespace

Options options_in(const HubConfig& hub) {
  constexpr std::int64_t kMostLayers = 1024;
  const std::string name = hub.text("model_type", "llama");
  const Type* type = find_type(name);
  if (type == nullptr) {
    refuse_key(
        hub, "model_type",
        fmt::format(
            R"(is "{}", which is none of the Llama family's: {}. Choose other weights, or another model.name)",
            name, fmt::join(kTypes | std::views::transform(&Type::name), ", ")));
  }
  if (hub.text("hidden_act", "silu") != "swish") hub.require("hidden_act", "silu");
  hub.require("is_causal", true);
  if (hub.find("quantization_config"))
    refuse_key(hub, "quantization_config",
               "says that the weights are quantised. Use the model that they were made from");

  Options options = options_from(keys_in(hub, *type));
  if (options.layers > kMostLayers)
    refuse_key(hub, "num_hidden_layers", fmt::format("must be at most {}", kMostLayers));
  options.rope = rope_in(hub, *type, options.max_positions);
  options.rope_theta = options.rope.theta;
  options.experts = experts_in(hub, options);
  options.is_windowed = windowed_layers_in(hub, *type, options);
  if (type->biases >= Type::Biases::kAttention)
    options.has_qkv_bias = options.has_output_bias = hub.flag("attention_bias", false);
  options.has_mlp_bias = type->biases == Type::Biases::kEverywhere && hub.flag("mlp_bias", false);
  // Some converted models have -1, which PyTorch counts from the end.
  if (const std::optional<JsonNode> pad = hub.find("pad_token_id")) {
    const std::int64_t id =
        pad->value().is_number_integer() ? pad->value().get<std::int64_t>() : options.vocab_size;
    if (id >= options.vocab_size || id < -options.vocab_size)
      refuse_key(hub, "pad_token_id", "must be a token's id, or null");
    options.padding_id = static_cast<std::int32_t>(id < 0 ? id + options.vocab_size : id);
  }
  return options;
}

Options options_from(const Keys& keys) {
  const Type& type = *find_type(keys.type);
  Options options{keys, keys.vocab_size, {.theta = keys.rope_theta}};
  options.has_qkv_bias = type.biases == Type::Biases::kQkv;
  options.has_head_norms = type.has_head_norms;
  options.is_windowed.assign(keys.layers, true);
  return options;
}

HubConfig::Draft config_json_of(const Options& options, const ModelInputs& inputs) {
  const Type& type = *find_type(options.type);
  HubConfig::Draft draft{.architecture = std::string(type.architecture),
                         .values = {{"model_type", options.type},
                                    {"vocab_size", options.vocabulary},
                                    {"num_hidden_layers", options.layers},
                                    {"hidden_size", options.hidden},
                                    {"intermediate_size", options.ffn},
                                    {"num_attention_heads", options.heads},
                                    {"num_key_value_heads", options.kv_heads},
                                    {"head_dim", options.head_dim},
                                    {"max_position_embeddings", options.max_positions},
                                    {"rms_norm_eps", options.norm_eps},
                                    {"attention_dropout", options.dropout},
                                    {"tie_word_embeddings", options.ties_embeddings},
                                    {"rope_theta", options.rope.theta}},
                         .fallbacks = {{"hidden_act", "silu"}}};
  HubConfig::Values rope = rope_object(options.rope);
  if (options.rope.scaling != Scaling::kNone) draft.objects["rope_scaling"] = rope;
  rope["rope_theta"] = options.rope.theta;
  draft.objects["rope_parameters"] = rope;
  draft.outdated.emplace_back("rope_scaling");

  if (!inputs.pretrained && type.windows != Type::Windows::kNone) {
    const bool has_window = options.sliding_window > 0;
    if (has_window) draft.values["sliding_window"] = options.sliding_window;
    if (!has_window) draft.nulls.emplace_back("sliding_window");
    if (type.windows != Type::Windows::kAllLayers) draft.values["use_sliding_window"] = has_window;
    if (type.windows == Type::Windows::kByLayer) draft.values["max_window_layers"] = std::int64_t{0};
  }
  if (!inputs.pretrained) describe_experts(options, options.experts, draft);
  // A pad token would stop its embedding from training when the model is next read.
  inputs.describe_tokenizer({"bos_token_id", "eos_token_id"}, "", draft);
  if (options.classes > 0)
    inputs.describe_decoder_classifier(type.architecture.substr(0, type.architecture.find("ForCausalLM")),
                                       draft);
  return draft;
}

}  // namespace dstrain::models::llama
