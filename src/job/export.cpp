#include "job/export.h"

#include "base/log.h"
#include "checkpoint/checkpoint_dir.h"
#include "job/catalog.h"
#include "job/model_request.h"
#include "job/trained_model.h"
#include "job/valid_checkpoint.h"
#include "job/weights.h"
#include "lora/merge.h"
#include "monitor/run_folder.h"

namespace dstrain::job {
namespace {

bool holds_adapter(const fs::path& source) {
  return checkpoint::find_pretrained(source.string(), checkpoint::Content::kAdapter) ||
         checkpoint::is_adapter(
             checkpoint::newest_checkpoint_in(source).value_or(monitor::RunFolder::model_in(source)));
}

Job open_for_merging(const comm::World& world, const ExportRequest& asked) {
  config::Request request{
      .overrides = {"data.eval=false", "data.eval_fraction=null", "model.moe.ep_size=null", "debug=null"}};
  if (asked.base) request.overrides.push_back(override_of("model.pretrained", *asked.base));
  request = with_trained_model(world, request, asked.source, {});
  const log::Quiet quiet;
  return Job::for_evaluation(world, config::Settings(request, catalog()), {});
}

fs::path export_merged(const comm::World& world, const ExportRequest& request) {
  const Job job = open_for_merging(world, request);
  verify_starting_checkpoints(world, job);
  lora::MergedWeights merged(job.model(), std::bind_front(starting_weights, std::cref(job)));
  checkpoint::export_model({.tensors = job.stored_tensors(),
                            .read = std::bind_front(&lora::MergedWeights::read, &merged),
                            .files = job.merged_model_files()},
                           request.folder, request.format);
  return job.config().train.init_from.value_or(request.source);
}

}  // namespace

fs::path export_model(const ExportRequest& request) {
  const comm::World world = comm::World::alone();
  if (holds_adapter(request.source)) return export_merged(world, request);
  const auto refuse_base = [&] {
    if (request.base)
      throw InputError("{} is a whole model, and has no base. Leave out --base", request.source);
  };
  if (const fs::path model = request.source;
      fs::exists(model / checkpoint::kWeightsFile) && fs::exists(model / "config.json")) {
    refuse_base();
    checkpoint::export_model_folder(model, request.folder, request.format);
    return model;
  }
  const checkpoint::Reader reader = open_named_checkpoint(world, request.source, "CHECKPOINT");
  refuse_base();
  checkpoint::export_model(reader, request.folder, request.format);
  return reader.folder();
}

}  // namespace dstrain::job
