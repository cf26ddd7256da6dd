#include "lora/adapter_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/pretrained.h"
#include "lora/adapters.h"
#include "lora/module_names.h"
#include "models/classifiers.h"

namespace dstrain::lora {
namespace {

constexpr std::string_view kMergeInPeft =
    "Merge the adapter with PEFT's merge_and_unload, and name the folder that the result's save_pretrained "
    "writes";

/// The keys that are read, that the tensors make needless, or that matter only beside one that is refused.
constexpr std::string_view kKnownKeys[] = {"auto_mapping",
                                           "base_model_name_or_path",
                                           "ensure_weight_tying",
                                           "exclude_modules",
                                           "fan_in_fan_out",
                                           "inference_mode",
                                           "layers_pattern",
                                           "layers_to_transform",
                                           "lora_alpha",
                                           "lora_dropout",
                                           "megatron_core",
                                           "modules_to_save",
                                           "peft_version",
                                           "qalora_group_size",
                                           "eva_config",
                                           "r",
                                           "revision",
                                           "runtime_config",
                                           "target_modules",
                                           "task_type",
                                           "use_rslora"};

/// Whether PEFT computes with this setting as it does without. A key from a later release of PEFT must be
/// off.
bool leaves_maths_alone(const std::string& key, const nlohmann::json& value) {
  if (key == "peft_type") return value == "LORA";
  if (key == "bias") return value == "none";
  // The other initialisations change the base too.
  if (key == "init_lora_weights")
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal";
  return std::ranges::count(kKnownKeys, key) > 0 || value.empty() || value == false;
}

std::set<std::string> tensors_in(const fs::path& folder) {
  const std::string prefix = fmt::format("{}.", kFilePrefix);
  std::set<std::string> names;
  const checkpoint::PretrainedWeights weights(folder, {}, "");
  for (const std::string& name : weights.unused()) {
    if (name.find("lora_") != std::string::npos && !is_adapter_matrix(name)) {
      throw InputError("{} has the tensor '{}', and dstrain has adapters only for linear layers. {}",
                       folder.string(), checkpoint::printable_name(name), kMergeInPeft);
    }
    names.insert(name.starts_with(prefix) ? name.substr(prefix.size()) : name);
  }
  if (std::ranges::none_of(names, is_adapter_matrix))
    throw InputError("{} has no lora_A or lora_B tensor. Save the adapter again", folder.string());
  return names;
}

/// Names for `modules`: those of the `listed` that fit any, and the whole names of the rest.
std::vector<std::string> names_for(const Modules& modules, const std::optional<JsonNode>& listed,
                                   bool (*fits)(std::string_view module, std::string_view name)) {
  Modules names;
  Modules left = modules;
  for (const JsonNode& name : listed && listed->is_list() ? listed->elements() : std::vector<JsonNode>()) {
    const auto is_fit = [&](const std::string& module) { return fits(module, name.text()); };
    if (std::ranges::any_of(modules, is_fit)) names.insert(name.text());
    std::erase_if(left, is_fit);
  }
  names.merge(left);
  return {names.begin(), names.end()};
}

config::Lora options_in(const JsonNode& root, const std::set<std::string>& tensors) {
  config::Lora options{.rank = config::Lora::kDefaultRank,
                       .alpha = config::Lora::kDefaultAlpha,
                       .use_rslora = root.flag("use_rslora", false)};
  if (const auto rank = root.find("r")) options.rank = rank->integer_in(1, config::Lora::kMaxRank);
  if (const auto alpha = root.find("lora_alpha")) {
    options.alpha = alpha->number();
    alpha->require(options.alpha > 0, "a positive number");
  }
  if (const auto dropout = root.find("lora_dropout")) {
    options.dropout = dropout->number();
    dropout->require(options.dropout >= 0 && options.dropout < 1, "a number from 0 to below 1");
  }
  Modules adapted;
  Modules whole;
  for (const std::string& tensor : tensors)
    (is_adapter_matrix(tensor) ? adapted : whole).insert(module_of(tensor));
  const bool has_exceptions = root.find("layers_to_transform") || root.find("exclude_modules");
  options.target_modules =
      names_for(adapted, has_exceptions ? std::nullopt : root.find("target_modules"), is_named);
  options.modules_to_save = names_for(whole, root.find("modules_to_save"), lies_within);
  return options;
}

/// Transformers' names for the classes of each of PEFT's tasks.
nlohmann::json task_type_of(std::string_view architecture) {
  if (architecture.ends_with("ForCausalLM") || architecture.ends_with("LMHeadModel")) return "CAUSAL_LM";
  if (architecture.ends_with(models::kForTextClasses)) return "SEQ_CLS";
  if (architecture.ends_with(models::kForTokenClasses)) return "TOKEN_CLS";
  return architecture.ends_with("ForQuestionAnswering") ? "QUESTION_ANS" : nlohmann::json();
}

bool adapts_transposed(const models::Model& model) {
  return std::ranges::any_of(model.param_sets, [](const params::ParamSet& set) {
    return std::ranges::any_of(set.params,
                               [](const params::Param& param) { return param.adapter && param.transposed; });
  });
}

/// The modules of a model with adapters, by what an adapter holds of them.
struct ModuleSorts {
  explicit ModuleSorts(const models::Model& model) : whole(head_modules(model)) {
    for (const params::TensorSpec* tensor : model.tensors()) all.insert(module_of(tensor->name));
    for (const params::TensorSpec* tensor : model.saved_tensors()) {
      (is_adapter_matrix(tensor->name) ? adapted : whole).insert(module_of(tensor->name));
      const std::string tied = tied_name_of(model, tensor->name);
      if (!tied.empty()) whole.insert(module_of(tied));
      saves_tied = saves_tied || !tied.empty();
    }
  }

  /// Of `wanted`, leaving out modules that lie in another of them.
  [[nodiscard]] std::vector<std::string> names_of(const Modules& wanted) const {
    Modules outer;
    for (const std::string& module : wanted) {
      if (outer.empty() || !module.starts_with(*outer.rbegin() + ".")) outer.insert(module);
    }
    Modules others;
    std::ranges::set_difference(all, outer, std::inserter(others, others.end()));
    return shortest_names(outer, others);
  }

  Modules all;
  Modules adapted;
  Modules whole;
  bool saves_tied = false;
};

}  // namespace

AdapterFolder::AdapterFolder(fs::path folder) : path(std::move(folder)) {
  if (checkpoint::is_checkpoint(path)) checkpoint::Reader(path).verify_small_files();
  const JsonNode root = JsonNode::read(config_file(), "it should be as PEFT's save_pretrained writes it");
  for (const auto& [key, value] : root.members()) {
    if (leaves_maths_alone(key, value.value())) continue;
    throw InputError("{} is {}, which dstrain does not implement. {}", value.place(),
                     checkpoint::printable_name(value.value().dump()), kMergeInPeft);
  }
  tensors = tensors_in(path);
  options = options_in(root, tensors);
  if (const auto name = root.find("base_model_name_or_path"); name && !name->text().empty())
    base = name->text();
  if (fs::exists(path / checkpoint::kMergedConfigFile))
    base_fingerprint = merged_config.emplace(path / checkpoint::kMergedConfigFile).text(kBaseKey, "");
}

std::string AdapterFolder::config_file() const { return path / checkpoint::kAdapterConfigFile; }

std::string adapter_config_text(const models::Model& model, const config::Lora& options,
                                const std::optional<std::string>& base) {
  using nlohmann::json;
  const ModuleSorts modules(model);
  const std::string& architecture = model.hub_config.architecture;
  // PEFT declares alpha a whole number, and some readers insist.
  const auto whole_alpha = static_cast<std::int64_t>(options.alpha);
  json root = {{"peft_type", "LORA"},
               {"task_type", task_type_of(architecture)},
               {"base_model_name_or_path", base ? json(*base) : json()},
               {"r", options.rank},
               {"lora_alpha",
                static_cast<double>(whole_alpha) == options.alpha ? json(whole_alpha) : json(options.alpha)},
               {"lora_dropout", options.dropout},
               {"use_rslora", options.use_rslora},
               {"bias", "none"},
               {"fan_in_fan_out", adapts_transposed(model)},
               {"inference_mode", true},
               {"target_modules", modules.names_of(modules.adapted)},
               {"modules_to_save", modules.whole.empty() ? json() : json(modules.names_of(modules.whole))}};
  if (modules.saves_tied) root["ensure_weight_tying"] = true;
  if (root.at("task_type").is_null())
    root["auto_mapping"] = {{"base_model_class", architecture}, {"parent_library", "transformers"}};
  return root.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

std::vector<std::string> names_in_file(const models::Model& model, const std::string& tensor) {
  std::vector<std::string> names = {fmt::format("{}.{}", kFilePrefix, tensor)};
  if (const std::string tied = tied_name_of(model, tensor); !tied.empty())
    names.push_back(fmt::format("{}.{}", kFilePrefix, tied));
  return names;
}

}  // namespace dstrain::lora
