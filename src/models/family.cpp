#include "models/family.h"

#include "base/error.h"
#include "base/log.h"

namespace dstrain::models {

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

void ModelInputs::describe_decoder_classifier(std::string_view stem, HubConfig::Draft& draft) const {
  draft.architecture = fmt::format("{}{}", stem, kForTextClasses);
  describe_text_classes(draft);
  if (token_ids.contains("pad_token_id")) draft.values["pad_token_id"] = token_ids.at("pad_token_id");
}

std::vector<config::Recipe> decoder_recipes(const std::vector<std::string>& layers) {
  return {{heads::kNextToken, layers}, {heads::kTextClass, layers}};
}

kernels::Gelu gelu_of(const HubConfig& pretrained, const std::string& key, const std::string& fallback) {
  const std::string name = pretrained.text(key, fallback);
  if (name == "gelu" || name == "gelu_python") return kernels::Gelu::kExact;
  if (name != "gelu_new" && name != "gelu_pytorch_tanh" && name != "gelu_fast")
    pretrained.require(key, fallback);
  return kernels::Gelu::kTanh;
}

}  // namespace dstrain::models
