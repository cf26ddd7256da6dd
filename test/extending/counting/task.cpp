// A whole task, as small as one can be: a sample counts upwards from its index, modulo data.modulus.

#include <algorithm>
#include <numbers>

#include "models/heads.h"
#include "tasks/prediction.h"

namespace dstrain::tasks::counting {
namespace {

constexpr std::int32_t kLength = 8;

void declare(config::KeyTable& keys) {
  keys.section("data");
  keys.experiment("modulus", config::rules::whole(2, 1000), "10", "Where counting starts again")
      .saved_with_model();
}

config::Options read(config::Values& values, const config::Model& /*model*/) {
  return config::Options::of(values.take("data.modulus").integer());
}

class Counting final : public Task {
 public:
  Counting(const config::Config& config, const TaskRequest& request)
      : modulus_(config.data.options.as<std::int64_t>()),
        trains_(request.with_training_data),
        scores_(!config.data.eval.empty()) {}

  // Its samples.
  [[nodiscard]] std::int64_t vocabulary_size() const override { return modulus_; }
  [[nodiscard]] Batching batching() const override { return {.length = kLength}; }
  [[nodiscard]] std::uint64_t fingerprint(Split split) const override { return sample_count(split); }
  [[nodiscard]] std::vector<std::string> describe() const override {
    return {fmt::format("data: counting modulo {}", modulus_)};
  }
  [[nodiscard]] std::int64_t sample_count(Split split) const override {
    return (split == Split::kTrain ? trains_ : scores_) ? modulus_ : 0;
  }
  [[nodiscard]] std::int32_t token_count(Split /*split*/, std::int64_t /*index*/) const override {
    return kLength;
  }
  [[nodiscard]] std::int64_t label_count(std::int64_t /*index*/) const override { return kLength; }
  [[nodiscard]] std::string sample_name(std::int64_t index) const override {
    return fmt::format("from {}", index);
  }
  [[nodiscard]] std::int64_t input_size(const params::BatchShape& shape) const override {
    return ops::PackedBatch::buffer_size(shape);
  }

  void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const override {
    std::vector<std::int32_t> numbers(modulus_ + kLength);
    for (std::int32_t i = 0; i < std::ssize(numbers); ++i)
      numbers[i] = i % static_cast<std::int32_t>(modulus_);
    std::vector<ops::PackedBatch::Sequence> sequences(batch.samples.size());
    std::ranges::transform(batch.samples, sequences.begin(), [&](const Sample& sample) {
      const std::span run = std::span(numbers).subspan(sample.index, kLength + 1);
      return ops::PackedBatch::Sequence{.tokens = run.first(kLength),
                                        .second_segment = kLength,
                                        .sample = sample.place,
                                        .targets = run.last(kLength)};
    });
    ops::PackedBatch::write(batch.shape, sequences, buffer);
  }

  // Its score.
  [[nodiscard]] std::string reduce(const MicroBatch& /*batch*/, const at::Tensor& losses) const override {
    return to_bytes(std::vector{losses.sum().item<double>()});
  }

  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& /*folder*/) const override {
    double nats = 0;
    for (const double part : from_bytes<double>(records)) nats += part;
    return {modulus_, {{"bits", nats / std::numbers::ln2 / static_cast<double>(modulus_ * kLength)}}};
  }

  // Its prediction.
  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    if (!query.flags.contains("--after")) query.refuse();
    const auto number =
        static_cast<std::int32_t>(static_cast<std::int64_t>(query.number("--after", 0)) % modulus_);
    const std::vector<Candidate> next =
        likeliest(logits_at(model, *this, std::span(&number, 1), 0), query.top,
                  [](std::int32_t id) { return std::to_string(id); });
    return {next.front().text, {next}, {{"next", next.front().id}}};
  }

 private:
  std::int64_t modulus_;
  bool trains_;
  bool scores_;
};

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<Counting>(config, request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = {.name = "counting",
                     .head = models::heads::kNextToken,
                     .declare = declare,
                     .read = read,
                     .recipe = R"({"data": {"train": "synthetic"}})",
                     .scores = {{"bits", config::Score::Better::kLower}}},
          .open = open,
          .flags = {{"--after", "A number to count on from", QueryFlag::Type::kWhole, 0, 1000}},
          .usage = "counts. Give it --after"};
}

}  // namespace dstrain::tasks::counting
