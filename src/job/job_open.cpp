// How a Job opens its inputs: the weights' config.json, the tokenizer and the data.

#include <algorithm>

#include "base/log.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/catalog.h"
#include "job/job.h"

namespace dstrain::job {
namespace {

models::HubConfig::Values token_ids_of(const tokenizer::Tokenizer& tokenizer) {
  using tokenizer::Role;
  const std::optional<std::int32_t> end =
      tokenizer.id_of(tokenizer.id_of(Role::kEos) ? Role::kEos : Role::kSep);
  const std::optional<std::int32_t> start =
      tokenizer.id_of(tokenizer.id_of(Role::kBos) ? Role::kBos : Role::kCls);
  models::HubConfig::Values ids;
  for (const auto& [key, id] :
       {std::pair("bos_token_id", start ? start : end), std::pair("eos_token_id", end),
        std::pair("pad_token_id", tokenizer.id_of(Role::kPad))}) {
    if (id) ids[key] = std::int64_t{*id};
  }
  return ids;
}

/// Training notes the signals that ask it to stop, and acts on them between steps. It has nothing to save
/// while it waits for a cache.
void stop_if_signalled() {
  if (stop_signal().empty()) return;
  throw ErrorWithStatus<ExitStatus::kInterrupted>(
      "{} came while another process was building the data's cache. Nothing has changed, so run the same "
      "command again",
      stop_signal());
}

/// A line for an error about the user's data, where the config has left both the model and the task to the
/// weights. The data may well be for another task.
std::string other_tasks(const config::Settings& settings) {
  if (settings.is_given("model.name") || settings.is_given("model.task") ||
      !settings.is_given("model.pretrained") || !settings.is_given("data.train"))
    return "";
  const config::Model& model = settings.config().model;
  const std::vector<config::Preset>& presets = family_of(model).schema.presets;
  std::vector<std::string> others;
  for (const config::TaskSchema* task :
       catalog().tasks_of(*std::ranges::find(presets, model.name, &config::Preset::name))) {
    if (task->name != model.task) others.push_back(task->name);
  }
  if (others.empty()) return "";
  return fmt::format(
      "\nmodel.task is not set, so the data was read for {}. These weights can also be trained for {}",
      model.task, config::join(others, " or "));
}

}  // namespace

Job::Job(config::Settings settings, const data::CacheRequest& cache, Sources sources)
    : settings_(std::move(settings)),
      cache_{cache.use, cache.prepare_command, stop_if_signalled},
      sources_(std::move(sources)),
      warnings_shown_(settings_.warnings().size()) {}

Job Job::for_training(const comm::World& world, config::Settings settings, const data::CacheRequest& cache) {
  Sources sources(world, settings.config());
  Job job(std::move(settings), cache, std::move(sources));
  job.folder_has_run_ = world.broadcast(may_continue_a_run(job.config().train));
  job.open_on_all_ranks(world, [&] {
    if (const std::optional<std::string> choice = open_choice_of_weights(job.settings_))
      job.refuse_new_run(*choice);
    const std::optional<fs::path> weights = job.open_task_and_model(world, /*with_training_data=*/true);
    job.refuse_if_all_frozen();
    if (weights && !job.sources_.weights_are_own()) job.match_weights(*weights);
    job.match_adapter();
    if (weights) job.refuse_untrained_tokens(*weights);
  });
  return job;
}

Job Job::for_evaluation(const comm::World& world, config::Settings settings,
                        const data::CacheRequest& cache) {
  Job job(std::move(settings), cache, Sources(data::Split::kEval));
  job.open_on_all_ranks(world, [&] {
    const std::optional<fs::path> weights = job.open_task_and_model(world, /*with_training_data=*/false);
    if (weights) job.match_weights(*weights);
    job.match_adapter();
    if (!weights) return;
    std::vector<std::string> missing = job.weights_->missing();
    if (job.adapter_weights_)
      std::erase_if(missing, [&](const std::string& name) { return job.adapter_weights_->has(name); });
    if (missing.empty()) return;
    throw InputError(
        "{} has no {}, so its outputs would be those of random weights. Train first, or name a trained model "
        "with --checkpoint",
        weights->string(), checkpoint::summarize_names(missing));
  });
  return job;
}

Job Job::for_data(const comm::World& world, config::Settings settings, const data::CacheRequest& cache) {
  Job job(std::move(settings), cache, Sources(data::Split::kTrain));
  job.open_on_all_ranks(world, [&] {
    // The weights' config.json may shorten the samples.
    if (const std::optional<fs::path> folder = job.sources_.weights_config(job.config())) {
      job.require_tokenizer(*folder);
      job.read_weights_config(*folder);
    }
    job.open_task(/*with_training_data=*/true);
  });
  return job;
}

// The leader goes first and builds any missing cache, which the others then only read.
void Job::open_on_all_ranks(const comm::World& world, const std::function<void()>& open) {
  world.on_leader(open);
  world.together([&] {
    if (!world.leads()) open();
  });
  refuse_disagreement(world);
}

// Hosts may have different files under one name. Their ranks would then train different models, or wait for
// each other for ever. Paths are left out of the comparison, since those may differ.
void Job::refuse_disagreement(const comm::World& world) const {
  const config::Config& c = config();
  const std::string own = fmt::format(
      "batch {} x {}, stage {}, ep_size {}, {} sent as {}, {} steps, evaluation of {} every {}, seed {}, "
      "rate {}, {} parameters, data {:016x} and {:016x}, {} every {} steps, stop after {}{}{}{}",
      c.batch.micro, c.batch.accumulation, c.zero.stage, c.model.moe.ep_size, name_of(c.precision.parameters),
      name_of(c.precision.communication), c.train.steps, c.train.eval_batch_size, c.train.eval_every,
      c.train.seed, c.schedule.max_lr, parameter_count(), task_->fingerprint(tasks::Split::kTrain),
      task_->fingerprint(tasks::Split::kEval), may_save(c) ? "saved" : "not saved", c.checkpoints.every_steps,
      c.train.stop_after_step, c.train.overwrite ? ", overwriting" : "",
      c.zero.group_size > 0 ? fmt::format(", sharded in groups of {}", c.zero.group_size) : "",
      c.diloco
          ? fmt::format(", {} workers with {} fragments of {} bits every {} steps, {} late, outer rate {} "
                        "and momentum {}",
                        c.diloco->workers, c.diloco->fragments, c.diloco->bits, c.diloco->inner_steps,
                        c.diloco->delay, c.diloco->outer_lr, c.diloco->outer_momentum)
          : "");
  const std::vector<std::string> jobs = world.all_gather(own);
  const auto other = std::ranges::find_if(jobs, [&](const std::string& job) { return job != jobs.front(); });
  if (other == jobs.end()) return;
  throw InputError(
      "the ranks did not all read the same config and data:\n  rank 0: {}\n  rank {}: {}\nGive every host "
      "the same files",
      jobs.front(), other - jobs.begin(), *other);
}

// Returns the weights' folder.
std::optional<fs::path> Job::open_task_and_model(const comm::World& world, bool with_training_data) {
  open_adapter();
  std::optional<fs::path> weights = sources_.weights(config());
  if (config().model.lora.is_on() && world.leads()) identify_base(weights);
  if (weights) require_tokenizer(*weights);
  if (adapter_ && adapter_->merged_config) {
    use_weights_config(*adapter_->merged_config);
  } else if (weights) {
    require_sizes(*weights);
    read_weights_config(*weights);
  }
  try {
    describe_tokenizer(weights, open_task(with_training_data));
    build_model();
  } catch (const InputError& error) {
    if (sources_.own_checkpoint().empty())
      throw InputError("{}{}", error.what(),
                       task_ == nullptr && with_training_data ? other_tasks(settings_) : "");
    throw InputError(
        "{}\nThe run in {} is untouched. To go on from its weights with other data or another tokenizer, "
        "start a new run with --set train.init_from={}",
        error.what(), config().train.output_dir.string(), shell_quote(sources_.own_checkpoint().string()));
  }
  announce_model();
  return weights;
}

void Job::require_tokenizer(const fs::path& weights) {
  if (!config().data.tokenizer || settings_.is_given("data.tokenizer") ||
      checkpoint::has_content(weights, checkpoint::Content::kTokenizer))
    return;
  refuse_new_run(
      fmt::format("{} has no tokenizer, and any other's ids would mean nothing to these weights. Put its "
                  "files beside them, or set data.tokenizer to the one that they were trained with",
                  weights.string()));
  settings_.add({.weights_lack_tokenizer = true});
}

void Job::require_sizes(const fs::path& weights) {
  if (fs::exists(weights / "config.json") || config().model.needs_weights_config) return;
  for (const std::string& key : family_of(config().model).keys_without_tensors) {
    if (settings_.is_given(key)) continue;
    refuse_new_run(fmt::format(
        "{0} has no config.json, and no tensor shows the weights' {1}. Put the file beside them, or set {1}",
        weights.string(), key));
  }
}

void Job::read_weights_config(const fs::path& weights) {
  if (!fs::exists(weights / "config.json") && !config().model.needs_weights_config) return;
  use_weights_config(models::HubConfig(weights / "config.json"));
}

void Job::use_weights_config(const models::HubConfig& hub) {
  inputs_.pretrained = hub;
  settings_.add(
      {.weights = config::Weights{family_of(config().model).read_weights(hub), hub.file().string()}});
}

tasks::TaskRequest Job::task_request(std::optional<fs::path> tokenizer, bool with_training_data) const {
  return {std::move(tokenizer), with_training_data, cache_, classes_of(inputs_.pretrained),
          family_of(config().model).is_decoder};
}

// Returns the tokenizer's folder.
std::optional<fs::path> Job::open_task(bool with_training_data) {
  std::optional<fs::path> tokenizer = sources_.tokenizer(config());
  task_ = task_of(config().model).open(config(), task_request(tokenizer, with_training_data));
  inputs_.classes = task_->class_names();
  for (const std::string& line : task_->describe()) log::info("{}", line);
  if (with_training_data) settings_.add({.training_samples = task_->sample_count(tasks::Split::kTrain)});
  for (const std::string& warning : std::span(settings_.warnings()).subspan(warnings_shown_))
    log::warn("{}", warning);
  return tokenizer;
}

// Keeps what the saved model is to have, since the folders may be gone by then.
void Job::describe_tokenizer(const std::optional<fs::path>& weights,
                             const std::optional<fs::path>& tokenizer) {
  using Source = models::ModelInputs::Source;
  constexpr std::int64_t kMaxFileBytes = 4 << 20;
  inputs_.vocabulary_size = task_->vocabulary_size();
  if (task_->tokenizer() == nullptr) return;
  inputs_.token_ids = token_ids_of(*task_->tokenizer());
  inputs_.tokenizer_class = task_->tokenizer()->implied_class();
  std::error_code absent;
  if (weights && checkpoint::has_content(*weights, checkpoint::Content::kTokenizer)) {
    const bool is_own =
        sources_.weights_are_own() || (tokenizer && fs::equivalent(*weights, *tokenizer, absent));
    inputs_.tokenizer = is_own ? Source::kWeights : Source::kInPlaceOfWeights;
  }
  if (adapter_ && tokenizer == adapter_->path) inputs_.tokenizer = Source::kWeights;
  for (const std::optional<fs::path>& folder : {weights, tokenizer}) {
    if (folder && !generation_config_ && fs::is_regular_file(*folder / kGenerationConfigFile, absent))
      generation_config_ = read_file(*folder / kGenerationConfigFile, kMaxFileBytes);
  }
}

}  // namespace dstrain::job
