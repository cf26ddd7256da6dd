#include "engine/job.h"

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/units.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/shelf.h"
#include "engine/intact.h"
#include "models/registry.h"
#include "models/usage.h"
#include "zero/staging.h"

namespace dstrain::engine {
namespace {

/// Finds weights or a tokenizer. A first run lacks the data too, and should hear about both at once.
fs::path locate(const std::string& source, checkpoint::Content content, const config::Config& config,
                Job::Purpose purpose) {
  try {
    return checkpoint::locate_pretrained(source, content);
  } catch (const InputError& missing) {
    try {
      tasks::check_sources(config,
                           purpose == Job::Purpose::kEvaluate ? tasks::Split::kEval : tasks::Split::kTrain);
    } catch (const InputError& missing_data) {
      throw InputError("{}\n{}", missing.what(), missing_data.what());
    }
    throw;
  }
}

std::optional<fs::path> locate_if_there(const std::string& source, checkpoint::Content content) {
  try {
    return checkpoint::locate_pretrained(source, content);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// The size of the data's files, as far as they exist.
std::int64_t bytes_on_disk(const config::Data& data) {
  std::int64_t total = 0;
  std::error_code error;
  const auto add = [&](const fs::path& file) {
    if (const std::uintmax_t size = fs::file_size(file, error); !error)
      total += static_cast<std::int64_t>(size);
  };
  for (const std::vector<std::string>* sources : {&data.train, &data.eval}) {
    for (const std::string& source : *sources) {
      add(source);
      for (fs::recursive_directory_iterator entry(source, error), end; !error && entry != end;
           entry.increment(error))
        add(entry->path());
    }
  }
  return total;
}

/// Any checkpoint of a run that can say what its model is like, or else none.
fs::path find_own_checkpoint(const config::Train& train) {
  if (train.overwrite) return {};
  const checkpoint::Shelf shelf(train.output_dir);
  for (const std::int64_t step : shelf.steps()) {
    try {
      checkpoint::Reader(shelf.path_of(step)).verify_small_files();
      return shelf.path_of(step);
    } catch (const InputError&) {
      continue;  // Resuming reports it.
    }
  }
  return {};
}

}  // namespace

Job::Job(const comm::World& world, config::Settings settings, Purpose purpose,
         const data::CacheRequest& cache)
    : settings_(std::move(settings)) {
  if (purpose == Purpose::kTrain) find_origin(world);
  // The leader goes first and builds any missing cache, which the others then only map.
  world.on_leader([&] { open(purpose, cache); });
  world.together([&] {
    if (!world.leads()) open(purpose, cache);
  });
  refuse_disagreement(world);
}

// Once a run has a checkpoint of its own, the weights and the tokenizer that it began from may be removed.
void Job::find_origin(const comm::World& world) {
  std::string own;
  world.on_leader([&] { own = find_own_checkpoint(config().train); });
  own_checkpoint_ = world.broadcast(own);
  std::error_code unseen;  // A host that does not see the run's folder needs those still.
  if (std::ranges::count(world.all_gather(fs::exists(own_checkpoint_, unseen) ? "seen" : ""), "") > 0)
    own_checkpoint_.clear();
  const std::optional<fs::path>& init_from = config().train.init_from;
  const std::optional<std::string>& pretrained = config().model.pretrained;
  if (own_checkpoint_.empty()) {
    if (init_from) origin_ = {open_named_checkpoint(world, *init_from, "train.init_from").folder()};
  } else if (init_from || (pretrained && !locate_if_there(*pretrained, checkpoint::Content::kWeights))) {
    origin_ = {own_checkpoint_, /*is_own=*/true};
  }
}

std::optional<std::string> Job::change_of_samples(const std::string& fingerprint) const {
  const std::string now = fmt::format("{:016x}", task_->fingerprint(tasks::Split::kTrain));
  if (now == fingerprint) return std::nullopt;
  return fmt::format(
      "the content of data.train or of the tokenizer has changed: its fingerprint was {} and is now {}",
      fingerprint, now);
}

void Job::continue_run(const fs::path& earlier_config) {
  const std::vector<std::string> said = settings_.notes();
  settings_.continue_run(earlier_config);
  for (const std::string& note : settings_.notes()) {
    if (std::ranges::count(said, note) == 0) log::info("{}", note);
  }
}

void Job::describe_model_in(const fs::path& folder) const {
  models::HubConfig::Draft draft = model_.hub_config;
  models::Usage::of(config(), task_->teaches_abstaining()).add_to(draft.values);
  write_file_atomically(folder / "config.json", draft.text());
  task_->save_tokenizer(folder, config().model.max_positions);
}

// Hosts may have different files under one name. Their ranks would then train different models, or wait for
// each other for ever. Paths are left out of the comparison, since those may differ.
void Job::refuse_disagreement(const comm::World& world) const {
  const config::Config& c = config();
  const std::string own = fmt::format(
      "batch {} x {}, stage {}, ep_size {}, {} sent as {}, {} steps, evaluation of {} every {}, seed {}, "
      "rate {}, {} parameters, data {:016x} and {:016x}, {} every {} steps, stop after {}{}",
      c.batch.micro, c.batch.accumulation, c.zero.stage, c.model.moe.ep_size, name_of(c.precision.parameters),
      name_of(c.precision.communication), c.train.steps, c.train.eval_batch_size, c.train.eval_every,
      c.train.seed, c.schedule.max_lr, parameter_count(), task_->fingerprint(tasks::Split::kTrain),
      task_->fingerprint(tasks::Split::kEval), zero::may_save(c) ? "saved" : "not saved",
      c.checkpoints.every_steps, c.train.stop_after_step, c.train.overwrite ? ", overwriting" : "");
  const std::vector<std::string> jobs = world.all_gather(own);
  const auto other = std::ranges::find_if(jobs, [&](const std::string& job) { return job != jobs.front(); });
  if (other == jobs.end()) return;
  throw InputError(
      "the ranks did not all read the same config and data:\n  rank 0: {}\n  rank {}: {}\nGive every host "
      "the same files",
      jobs.front(), other - jobs.begin(), *other);
}

std::optional<fs::path> Job::find_weights(Purpose purpose) const {
  if (origin_) return origin_->checkpoint;
  const std::optional<std::string>& pretrained = config().model.pretrained;
  if (!pretrained) return std::nullopt;
  if (purpose != Purpose::kPrepare)
    return locate(*pretrained, checkpoint::Content::kWeights, config(), purpose);
  // `prepare` does without the weights, but their config.json may shorten the windows.
  if (fs::is_directory(*pretrained)) return *pretrained;
  if (pretrained != config().data.tokenizer) return std::nullopt;
  return locate(*pretrained, checkpoint::Content::kTokenizer, config(), purpose);
}

std::optional<models::HubConfig> Job::adapt_settings_to(const fs::path& weights) {
  if (config().data.tokenizer && !settings_.is_given("data.tokenizer") &&
      !checkpoint::has_content(weights, checkpoint::Content::kTokenizer)) {
    settings_.do_without_weights_tokenizer();
    log::warn("{} has no tokenizer, so that of {} is used. Set data.tokenizer if the weights have another",
              weights.string(), config().data.tokenizer.value_or("the synthetic task"));
  }
  if (!fs::exists(weights / "config.json") && config().model.hidden != 0) {
    log::warn("{} has no config.json, so the number of heads cannot be checked against the weights",
              weights.string());
    return std::nullopt;
  }
  models::HubConfig hub(weights / "config.json");
  settings_.adopt_model_sizes(models::family_of(config().model.name).sizes_of(hub), hub.file().string());
  return hub;
}

void Job::open(Purpose purpose, const data::CacheRequest& cache) {
  if (purpose == Purpose::kPlan) return open_for_plan(cache);
  const std::size_t earlier_warnings = settings_.warnings().size();
  const std::optional<fs::path> folder = find_weights(purpose);
  if (folder) weights_config_ = adapt_settings_to(*folder);
  models::ModelInputs inputs{.pretrained = weights_config_};
  open_data(purpose, cache);
  for (const std::string& warning : std::span(settings_.warnings()).subspan(earlier_warnings))
    log::warn("{}", warning);
  if (purpose == Purpose::kPrepare) return;
  inputs.vocabulary_size = task_->vocabulary_size();
  inputs.separator = task_->separator();
  inputs.replaces_tokenizer = folder && config().data.tokenizer != config().model.pretrained &&
                              checkpoint::has_content(*folder, checkpoint::Content::kTokenizer);
  build_model(inputs, purpose);
  if (!folder || (origin_ && origin_->is_own)) return;
  match_weights(*folder, purpose);
  if (!inputs.pretrained) refuse_other_architecture(*folder);
}

void Job::open_data(Purpose purpose, const data::CacheRequest& cache) {
  tasks::TaskRequest request{.with_training_data = purpose != Purpose::kEvaluate, .cache = cache};
  if (const std::optional<std::string>& tokenizer = config().data.tokenizer) {
    const bool is_gone =
        !own_checkpoint_.empty() && !locate_if_there(*tokenizer, checkpoint::Content::kTokenizer);
    if (is_gone)
      log::warn("{} has no tokenizer, so that of {} is used", *tokenizer, own_checkpoint_.string());
    request.tokenizer =
        is_gone ? own_checkpoint_ : locate(*tokenizer, checkpoint::Content::kTokenizer, config(), purpose);
  }
  task_ = tasks::open_task(config(), request);
  for (const std::string& line : task_->describe()) log::info("{}", line);
  if (request.with_training_data) settings_.set_training_samples(task_->sample_count(tasks::Split::kTrain));
}

void Job::open_for_plan(const data::CacheRequest& cache) {
  models::ModelInputs inputs;
  if (const std::optional<fs::path> folder = find_model_sizes())
    inputs.pretrained = adapt_settings_to(*folder);
  const std::optional<std::string> tokenizer = config().data.tokenizer;
  tasks::TaskRequest request{.cache = cache};
  if (tokenizer) request.tokenizer = locate_if_there(*tokenizer, checkpoint::Content::kTokenizer);
  open_data_if_at_hand(request);
  inputs.vocabulary_size = task_->vocabulary_size();
  if (tokenizer && !request.tokenizer) {
    inputs.vocabulary_size = inputs.pretrained ? inputs.pretrained->size("vocab_size")
                                               : models::family_of(config().model.name).usual_vocabulary;
    assumptions_.push_back(fmt::format("the tokenizer of {}, which is not here, has {} tokens", *tokenizer,
                                       format_count(inputs.vocabulary_size)));
  }
  build_model(inputs, Purpose::kPlan);
}

std::optional<fs::path> Job::find_model_sizes() {
  const std::optional<std::string>& pretrained = config().model.pretrained;
  if (!pretrained) return std::nullopt;
  if (fs::is_directory(*pretrained)) return *pretrained;
  for (const checkpoint::Content content : {checkpoint::Content::kWeights, checkpoint::Content::kTokenizer}) {
    const std::optional<fs::path> folder = locate_if_there(*pretrained, content);
    if (folder && fs::exists(*folder / "config.json")) return folder;
  }
  // A model that takes its sizes from the weights cannot be planned without them.
  if (config().data.tokenizer && config().model.hidden == 0)
    return checkpoint::locate_pretrained(*pretrained);
  assumptions_.push_back(
      fmt::format("the weights of {}, which are not here, have the config's sizes", *pretrained));
  return std::nullopt;
}

// Without its data, a task still knows its vocabulary and how it forms batches.
void Job::open_data_if_at_hand(tasks::TaskRequest request) {
  constexpr std::int64_t kQuickToTokenise = std::int64_t{8} << 20U;
  constexpr std::int64_t kQuickToRead = std::int64_t{1} << 30U;
  config::Config quick = config();
  const std::int64_t bytes = bytes_on_disk(quick.data);
  quick.data.require_cache = bytes > kQuickToTokenise;
  std::string reason = "is too large to read for a plan";
  if (quick.data.tokenizer && !request.tokenizer) {
    reason = "cannot be read without the tokenizer";
  } else if (bytes <= kQuickToRead) {
    try {
      task_ = tasks::open_task(quick, request);
    } catch (const InputError&) {
      reason = quick.data.require_cache ? "is not in the cache that `dstrain prepare` builds"
                                        : "is missing or faulty (see `dstrain check --inputs`)";
    }
  }
  if (task_) return settings_.set_training_samples(task_->sample_count(tasks::Split::kTrain));
  assumptions_.push_back("samples are as long as they can be and the data takes no memory, since it " +
                         reason);
  request.with_training_data = false;
  quick.data.eval.clear();
  task_ = tasks::open_task(quick, request);
}

void Job::build_model(const models::ModelInputs& inputs, Purpose purpose) {
  model_ = models::family_of(config().model.name).build(config().model, inputs);
  model_.freeze(config().model.freeze);
  const std::int64_t frozen = model_.parameter_count(/*only_frozen=*/true);
  if (frozen == parameter_count() && purpose != Purpose::kEvaluate) {
    throw InputError("model.freeze ({}) covers every parameter, which leaves nothing to train",
                     settings_.origin_of("model.freeze"));
  }
  log::info("model: {}, {} parameters{}", config().model.name, format_count(parameter_count()),
            frozen == 0 ? "" : fmt::format(", of which {} are frozen", format_count(frozen)));
}

void Job::match_weights(const fs::path& folder, Purpose purpose) {
  const std::vector<checkpoint::TensorSpec> wanted = stored_tensors();
  weights_ = std::make_unique<checkpoint::PretrainedWeights>(folder, wanted, model_.base_prefix);

  const std::vector<std::string>& missing = weights_->missing();
  if (purpose == Purpose::kEvaluate && !missing.empty()) {
    throw InputError(
        "{} has no {}, so its outputs would be those of random weights. Train first, or name a trained model "
        "with --checkpoint",
        folder.string(), checkpoint::summarize_names(missing));
  }
  log::info("weights: {} of {} tensors from {}", wanted.size() - missing.size(), wanted.size(),
            folder.string());
  if (!weights_->inherited().empty())
    log::info("started from the dense layer's weights: {}",
              checkpoint::summarize_names(weights_->inherited()));
  if (!missing.empty()) {
    // A new head is the point of fine-tuning. Anything else that is missing is probably a mistake.
    const bool expected =
        std::ranges::all_of(missing, [&](const std::string& name) { return model_.is_new(name); });
    log::write(expected ? log::Level::kInfo : log::Level::kWarning,
               fmt::format("missing from the weights, so newly initialised: {}",
                           checkpoint::summarize_names(missing)));
  }
  if (!weights_->unused().empty())
    log::info("unused in the weights: {}", checkpoint::summarize_names(weights_->unused()));
}

// Without a config.json, only the tensors' names can show that the depth or the norms' places are not the
// config's.
void Job::refuse_other_architecture(const fs::path& folder) const {
  const auto without_digits = [](std::string name) {
    std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
    return name;
  };
  std::set<std::string> kinds;
  for (const params::TensorSpec* tensor : model_.tensors()) kinds.insert(without_digits(tensor->name));
  std::vector<std::string> odd;
  std::ranges::copy_if(weights_->missing(), std::back_inserter(odd),
                       [&](const std::string& name) { return !model_.is_new(name); });
  std::ranges::copy_if(weights_->unused(), std::back_inserter(odd), [&](const std::string& name) {
    return kinds.contains(without_digits(name)) ||
           kinds.contains(without_digits(model_.base_prefix + "." + name));
  });
  if (odd.empty()) return;
  throw InputError(
      "the weights in {} are not the config's model: only one of them has {}. Check model.layers and "
      "model.pre_layer_norm, or put the weights' config.json beside them",
      folder.string(), checkpoint::summarize_names(odd));
}

std::vector<checkpoint::TensorSpec> Job::stored_tensors() const {
  std::vector<checkpoint::TensorSpec> stored;
  for (const params::TensorSpec* tensor : model_.tensors())
    stored.push_back({tensor->name, tensor->shape, tensor->ancestor});
  return stored;
}

}  // namespace dstrain::engine
