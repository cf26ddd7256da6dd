#include "checkpoint/pretrained.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"
#include "checkpoint/model_folder.h"

namespace dstrain::checkpoint {
namespace {

/// Maps each tensor's stored name to the shard that holds it.
std::map<std::string, std::string> read_index(const fs::path& path) {
  std::map<std::string, std::string> shards;
  for (const auto& [name, shard] :
       JsonNode::read(path, "fetch or write the file again").at("weight_map").members()) {
    shard.require(shard.is_text() && is_plain_file_name(shard.text()),
                  "the name of a file in the same folder");
    shards.emplace(name, shard.text());
  }
  return shards;
}

/// The best of the names under which a tensor may be stored that `stored` has. An empty name matches nothing.
std::optional<std::string> find_spelling(const std::map<std::string, std::size_t>& stored,
                                         const std::string& name, std::string_view base_prefix) {
  if (name.empty()) return std::nullopt;
  const std::string prefix = fmt::format("{}.", base_prefix);
  for (const std::string& spelling :
       {name, name.starts_with(prefix) ? name.substr(prefix.size()) : prefix + name}) {
    if (stored.contains(spelling)) return spelling;
    const std::string stem = spelling.substr(0, spelling.rfind('.'));
    if (spelling.ends_with(".weight") && stored.contains(stem + ".gamma")) return stem + ".gamma";
    if (spelling.ends_with(".bias") && stored.contains(stem + ".beta")) return stem + ".beta";
  }
  return std::nullopt;
}

}  // namespace

PretrainedWeights::PretrainedWeights(const fs::path& folder, std::span<const TensorEntry> wanted,
                                     std::string_view base_prefix) {
  const FileOfTensor stored = open_files(folder);
  const auto find = [&](const std::string& name) { return find_spelling(stored, name, base_prefix); };
  std::set<std::string> used;
  for (const TensorEntry& spec : wanted) {
    std::optional<std::string> name = find(spec.name);
    if (const std::optional<std::string> tied = find(spec.tied_name)) {
      if (name) tied_pairs_.emplace_back(Match{stored.at(*name), *name}, Match{stored.at(*tied), *tied});
      name = name.value_or(*tied);
      used.insert(*tied);
    }
    if (!name && find(spec.ancestor)) {
      name = find(spec.ancestor);
      inherited_.push_back(spec.name);
    }
    if (!name || spec.is_new) {
      missing_.push_back(spec.name);
      continue;
    }
    const Match match{.file = stored.at(*name), .stored_name = *name};
    if (const Shape& shape = shape_of(match); shape != spec.shape) {
      throw InputError(
          "{}: tensor '{}' has shape {}, but the model needs {}; make the model's sizes and its tokenizer "
          "agree with these weights, or choose other weights",
          source_of(match), *name, format_shape(shape), format_shape(spec.shape));
    }
    matches_.emplace(spec.name, match);
    used.insert(*name);
  }
  for (const auto& [name, file] : stored) {
    if (!used.contains(name) && (checkpoint_ || is_readable_as_float(files_[file].tensors().at(name).dtype)))
      unused_.push_back(name);
  }
  if (matches_.empty() && !wanted.empty()) {
    throw InputError(
        "{} holds none of the model's tensors, such as '{}', but {}; choose weights of this architecture",
        folder.string(), wanted.front().name,
        unused_.empty() ? "no weights at all" : summarize_names(unused_));
  }
}

PretrainedWeights::FileOfTensor PretrainedWeights::open_files(const fs::path& folder) {
  FileOfTensor stored;
  if (is_checkpoint(folder)) {
    for (const SavedTensor& tensor : checkpoint_.emplace(folder).manifest().tensors)
      stored.emplace(tensor.name, 0);
    return stored;
  }
  std::error_code absent;
  const fs::path index = folder / kShardIndexFile;
  // As in Transformers, the single file wins over an index beside it.
  if (fs::exists(folder / kWeightsFile, absent) || !fs::exists(index, absent)) {
    for (const auto& entry :
         files_.emplace_back(folder / (is_adapter(folder) ? kAdapterWeightsFile : kWeightsFile)).tensors())
      stored.emplace(entry.first, 0);
    return stored;
  }
  std::map<std::string, std::size_t> opened;
  for (const auto& [name, shard] : read_index(index)) {
    const auto [entry, is_new] = opened.try_emplace(shard, files_.size());
    if (is_new && !fs::is_regular_file(folder / shard, absent)) {
      throw InputError("{} puts tensor '{}' in {}, which is missing; fetch the model again", index.string(),
                       printable_name(name), shard);
    }
    if (is_new) files_.emplace_back(folder / shard);
    if (!files_[entry->second].tensors().contains(name)) {
      throw InputError("{} puts tensor '{}' in {}, which does not hold it; fetch the model again",
                       index.string(), printable_name(name), shard);
    }
    stored.emplace(name, entry->second);
  }
  return stored;
}

const Shape& PretrainedWeights::shape_of(const Match& match) const {
  return checkpoint_ ? checkpoint_->find(match.stored_name)->shape
                     : files_[match.file].float_tensor(match.stored_name).shape;
}

std::string PretrainedWeights::source_of(const Match& match) const {
  return checkpoint_ ? checkpoint_->folder() : files_[match.file].path();
}

void PretrainedWeights::refuse_untied() const {
  constexpr std::int64_t kSampleSize = 1 << 16;
  const auto sample = [&](const Match& match) {
    std::vector<float> values(std::min(kSampleSize, element_count(shape_of(match))));
    read(match, 0, values);
    return values;
  };
  for (const auto& [one, other] : tied_pairs_) {
    if (sample(one) == sample(other)) continue;
    throw InputError(
        "{}: the tensors '{}' and '{}' differ, and this model has one tensor for both. Choose weights whose "
        "output layer is tied to the token embedding",
        source_of(one), one.stored_name, other.stored_name);
  }
}

void PretrainedWeights::read(const Match& match, std::int64_t first_element, std::span<float> values) const {
  const auto& [file, name] = match;
  if (checkpoint_) {
    checkpoint_->read("", name, first_element, values);
  } else {
    files_[file].read(name, first_element, values);
  }
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) {
    throw InputError(
        "{}: element {} of tensor '{}' is {}; these weights are damaged or come from a run that diverged, "
        "so choose others",
        source_of(match), first_element + (bad - values.begin()), name, *bad);
  }
}

}  // namespace dstrain::checkpoint
