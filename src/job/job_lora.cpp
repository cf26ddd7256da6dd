// How a Job with LoRA checks its base and the adapter that it starts from, and describes its own adapter.

#include <algorithm>

#include "base/log.h"
#include "base/units.h"
#include "job/identity.h"
#include "job/job.h"
#include "job/untrained_tokens.h"
#include "lora/module_names.h"

namespace dstrain::job {
namespace {

constexpr std::string_view kNameItsBase =
    "Name the weights that it was trained on with model.pretrained, or for export with --base";

/// Throws InputError if the config would scale the adapter's matrices otherwise than they were trained.
void refuse_other_scale(const lora::AdapterFolder& adapter, const config::Lora& wanted) {
  const auto compare = [&](const char* key, auto own, auto asked) {
    if (own == asked) return;
    throw InputError("model.lora.{0} is {1}, but {2} has {3}. Remove model.lora.{0}, to follow the adapter",
                     key, asked, adapter.config_file(), own);
  };
  compare("r", adapter.options.rank, wanted.rank);
  compare("alpha", adapter.options.alpha, wanted.alpha);
  compare("use_rslora", adapter.options.use_rslora, wanted.use_rslora);
}

void refuse_to_leave_out(const lora::AdapterFolder& adapter,
                         std::span<const checkpoint::TensorEntry> wanted) {
  std::set<std::string> unused = adapter.tensors;
  for (const checkpoint::TensorEntry& tensor : wanted) {
    unused.erase(tensor.name);
    unused.erase(tensor.tied_name);
  }
  if (unused.empty()) return;
  throw InputError(
      "{} has {}, which this job would leave out. Remove model.lora.target_modules and modules_to_save, to "
      "follow {}. If it is an adapter for another base or task, name those with model.pretrained and "
      "model.task",
      adapter.path.string(), checkpoint::summarize_names(std::vector(unused.begin(), unused.end())),
      adapter.config_file());
}

/// Throws InputError if PEFT has trained the embedding and the output layer apart, where they are one tensor.
void refuse_untied(const lora::AdapterFolder& adapter, const checkpoint::PretrainedWeights& weights,
                   std::span<const checkpoint::TensorEntry> wanted) {
  if (weights.checkpoint() != nullptr) return;
  weights.refuse_untied();
  for (const checkpoint::TensorEntry& tensor : wanted) {
    if (tensor.tied_name.empty() ||
        adapter.tensors.contains(tensor.name) == adapter.tensors.contains(tensor.tied_name))
      continue;
    throw InputError(
        "{} has only one of '{}' and '{}', and this model has one tensor for both. Train it in PEFT with "
        "ensure_weight_tying, and both in modules_to_save",
        adapter.path.string(), tensor.name, tensor.tied_name);
  }
}

}  // namespace

void Job::open_adapter() {
  const std::optional<fs::path> folder = sources_.adapter(config());
  if (!folder) return;
  if (!checkpoint::is_adapter(*folder)) {
    throw InputError(
        "under model.lora, train.init_from must be an adapter, and {} is none. To use it as the base, name "
        "it "
        "with model.pretrained",
        folder->string());
  }
  adapter_.emplace(*folder);
  if (!sources_.adapter_is_own()) refuse_other_scale(*adapter_, config().model.lora);
}

// It comes before the model is built, so that a base of another size is called that.
void Job::identify_base(const std::optional<fs::path>& base) {
  base_fingerprint_ = fingerprint_of_base(base, config().train.seed);
  const std::string name = config().model.pretrained.value_or("");
  if (base) base_name_ = fs::is_directory(name) ? fs::absolute(name).lexically_normal().string() : name;
  if (adapter_) refuse_other_base(*adapter_);
}

void Job::refuse_other_base(const lora::AdapterFolder& adapter) const {
  std::string expected = adapter.base_fingerprint;
  if (expected.empty() && adapter.base && adapter.base != config().model.pretrained) {
    // PEFT records only a name.
    if (const auto named = checkpoint::find_pretrained(*adapter.base, checkpoint::Content::kWeights)) {
      expected = fingerprint_of_base(named, 0);
    } else {
      log::warn("{} is for the base {}, which is not here to compare, so {} is taken to be that",
                adapter.config_file(), *adapter.base, base_name_.value_or("the random one"));
    }
  }
  if (expected.empty() || expected == base_fingerprint_) return;
  throw InputError(
      "{} is an adapter for another base: it was trained on {} (fingerprint {}), and this job has {} "
      "(fingerprint {}). {}",
      adapter.config_file(), adapter.base.value_or("random weights"), expected,
      base_name_.value_or("random weights"), base_fingerprint_, kNameItsBase);
}

void Job::match_adapter() {
  if (!config().model.lora.is_on()) return;
  if (weights_ && config().model.moe.num_experts > 0 && !model_.additions.empty())
    throw InputError(
        "model.lora leaves experts frozen, and these are new: the weights have none. Remove model.lora or "
        "model.moe");
  if (weights_ && !weights_->missing().empty()) {
    new_tensors_ = weights_->missing();
    const log::Quiet quiet;
    build_model();
  }
  std::vector<checkpoint::TensorEntry> wanted = saved_tensors();
  if (adapter_) renew_head_for_other_classes(adapter_->merged_config, wanted);
  std::vector<std::string> whole;
  for (const checkpoint::TensorEntry& tensor : wanted) {
    if (!lora::is_adapter_matrix(tensor.name)) whole.push_back(tensor.name);
  }
  log::info("LoRA: rank {} on {} projections{}; {} parameters train", config().model.lora.rank,
            (wanted.size() - whole.size()) / 2,
            whole.empty() ? "" : ", and all of " + checkpoint::summarize_names(whole),
            format_count(parameter_count() - model_.parameter_count(/*only_frozen=*/true)));
  if (adapter_ && !sources_.adapter_is_own()) match_adapter_weights(*adapter_, wanted);
}

void Job::match_adapter_weights(const lora::AdapterFolder& adapter,
                                std::span<const checkpoint::TensorEntry> wanted) {
  refuse_to_leave_out(adapter, wanted);
  try {
    adapter_weights_ =
        std::make_unique<checkpoint::PretrainedWeights>(adapter.path, wanted, lora::kFilePrefix);
  } catch (const InputError& misfit) {
    throw InputError("{} is an adapter for another base. {}\n{}", adapter.config_file(), kNameItsBase,
                     misfit.what());
  }
  refuse_untied(adapter, *adapter_weights_, wanted);
  const std::vector<std::string>& fresh = adapter_weights_->missing();
  log::info("adapter: {} of {} tensors from {}{}", wanted.size() - fresh.size(), wanted.size(),
            adapter.path.string(),
            fresh.empty() ? "" : ", which lacks " + checkpoint::summarize_names(fresh));
}

// The signs can mislead, so the user may overrule them. An adapter that the job starts from has done so.
void Job::refuse_untrained_tokens(const fs::path& base) {
  const config::Lora& options = config().model.lora;
  if (!options.is_on() || adapter_ ||
      (options.modules_to_save.empty() && settings_.is_given("model.lora.modules_to_save")))
    return;
  if (const std::optional<std::string> fault = frozen_untrained_tokens(*this, base)) refuse_new_run(*fault);
}

void Job::describe_adapter_in(const fs::path& folder, models::HubConfig::Draft draft) const {
  write_file_atomically(folder / checkpoint::kAdapterConfigFile,
                        lora::adapter_config_text(model_, config().model.lora, base_name_));
  draft.values[lora::kBaseKey] = base_fingerprint_;
  write_file_atomically(folder / checkpoint::kMergedConfigFile, draft.text(inputs_.pretrained));
}

}  // namespace dstrain::job
