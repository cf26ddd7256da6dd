#include "models/model.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/log.h"

namespace dstrain::models {
namespace {

bool is_digit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }

bool begins_with(std::string_view name, std::string_view prefix) {
  if (prefix.empty() || !name.starts_with(prefix)) return false;
  return name.size() == prefix.size() || !is_digit(prefix.back()) || !is_digit(name[prefix.size()]);
}

template <class Sets, class Visit>
void for_each_tensor(Sets& sets, const Visit& visit) {
  for (auto& set : sets) {
    for (auto& param : set.params) {
      for (auto& tensor : param.tensors) visit(tensor);
    }
  }
}

}  // namespace

std::vector<const params::TensorSpec*> Model::tensors() const {
  std::vector<const params::TensorSpec*> all;
  for_each_tensor(param_sets, [&](const params::TensorSpec& tensor) { all.push_back(&tensor); });
  return all;
}

std::vector<std::string> Model::unexpected_among(std::span<const std::string> missing) const {
  const auto in_head = [&](const std::string& name) { return is_in_head(name); };
  const bool lacks_whole_head = std::ranges::count_if(missing, in_head) ==
                                std::ranges::count_if(tensors(), in_head, &params::TensorSpec::name);
  std::vector<std::string> unexpected;
  std::ranges::copy_if(missing, std::back_inserter(unexpected), [&](const std::string& name) {
    return in_head(name) ? !lacks_whole_head : !additions.contains(name);
  });
  return unexpected;
}

std::int64_t Model::parameter_count(bool only_frozen) const {
  std::int64_t count = 0;
  for (const params::ParamSet& set : param_sets) {
    if (set.kind == params::ParamSet::Kind::kStatistics) continue;
    for (const params::Param& param : set.params) {
      for (const params::TensorSpec& tensor : param.tensors)
        count += tensor.frozen || !only_frozen ? tensor.count() : 0;
    }
  }
  return count;
}

std::int64_t ModelInputs::embedding_rows() const {
  if (!pretrained) return vocabulary_size;
  constexpr std::int64_t kUsualPadding = 128;
  const std::int64_t rows = pretrained->size("vocab_size");
  const bool too_few = vocabulary_size + kUsualPadding < rows;
  const std::string sizes = fmt::format("the tokenizer has {} tokens, and {} has a \"vocab_size\" of {}",
                                        vocabulary_size, pretrained->file().string(), rows);
  if (vocabulary_size > rows && tokenizer == Source::kWeights) {
    throw InputError(
        "{}. If tokens were added to it, give them rows with Transformers' resize_token_embeddings", sizes);
  }
  if (vocabulary_size > rows || (too_few && tokenizer == Source::kInPlaceOfWeights))
    throw InputError("{}. Set data.tokenizer to the weights' own", sizes);
  if (too_few && tokenizer == Source::kElsewhere) log::warn("{}. Is data.tokenizer the weights' own?", sizes);
  return rows;
}

void ModelInputs::describe_tokenizer(std::initializer_list<const char*> keys, std::string_view usual_class,
                                     HubConfig::Draft& draft) const {
  HubConfig::Values& values = tokenizer == Source::kWeights ? draft.fallbacks : draft.values;
  for (const char* key : keys) {
    if (token_ids.contains(key)) values[key] = token_ids.at(key);
  }
  if (tokenizer == Source::kInPlaceOfWeights) draft.outdated.emplace_back("tokenizer_class");
  if (!tokenizer_class.empty() && tokenizer_class != usual_class)
    draft.values["tokenizer_class"] = tokenizer_class;
}

kernels::Gelu gelu_of(const HubConfig& pretrained, const std::string& key, const std::string& fallback) {
  const std::string name = pretrained.text(key, fallback);
  if (name == "gelu" || name == "gelu_python") return kernels::Gelu::kExact;
  if (name != "gelu_new" && name != "gelu_pytorch_tanh" && name != "gelu_fast")
    pretrained.require(key, fallback);
  return kernels::Gelu::kTanh;
}

void Model::freeze(std::span<const std::string> prefixes) {
  for (const std::string& prefix : prefixes) {
    bool matched = false;
    for_each_tensor(param_sets, [&](params::TensorSpec& tensor) {
      if (begins_with(tensor.name, prefix) || begins_with(tensor.name, base_prefix + "." + prefix)) {
        tensor.frozen = matched = true;
      }
    });
    if (matched) continue;
    const std::vector<const params::TensorSpec*> all = tensors();
    throw InputError(
        "model.freeze has \"{}\", which begins no parameter's name. The names run from {} through {} to {}",
        prefix, all.front()->name, all[all.size() / 2]->name, all.back()->name);
  }
}

}  // namespace dstrain::models
