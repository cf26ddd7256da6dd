#include "lora/adapters.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "lora/module_names.h"
#include "params/adapter.h"

namespace dstrain::lora {
namespace {

using models::Model;
using params::Param;
using params::ParamSet;
using params::TensorSpec;

/// The modules that hold a tensor: two if it is tied.
std::vector<std::string> holders_of(const Model& model, const TensorSpec& tensor) {
  std::vector<std::string> modules = {module_of(tensor.name)};
  if (const std::string tied = tied_name_of(model, tensor.name); !tied.empty())
    modules.push_back(module_of(tied));
  return modules;
}

bool is_within_any(const Model& model, const TensorSpec& tensor, const Modules& names) {
  return std::ranges::any_of(holders_of(model, tensor), [&](const std::string& module) {
    return std::ranges::any_of(names, [&](const std::string& name) { return lies_within(module, name); });
  });
}

/// Names of the modules that train whole. PEFT saves a module with all its tensors, so one that shares a
/// tensor with them trains whole too.
Modules whole_modules(const Model& model, const config::Lora& options,
                      std::span<const std::string> new_tensors) {
  const std::vector<const TensorSpec*> tensors = model.tensors();
  Modules names;
  for (const std::string& name : options.modules_to_save) {
    names.insert(name);
    const auto is_within = [&](const TensorSpec* tensor) { return is_within_any(model, *tensor, {name}); };
    if (std::ranges::any_of(tensors, is_within)) continue;
    throw InputError(
        "model.lora.modules_to_save has \"{}\", which names no module. They run from {} through {} to {}",
        name, module_of(tensors.front()->name), module_of(tensors[tensors.size() / 2]->name),
        module_of(tensors.back()->name));
  }
  names.merge(head_modules(model));
  for (const std::string& tensor : new_tensors) names.insert(module_of(tensor));
  for (std::size_t before = 0; std::exchange(before, names.size()) != names.size();) {
    for (const TensorSpec* tensor : tensors) {
      const std::vector<std::string> holders = holders_of(model, *tensor);
      if (holders.size() > 1 && is_within_any(model, *tensor, names))
        names.insert(holders.begin(), holders.end());
    }
  }
  return names;
}

bool trains_whole(const Model& model, const Param& param, const Modules& whole) {
  const auto is_whole = [&](const TensorSpec& tensor) { return is_within_any(model, tensor, whole); };
  const auto named = std::ranges::find_if(param.tensors, is_whole);
  const auto other = std::ranges::find_if_not(param.tensors, is_whole);
  if (named == param.tensors.end() || other == param.tensors.end()) return other == param.tensors.end();
  throw InputError(
      "model.lora.modules_to_save names {} but not {}, and they are kept as one matrix. Name all such "
      "modules or none",
      module_of(named->name), module_of(other->name));
}

/// Throws InputError unless each of `targets` names projections that can have adapters, and nothing else.
void check_targets(const Model& model, const config::Lora& options) {
  std::map<std::string, bool> is_in_layer;
  Modules of_layers;
  for (const nn::Network::Projection& projection : model.projections()) {
    for (const TensorSpec& tensor : projection.weight->tensors) {
      is_in_layer[module_of(tensor.name)] = projection.is_in_layer;
      if (projection.is_in_layer) of_layers.insert(module_of(tensor.name));
    }
  }
  if (of_layers.empty())
    throw InputError("model.lora is set, but this model has no projections to adapt. Remove it");
  Modules modules;
  for (const TensorSpec* tensor : model.tensors())
    std::ranges::copy(holders_of(model, *tensor), std::inserter(modules, modules.end()));
  Modules others;
  std::ranges::set_difference(modules, of_layers, std::inserter(others, others.end()));

  for (const std::string& target : options.target_modules) {
    const auto refuse = [&](std::string_view reason) {
      throw InputError("model.lora.target_modules has \"{}\", which {}. The layers' projections are {}",
                       target, reason, fmt::join(shortest_names(of_layers, others), ", "));
    };
    Modules named;
    std::ranges::copy_if(modules, std::inserter(named, named.end()),
                         [&](const std::string& module) { return is_named(module, target); });
    if (named.empty()) refuse("names no module (it is taken as the end of a name, and not as a pattern)");
    for (const std::string& module : named) {
      if (!is_in_layer.contains(module))
        refuse(
            fmt::format("names {}. Embeddings, output layers, norms, experts and their gates take no "
                        "adapter, but model.lora.modules_to_save can train them whole",
                        module));
      if (!is_in_layer.at(module) && options.dropout > 0)
        refuse(fmt::format("names {}. An adapter in the head needs model.lora.dropout to be 0", module));
    }
  }
}

bool is_target(const std::string& module, bool is_in_layer, const config::Lora& options) {
  if (options.target_modules.empty()) return is_in_layer;
  return std::ranges::any_of(options.target_modules,
                             [&](const std::string& target) { return is_named(module, target); });
}

/// Splits each set into a gather-only base and what trains.
class SetSplitter {
 public:
  explicit SetSplitter(Model& model) : model_(&model) {}

  /// Where whatever trains beside `base` goes. The blocks that use the one use the other.
  ParamSet& trained_beside(ParamSet& base) {
    if (!base.gather_only) return base;
    ParamSet*& trained = trained_[&base];
    if (trained != nullptr) return *trained;
    trained = &model_->param_sets.emplace_back(ParamSet{base.kind});
    for (params::Block& block : model_->blocks) {
      if (std::ranges::count(block.params, &base) > 0) block.params.push_back(trained);
    }
    return *trained;
  }

  void freeze_all_but(ParamSet& set, const Modules& whole) {
    std::list<Param> kept;
    for (auto next = set.params.begin(); next != set.params.end();) {
      const auto param = next++;
      if (trains_whole(*model_, *param, whole)) kept.splice(kept.end(), set.params, param);
    }
    if (!set.params.empty()) set.make_gather_only();
    if (kept.empty()) return;
    std::list<Param>& trained = trained_beside(set).params;
    trained.splice(trained.end(), kept);
  }

 private:
  Model* model_;
  std::map<const ParamSet*, ParamSet*> trained_;
};

/// Does nothing if `options` names none of the weight's tensors.
void adapt(Model& model, Param& weight, bool is_in_layer, const config::Lora& options,
           const std::function<ParamSet&()>& trained) {
  const auto rank = static_cast<double>(options.rank);
  params::Adapter adapter{
      .rank = options.rank,
      .scale = static_cast<float>(options.alpha / (options.use_rslora ? std::sqrt(rank) : rank)),
      .dropout = options.dropout};
  std::vector<TensorSpec> as;
  std::vector<TensorSpec> bs;
  for (const TensorSpec& tensor : weight.tensors) {
    const std::int64_t out = tensor.shape.at(weight.transposed ? 1 : 0);
    const std::int64_t in = tensor.count() / out;
    if (const std::string module = module_of(tensor.name); is_target(module, is_in_layer, options)) {
      const params::Init uniform{.bound = 1 / std::sqrt(static_cast<float>(in))};
      as.push_back({module + std::string(kMatrixA), {options.rank, in}, uniform, TensorSpec::Role::kMatrix});
      bs.push_back({module + std::string(kMatrixB), {out, options.rank}, {}, TensorSpec::Role::kMatrix});
      adapter.parts.push_back({adapter.width, out});
    }
    adapter.width += out;
  }
  if (adapter.parts.empty()) return;
  adapter.a = trained().add(std::move(as));
  adapter.a->row_multiple = kernels::kPack;
  adapter.b = trained().add(std::move(bs));
  adapter.dropout_site = model.site_count++;
  weight.adapter = std::make_shared<params::Adapter>(std::move(adapter));
}

}  // namespace

Modules head_modules(const Model& model) {
  Modules modules;
  if (model.token_logits) return modules;
  for (const TensorSpec* tensor : model.tensors())
    modules.insert(tensor->name.substr(0, tensor->name.find('.')));
  modules.erase(model.base_prefix);
  return modules;
}

std::string tied_name_of(const Model& model, const std::string& tensor) {
  const auto tied = model.tied_names.find(tensor);
  return model.token_logits && tied != model.tied_names.end() ? tied->second : "";
}

void add_adapters(Model& model, const config::Lora& options, std::span<const std::string> new_tensors) {
  check_targets(model, options);
  const Modules whole = whole_modules(model, options, new_tensors);
  std::map<const Param*, bool> is_in_layer;
  for (const nn::Network::Projection& projection : model.projections())
    is_in_layer[projection.weight] = projection.is_in_layer;

  SetSplitter splitter(model);
  for (std::size_t index = 0, count = model.param_sets.size(); index < count; ++index) {
    ParamSet& set = model.param_sets[index];
    splitter.freeze_all_but(set, whole);
    for (Param& param : set.params) {
      if (!set.gather_only || !is_in_layer.contains(&param)) continue;
      adapt(model, param, is_in_layer.at(&param), options,
            [&]() -> ParamSet& { return splitter.trained_beside(set); });
    }
  }
  if (std::ranges::none_of(model.saved_tensors(), is_adapter_matrix, &TensorSpec::name))
    throw InputError("model.lora.modules_to_save covers every target, which leaves nothing to adapt");
}

}  // namespace dstrain::lora
