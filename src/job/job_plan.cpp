// How a Job opens for a plan: with what is at hand and quick to read.

#include "base/units.h"
#include "checkpoint/hub_cache.h"
#include "data/splits/folder_listing.h"
#include "job/catalog.h"
#include "job/job.h"
#include "plan/limits.h"

namespace dstrain::job {
namespace {

/// The size of the data's files, as far as they exist.
std::int64_t bytes_on_disk(const config::Config& config) {
  const data::DataFormat* format = task_of(config.model).format;
  std::int64_t total = 0;
  for (const std::vector<std::string>* sources : {&config.data.train, &config.data.eval}) {
    for (const std::string& source : *sources) {
      total += plan::bytes_under(source);
      if (format == nullptr || !data::is_pattern(source)) continue;
      for (const data::ListedFile& file :
           data::list_matches(source, data::Split::kTrain, *format, config).files)
        total += plan::bytes_under(file.path);
    }
  }
  return total;
}

}  // namespace

Job Job::for_plan(const comm::World& world, config::Settings settings, const data::CacheRequest& cache) {
  Job job(std::move(settings), cache, Sources(data::Split::kTrain));
  job.open_on_all_ranks(world, [&] {
    if (const std::optional<fs::path> folder = job.find_model_sizes()) job.read_weights_config(*folder);
    const std::optional<std::string> tokenizer = job.config().data.tokenizer;
    tasks::TaskRequest request = job.task_request(std::nullopt, /*with_training_data=*/true);
    if (tokenizer)
      request.tokenizer = checkpoint::find_pretrained(*tokenizer, checkpoint::Content::kTokenizer);
    job.open_task_if_at_hand(request);
    models::ModelInputs& inputs = job.inputs_;
    inputs.vocabulary_size = job.task_->vocabulary_size();
    inputs.classes = job.task_->class_names();
    if (tokenizer && !request.tokenizer) {
      const auto usual = family_of(job.config().model).usual_vocabulary;
      if (usual != nullptr) inputs.vocabulary_size = usual(job.config().model);
      if (inputs.pretrained) inputs.vocabulary_size = inputs.pretrained->size("vocab_size");
      job.assumptions_.push_back(fmt::format("the tokenizer of {}, which is not here, has {} tokens",
                                             *tokenizer, format_count(inputs.vocabulary_size)));
    }
    inputs.tokenizer = models::ModelInputs::Source::kWeights;
    job.build_model();
    job.announce_model();
    job.refuse_if_all_frozen();
  });
  return job;
}

std::optional<fs::path> Job::find_model_sizes() {
  const std::optional<std::string>& pretrained = config().model.pretrained;
  if (!pretrained) return std::nullopt;
  if (fs::is_directory(*pretrained)) return *pretrained;
  for (const checkpoint::Content content : {checkpoint::Content::kWeights, checkpoint::Content::kTokenizer}) {
    const std::optional<fs::path> folder = checkpoint::find_pretrained(*pretrained, content);
    if (folder && fs::exists(*folder / "config.json")) return folder;
  }
  // A model that takes its sizes from the weights cannot be planned without them, and neither can weights of
  // which nothing says what model they are.
  const bool is_unknown = !settings_.is_given("model.name") && preset_with_weights(*pretrained) == nullptr;
  if ((config().data.tokenizer && config().model.needs_weights_config) || is_unknown)
    return checkpoint::locate_pretrained(*pretrained);
  assumptions_.push_back(
      fmt::format("the weights of {}, which are not here, have the config's sizes", *pretrained));
  return std::nullopt;
}

// Without its data, a task still knows its vocabulary and how it forms batches.
void Job::open_task_if_at_hand(tasks::TaskRequest request) {
  constexpr std::int64_t kQuickToTokenise = std::int64_t{8} << 20U;
  constexpr std::int64_t kQuickToRead = std::int64_t{1} << 30U;
  config::Config quick = config();
  const std::int64_t bytes = bytes_on_disk(quick);
  quick.data.require_cache = bytes > kQuickToTokenise;
  std::string reason = "is too large to read for a plan";
  if (quick.data.tokenizer && !request.tokenizer) {
    reason = "cannot be read without the tokenizer";
  } else if (bytes <= kQuickToRead) {
    try {
      task_ = task_of(quick.model).open(quick, request);
    } catch (const InputError&) {
      reason = quick.data.require_cache ? "is not in the cache that `dstrain prepare` builds"
                                        : "is missing or faulty (see `dstrain check --inputs`)";
    }
  }
  if (task_) return settings_.add({.training_samples = task_->sample_count(tasks::Split::kTrain)});
  assumptions_.push_back("samples are as long as they can be and the data takes no memory, since it " +
                         reason);
  request.with_training_data = false;
  quick.data.eval.clear();
  quick.data.eval_fraction = 0;
  task_ = task_of(quick.model).open(quick, request);
}

}  // namespace dstrain::job
