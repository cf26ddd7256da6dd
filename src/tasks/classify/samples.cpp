#include "tasks/classify/samples.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "data/splits/hold_out.h"

namespace dstrain::tasks::classify {
namespace {

using data::ImageSet;

Samples choose_samples(Split split, std::shared_ptr<const ImageSet> set, const config::Data& options) {
  std::vector<data::Example> examples(set->size());
  for (std::int64_t image = 0; options.eval_fraction > 0 && image < set->size(); ++image)
    examples[image] = {set->hash_of(image), set->label_of(image)};
  return {std::move(set), data::examples_of(split, examples, options)};
}

/// Listing CIFAR's files has done this already, a file at a time.
void leave_out_evaluated(Samples& train, const Samples& eval) {
  if (!train.set || !eval.set || (train.set->is_cifar() && eval.set->is_cifar())) return;
  std::unordered_set<std::uint64_t> evaluated;
  for (const std::int64_t image : eval.images) evaluated.insert(eval.set->hash_of(image));
  std::vector<fs::path> left_out;
  std::erase_if(train.images, [&](std::int64_t image) {
    const bool is_evaluated = evaluated.contains(train.set->hash_of(image));
    if (is_evaluated) left_out.emplace_back(train.set->name_of(image));
    return is_evaluated;
  });
  if (train.images.empty()) {
    throw InputError(
        "data.eval has every image of {}, which leaves none to train on. Name other images in data.eval, or "
        "remove it and set data.eval_fraction to hold some out",
        train.set->origin());
  }
  if (!left_out.empty())
    log::info("data.train: left out because data.eval has the same image: {}", data::first_of(left_out));
}

/// A set's labels as `Classes` takes them.
struct SetLabels {
  /// CIFAR's labels are numbers, so they count the classes of a data.labels that lacks some of CIFAR's names.
  SetLabels(const ImageSet& set, const std::vector<std::string>& given) : position(set.classes().size()) {
    const std::vector<data::ImageClass>& classes = set.classes();
    const auto is_given = [&](const data::ImageClass& each) {
      return std::ranges::count(given, each.name) > 0;
    };
    const bool are_numbers = set.is_cifar() && !given.empty() && !std::ranges::all_of(classes, is_given);
    std::vector<bool> is_used(classes.size(), !set.is_cifar());
    for (std::int64_t image = 0; image < set.size(); ++image) is_used[set.label_of(image)] = true;
    for (std::size_t label = 0; label < classes.size(); ++label) {
      if (set.is_cifar()) found.declared.push_back(classes[label].name);
      position[label] = found.used.size();
      if (is_used[label])
        found.used.push_back(
            {are_numbers ? std::to_string(label) : classes[label].name, classes[label].place});
    }
  }

  FoundLabels found;
  std::vector<std::size_t> position;  ///< Of each of the set's classes, in `found.used`.
};

/// Runs on CIFAR's own images and labels keep the fingerprint that they have always had.
std::uint64_t fingerprint_of(const Samples& samples, const Classes& classes) {
  const ImageSet& set = *samples.set;
  if (const data::Images* own = set.in_memory();
      own != nullptr && std::ranges::equal(own->labels, samples.labels))
    return own->fingerprint();
  std::vector<std::uint64_t> hashes(samples.size());
  std::ranges::transform(samples.images, hashes.begin(),
                         [&](std::int64_t image) { return set.hash_of(image); });
  return hash_bytes(std::as_bytes(std::span(hashes)),
                    hash_bytes(std::as_bytes(std::span(samples.labels)), classes.fingerprint()));
}

void label_samples(Samples& samples, const Classes& classes, const std::vector<std::string>& given) {
  if (!samples.set) return;
  const SetLabels labels(*samples.set, given);
  const std::vector<std::int32_t> ids = classes.ids_of(labels.found);
  for (const std::int64_t image : samples.images)
    samples.labels.push_back(ids[labels.position[samples.set->label_of(image)]]);
  samples.fingerprint = fingerprint_of(samples, classes);
}

}  // namespace

LabelledImages::LabelledImages(const config::Config& config, const TaskRequest& request) {
  const auto& options = config.data.options.as<Options>();
  const auto open = [&](Split source) {
    return std::make_shared<const ImageSet>(source, options.input.resize, options.labels, config,
                                            request.cache);
  };
  std::optional<SetLabels> training;
  if (request.with_training_data) {
    train = choose_samples(Split::kTrain, open(Split::kTrain), config.data);
    training.emplace(*train.set, options.labels);
  }
  classes = Classes(options.labels, request.weights_classes, training ? &training->found : nullptr);
  if (data::has_evaluation(config.data)) {
    const Split source = data::source_of(Split::kEval, config.data);
    eval = choose_samples(Split::kEval, source == Split::kTrain && train.set ? train.set : open(source),
                          config.data);
  }
  leave_out_evaluated(train, eval);
  label_samples(train, classes, options.labels);
  label_samples(eval, classes, options.labels);
}

}  // namespace dstrain::tasks::classify
