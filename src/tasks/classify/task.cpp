// Image classification: its micro-batches, its scores, and the labels of image files.

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "base/units.h"
#include "data/images/image_file.h"
#include "data/images/image_tree.h"
#include "data/parallel.h"
#include "data/sample_order.h"
#include "ops/images.h"
#include "tasks/class_scores.h"
#include "tasks/classify/samples.h"

namespace dstrain::tasks::classify {
namespace {

using ops::ImageBatch;

constexpr const char* kPathField = "path";

/// The images of a folder and its subfolders, one image, or those that a text file lists, one on each line.
bool read_image_paths(const fs::path& input, const RowVisitor& visit) {
  const auto add = [&](const fs::path& path, const std::string& id, const std::string& place) {
    visit({.place = place, .id = id, .fields = {{kPathField, path.string()}}});
  };
  if (fs::is_directory(input)) {
    const std::vector<fs::path> images = data::ImageTree::of(input).all_images();
    if (images.empty()) throw InputError("the folder {} has no image", input.string());
    for (const fs::path& path : images) add(path, path.lexically_relative(input), "");
  } else if (data::has_image_extension(input)) {
    add(input, input.filename(), "");
  } else {
    std::istringstream lines(read_text_file(input, data::kMaxLoadedBytes));
    std::int64_t number = 0;
    for (std::string line; ++number, std::getline(lines, line);) {
      line.erase(line.find_last_not_of(" \t\r") + 1);
      if (!line.empty()) add(line, line, fmt::format("{}, line {}", input.string(), number));
    }
  }
  return true;
}

class Classify final : public Task {
 public:
  Classify(const config::Config& config, const TaskRequest& request)
      : input_(config.data.options.as<Options>().input),
        data_(config, request),
        order_(std::max<std::int64_t>(data_.train.size(), 1), config.train.seed, config.batch.global),
        is_resident_(is_in_memory(data_.train) && is_in_memory(data_.eval)) {}

  /// A plan that has not read the data takes ten classes.
  [[nodiscard]] std::int64_t vocabulary_size() const override {
    return data_.classes.size() > 0 ? data_.classes.size() : 10;
  }
  [[nodiscard]] std::vector<std::string> class_names() const override { return data_.classes.names(); }
  [[nodiscard]] const models::ImageInput* image_input() const override { return &input_; }
  [[nodiscard]] Batching batching() const override { return {}; }
  [[nodiscard]] std::uint64_t fingerprint(Split split) const override { return data_.of(split).fingerprint; }

  [[nodiscard]] std::vector<std::string> describe() const override {
    std::vector<std::string> lines;
    for (const Split split : {Split::kTrain, Split::kEval}) {
      const Samples& samples = data_.of(split);
      if (!samples.set) continue;
      const std::string size =
          samples.set->in_memory() != nullptr ? "" : fmt::format(" at {0} x {0}", input_.resize.side);
      lines.push_back(fmt::format("{}: images {}{}, from {}{}", title_of(split), format_count(samples.size()),
                                  size, samples.set->origin(), describe_cache(samples.set->cache_status())));
    }
    if (data_.train.set) lines.push_back(data_.classes.describe());
    return lines;
  }

  [[nodiscard]] std::int64_t sample_count(Split split) const override { return data_.of(split).size(); }
  [[nodiscard]] std::int32_t token_count(Split /*split*/, std::int64_t /*index*/) const override { return 1; }
  [[nodiscard]] std::int64_t label_count(std::int64_t /*index*/) const override { return 1; }
  [[nodiscard]] std::string sample_name(std::int64_t index) const override {
    return data_.train.set->name_of(data_.train.images[index]);
  }

  [[nodiscard]] std::int64_t input_size(const params::BatchShape& shape) const override {
    return ImageBatch::buffer_size(shape, is_resident_ ? 0 : image_bytes());
  }

  void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const override {
    const Samples& samples = data_.of(batch.split);
    std::vector<ImageBatch::Image> chosen(batch.samples.size());
    std::ranges::transform(batch.samples, chosen.begin(), [&](const Sample& sample) -> ImageBatch::Image {
      return {static_cast<std::int32_t>(sample.index), samples.labels[sample.index]};
    });
    ImageBatch::write(batch.shape, chosen, buffer);
    if (is_resident_) return;

    constexpr std::int64_t kBytesWorthAThread = std::int64_t{4} << 20U;
    const auto read = [&](std::size_t row) {
      samples.set->read(
          samples.images[chosen[row].index],
          ImageBatch::pixels_in(buffer, batch.shape, static_cast<std::int64_t>(row), image_bytes()));
    };
    data::parallel_for(chosen.size(), read, kernels::divide_up(kBytesWorthAThread, image_bytes()));
    if (batch.step > 0) prefetch_next_step(batch);
  }

  [[nodiscard]] at::Tensor resident_data(Split split) const override {
    const Samples& samples = data_.of(split);
    if (!is_resident_ || !samples.set) return {};
    // A view, which nothing writes to.
    const at::Tensor all = at::from_blob(const_cast<std::uint8_t*>(samples.set->in_memory()->pixels.data()),
                                         {samples.set->size(), image_bytes()}, at::kByte);
    return samples.size() == samples.set->size() ? all : all.index_select(0, at::tensor(samples.images));
  }

  [[nodiscard]] std::vector<std::pair<std::string, std::string>> model_files() const override {
    if (input_.resize.rule != data::Resize::Rule::kConvNext) return {};
    return {{models::kPreprocessorFile, models::preprocessor_text(input_)}};
  }

  [[nodiscard]] std::string reduce(const MicroBatch& batch, const at::Tensor& output) const override {
    const at::Tensor logits = output.to(at::kFloat).contiguous();
    std::vector<ClassOutcome> outcomes;
    for (const auto* row = logits.const_data_ptr<float>(); const Sample& sample : batch.samples) {
      outcomes.push_back(
          outcome_of(sample.index, data_.eval.labels[sample.index], std::span(row, data_.classes.size())));
      row += logits.size(1);
    }
    return to_bytes(outcomes);
  }

  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& /*folder*/) const override {
    return score_classes(from_bytes<ClassOutcome>(records), data_.classes);
  }

  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    if (!query.flags.contains("--image")) query.refuse();
    const InputRow row{.fields = {{kPathField, query.flags.at("--image")}}};
    return predict_rows(std::span(&row, 1), query, model).front();
  }

  [[nodiscard]] InputFormat input_format() const override { return {.read_own = read_image_paths}; }

  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    const params::BatchShape shape{.rows = std::ssize(rows), .samples = std::ssize(rows), .length = 1};
    std::vector<std::int32_t> inputs(ImageBatch::buffer_size(shape, image_bytes()));
    ImageBatch::write(shape, std::vector<ImageBatch::Image>(rows.size(), {.index = 0}), inputs);
    const auto decode = [&](std::size_t row) {
      data::resize_image(read_image_of(rows[row]), input_.resize,
                         ImageBatch::pixels_in(inputs, shape, static_cast<std::int64_t>(row), image_bytes()));
    };
    data::parallel_for(rows.size(), decode, /*grain=*/1);
    std::vector<Prediction> predictions;
    for (const at::Tensor& logits : model.run(shape, inputs, {}, std::nullopt, nullptr).unbind())
      predictions.push_back(class_prediction(logits, data_.classes, query.top));
    return predictions;
  }

 private:
  static bool is_in_memory(const Samples& samples) {
    return !samples.set || samples.set->in_memory() != nullptr;
  }

  static data::Picture read_image_of(const InputRow& row) try {
    return data::read_image(row.text(kPathField));
  } catch (const InputError& error) {
    if (row.place.empty()) throw;
    throw InputError("{}: {}", row.place, error.what());
  }

  [[nodiscard]] std::int64_t image_bytes() const { return input_.resize.stored_bytes(); }

  /// A micro-batch has the same places in every step, so the disk can fetch its next images meanwhile.
  void prefetch_next_step(const MicroBatch& batch) const {
    const std::vector<std::int64_t> next = order_.samples_of_step(batch.step);  // It counts steps from 0.
    for (const Sample& sample : batch.samples) {
      if (sample.place < std::ssize(next)) data_.train.set->prefetch(data_.train.images[next[sample.place]]);
    }
  }

  models::ImageInput input_;
  LabelledImages data_;
  data::SampleOrder order_;
  bool is_resident_;  ///< Whether all images are on the device. If not, each micro-batch brings its own.
};

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<Classify>(config, request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = schema(),
          .open = open,
          .flags = {{"--image", "An image to label", QueryFlag::Type::kFile}},
          .usage = "labels images. Give it --image, or a folder of them as --input"};
}

}  // namespace dstrain::tasks::classify
