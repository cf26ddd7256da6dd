#include "models/bert/config_json.h"

#include "base/error.h"

namespace dstrain::models::bert {
namespace {

struct HeadName {
  Head head;
  std::string_view name;
  const char* architecture;  ///< How its class in Transformers ends.
};

constexpr std::array kHeadNames = {HeadName{Head::kSpan, heads::kSpan, "ForQuestionAnswering"},
                                   HeadName{Head::kMaskedLm, heads::kMaskedToken, "ForMaskedLM"},
                                   HeadName{Head::kTextClass, heads::kTextClass, kForTextClasses},
                                   HeadName{Head::kTokenClass, heads::kTokenClass, kForTokenClasses}};

const Type& type_in(const HubConfig& hub) {
  const std::string name = hub.text("model_type", "bert");
  if (const Type* type = type_named(name)) return *type;
  throw InputError(
      R"({}: "model_type" is "{}", and the BERT family has "bert", "megatron-bert", "roberta" and )"
      R"("distilbert". Choose other weights, or another model.name)",
      hub.file().string(), name);
}

/// The key of the dropout before a head's last layer. Null if that has the hidden states' rate, or none.
const char* head_dropout_key(const Type& type, Head head) {
  if (head == Head::kMaskedLm || type.kind == Type::Kind::kMegatronBert) return nullptr;
  if (type.kind != Type::Kind::kDistilBert) return head == Head::kSpan ? nullptr : "classifier_dropout";
  if (head == Head::kTokenClass) return nullptr;
  return head == Head::kSpan ? "qa_dropout" : "seq_classif_dropout";
}

double head_dropout_in(const HubConfig& hub, const Type& type, Head head) {
  double rate = hub.fraction(type.keys.dropout, 0.1);
  const char* key = head_dropout_key(type, head);
  if (key == nullptr) return rate;
  if (type.kind == Type::Kind::kDistilBert) rate = head == Head::kSpan ? 0.1 : 0.2;
  return hub.fraction(key, rate);
}

bool head_has_dropout(const Options& bert) {
  return bert.head != Head::kMaskedLm && (bert.head != Head::kSpan || bert.is(kDistilBert));
}

std::int32_t first_position_in(const HubConfig& hub, const Type& type) {
  return type.kind == Type::Kind::kRoberta ? static_cast<std::int32_t>(hub.count("pad_token_id", 1)) + 1 : 0;
}

void read_details(const HubConfig& hub, Options& bert) {
  const Type& type = bert.type = type_in(hub);
  if (bert.head == Head::kMaskedLm) hub.require("tie_word_embeddings", true);
  bert.ties_embeddings = hub.flag("tie_word_embeddings", true);
  bert.token_types = bert.is(kDistilBert) ? 0 : hub.size("type_vocab_size", bert.token_types);
  if (!bert.is(kDistilBert)) bert.norm_eps = hub.number("layer_norm_eps", bert.norm_eps);
  bert.first_position = first_position_in(hub, type);
  bert.gelu = gelu_of(hub, type.keys.activation, "gelu");
  if (bert.keeps_dropouts) {
    bert.dropout = hub.fraction(type.keys.dropout, 0.1);
    bert.attention_dropout = hub.fraction(type.keys.attention_dropout, 0.1);
  }
  if (bert.token_types == 1 && bert.head == Head::kSpan && !bert.is(kRoberta)) {
    throw InputError("{}: \"type_vocab_size\" is 1, but a question and its context need two token types",
                     hub.file().string());
  }
}

}  // namespace

config::Weights::Keys read_weights(const HubConfig& hub) {
  const Type& type = type_in(hub);
  gelu_of(hub, type.keys.activation, "gelu");
  hub.require("position_embedding_type", "absolute");
  hub.require("is_decoder", false);
  return keys_of({.layers = hub.size(type.keys.layers),
                  .hidden = hub.size(type.keys.hidden),
                  .heads = hub.size(type.keys.heads),
                  .ffn = hub.size(type.keys.ffn),
                  .max_positions = hub.size("max_position_embeddings") - first_position_in(hub, type),
                  .pre_layer_norm = type.kind == Type::Kind::kMegatronBert},
                 {hub.fraction(type.keys.dropout, 0.1), hub.fraction(type.keys.attention_dropout, 0.1),
                  head_dropout_in(hub, type, Head::kSpan), head_dropout_in(hub, type, Head::kTextClass)});
}

Options options_of(const config::Model& config, const ModelInputs& inputs) {
  const auto& keys = config.options.as<TransformerOptions>();
  Options bert{keys, keys.pre_layer_norm ? kMegatronBert : kBert,
               std::ranges::find(kHeadNames, config.head, &HeadName::name)->head, inputs.embedding_rows(),
               inputs.class_count()};
  if (inputs.pretrained) read_details(*inputs.pretrained, bert);
  // Under LoRA the config.json may be the adapter's, and say nothing of the base.
  bert.may_lack_pooler = !inputs.pretrained || config.lora.is_on() ||
                         !inputs.pretrained->architecture().ends_with(kForTextClasses);
  if (head_has_dropout(bert)) {
    bert.head_dropout = inputs.pretrained && bert.keeps_dropouts
                            ? head_dropout_in(*inputs.pretrained, bert.type, bert.head)
                            : bert.dropout;
  }
  return bert;
}

HubConfig::Draft hub_config_of(const Options& bert, const ModelInputs& inputs) {
  const Type& type = bert.type;
  HubConfig::Draft draft{fmt::format("{}{}", type.architecture,
                                     std::ranges::find(kHeadNames, bert.head, &HeadName::head)->architecture),
                         {{"model_type", std::string(type.name)},
                          {"vocab_size", bert.vocabulary},
                          {type.keys.layers, bert.layers},
                          {type.keys.hidden, bert.hidden},
                          {type.keys.heads, bert.heads},
                          {type.keys.ffn, bert.ffn},
                          {"max_position_embeddings", bert.first_position + bert.max_positions},
                          {type.keys.dropout, bert.dropout},
                          {type.keys.attention_dropout, bert.attention_dropout}},
                         {{type.keys.activation, "gelu"}}};
  if (!bert.is(kDistilBert))
    draft.values.insert({{"type_vocab_size", bert.token_types}, {"layer_norm_eps", bert.norm_eps}});
  if (const char* key = head_dropout_key(type, bert.head)) draft.values[key] = bert.head_dropout;
  if (bert.head == Head::kTextClass) describe_text_classes(draft);
  inputs.describe_tokenizer({"pad_token_id"}, type.tokenizer_class, draft);
  // Its positions count from there, whatever the tokenizer pads with.
  if (bert.is(kRoberta)) draft.values["pad_token_id"] = std::int64_t{bert.first_position - 1};
  // Transformers sizes the span head by the labels, which are still a classifier's.
  if (bert.head == Head::kSpan && inputs.pretrained && inputs.pretrained->label_count() != 2)
    draft.outdated.insert(draft.outdated.end(), {"id2label", "label2id", "num_labels", "_num_labels"});
  return draft;
}

}  // namespace dstrain::models::bert
