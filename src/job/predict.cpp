#include "job/predict.h"

#include <numeric>

#include "base/hash.h"
#include "base/log.h"
#include "base/units.h"
#include "data/progress_meter.h"
#include "job/opened_model.h"
#include "tasks/input_file.h"

namespace dstrain::job {
namespace {

constexpr const char* kTruncated = "truncated";

/// Reads all of the input, so that a flaw in it is found before any weights are loaded.
std::int64_t count_rows(const comm::World& world, const fs::path& input, const tasks::InputFormat& format) {
  std::int64_t count = 0;
  std::uint64_t hash = 0;
  world.together([&] {
    const log::Quiet quiet;  // The second reading warns of the same.
    tasks::read_input(input, format, [&](const tasks::InputRow& row) {
      count = row.number;
      hash = hash_text(tasks::dump(row.fields), hash);
    });
    if (count == 0) throw InputError("{} has no rows", input.string());
  });
  if (world.any(hash != world.broadcast(hash)))
    throw InputError("the ranks did not all read the same {}. Give every host the same file", input.string());
  return count;
}

std::string line_of(const tasks::InputRow& row, const tasks::Prediction& prediction) {
  nlohmann::ordered_json line = {{"row", row.number}};
  if (!row.id.is_null()) line["id"] = row.id;
  line.update(prediction.json);
  if (prediction.is_truncated) line[kTruncated] = true;
  return tasks::dump(line) + "\n";
}

}  // namespace

tasks::Prediction predict(config::Request request, tasks::Query query) {
  OpenedModel model(std::move(request), std::move(query), /*reads_file=*/false);
  return model.task().predict(model.query(), model);
}

// Every rank reads all rows. Consecutive batches go to the ranks in turn, so a batch has the same rows, and
// the same result, at any rank count.
std::int64_t predict_file(const comm::World& world, config::Request request, tasks::Query query,
                          const fs::path& input, const std::function<void(std::string_view)>& write) {
  std::optional<OpenedModel> model;
  world.together([&] { model.emplace(std::move(request), std::move(query), /*reads_file=*/true); });
  const tasks::InputFormat format = model->task().input_format();
  const std::int64_t count = count_rows(world, input, format);
  model->open_device(world);

  const std::int64_t batch_size = format.is_batched ? model->query().batch_size : 1;
  data::ProgressMeter meter(fmt::format("answering {} rows", format_count(count)));
  std::vector<tasks::InputRow> batch;
  std::int64_t truncated = 0;
  const auto answer_batch = [&] {
    const std::vector<tasks::Prediction> predictions =
        model->task().predict_rows(batch, model->query(), *model);
    DS_ASSERT(predictions.size() == batch.size());
    std::string lines;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      lines += line_of(batch[i], predictions[i]);
      truncated += predictions[i].is_truncated ? 1 : 0;
    }
    batch.clear();
    return lines;
  };
  const auto end_round = [&](std::int64_t rows_done) {
    std::string own;
    world.together([&] { own = batch.empty() ? "" : answer_batch(); });
    const std::vector<std::string> of_ranks = world.all_gather(own);
    world.on_leader([&] { std::ranges::for_each(of_ranks, write); });
    meter.show(static_cast<double>(rows_done) / static_cast<double>(count));
  };
  std::int64_t last = 0;
  tasks::read_input(input, format, [&](tasks::InputRow row) {
    last = row.number;
    if ((last - 1) / batch_size % world.size() == world.rank()) batch.push_back(std::move(row));
    if (last % (batch_size * world.size()) == 0 || last == count) end_round(last);
  });
  if (last != count) throw InputError("{} changed while it was being read", input.string());

  const std::vector<std::int64_t> of_ranks = world.all_gather(truncated);
  if (const std::int64_t all = std::reduce(of_ranks.begin(), of_ranks.end()); all > 0)
    log::warn("rows too long to be read whole: {}. Their lines have \"{}\"", format_count(all), kTruncated);
  return count;
}

}  // namespace dstrain::job
