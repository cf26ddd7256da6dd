// Prints what the data library computes, as JSON, so that Python tests can compare it with other programs.
//
//   dump_data COMMAND < request.json
//
//   tokens   {tokenizer, texts, save_to?}          -> [{ids, offsets}], offsets in code points
//   cuts     {tokenizer, texts}                    -> [[ids]], in two parts, at the last cut of each prefix
//   decode   {tokenizer, ids: [[id]]}              -> [text]
//   matches  {patterns, texts}                     -> for each pattern its error, or [[match]], with the
//                                                  bytes of each match as [begin, end]
//   templates {tokenizer}                          -> {single, pair, second_type_lead, vocabulary_size}
//   windows  {tokenizer?, train or eval, options}  -> [{id, ids, context_start, start_label, end_label}]
//   answers  the same, and {start_logits, end_logits}, a list for each window
//                                                  -> {predictions, exact_match, f1}
//   order    {samples, seed, batch_size, steps}    -> [[sample]]
//   score    {eval, predictions}                   -> {exact_match, f1, count, missing}
//   normalize {texts}                              -> [text]
//   bpe      {bpe, texts, save_to?}                -> [ids]
//   corpus   {bpe or tokenizer?, train or eval, max_tokens?, count?}
//                                                  -> {size, documents, fingerprint, file, built, the first
//                                                  `count` ids}
//   mask     {tokenizer?, mask_probability?, rows: [{ids, key}]}
//                                                  -> [{ids, targets}]
//   chats    {tokenizer, templates, records, prompts?}
//                                                  -> for each template file and record its error, or
//                                                  {text, ids, has_loss}; with `prompts` only the text.
//                                                  A null file is the tokenizer's own template
//   rows     {train, columns: {key: name}, read?: {key: "text", "texts", "label" or "labels"}, count?}
//                                                  -> {count, the first `count` rows: {place, cells},
//                                                  class_names}; with `read` only those cells, by key
//   held_out {texts, labels?, eval_fraction, max_examples?}
//                                                  -> {train, eval}, each a list of indices
//
// `tokenizer` is a folder, and the synthetic task's if absent. `bpe` is a folder or "bytes".
// `train` and `eval` are a path or "synthetic". The options are named as in the config, and default to BERT's
// SQuAD recipe. With `eval_fraction`, `eval` is the held-out part of its path. Nothing is written unless
// `cache_dir` is given.

#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/unicode.h"
#include "data/chat/turns.h"
#include "data/sample_order.h"
#include "data/splits/hold_out.h"
#include "data/splits/splits.h"
#include "data/squad/dataset.h"
#include "data/squad/synthetic.h"
#include "data/table/table_reader.h"
#include "data/text/corpus.h"
#include "data/text/masking.h"
#include "jinja/json.h"
#include "jinja/printing.h"
#include "tokenizer/pattern/pattern.h"

namespace dstrain::data {
namespace {

using nlohmann::json;

Tokenizer tokenizer_of(const json& request) {
  if (!request.contains("tokenizer")) return synthetic_tokenizer();
  return Tokenizer::load(request.at("tokenizer").get<std::string>());
}

Tokenizer bpe_of(const json& request) {
  const std::string folder = request.at("bpe");
  return folder == "bytes" ? byte_tokenizer() : Tokenizer::load(folder);
}

Split split_of(const json& request) { return request.contains("train") ? Split::kTrain : Split::kEval; }

CacheRequest cache_request_of(const json& request) {
  return {.use = request.contains("cache_dir") ? CacheUse::kRun : CacheUse::kInspect};
}

config::Data options_of(const json& request) {
  config::Data options{.eval_fraction = request.value("eval_fraction", 0.0),
                       .cache_dir = request.value("cache_dir", "")};
  if (request.contains("train")) options.train.push_back(request.at("train"));
  if (request.contains("eval")) options.eval.push_back(request.at("eval"));
  if (options.eval_fraction > 0 && options.train.empty()) std::swap(options.train, options.eval);
  if (request.contains("max_examples")) options.max_examples = request.at("max_examples").get<std::int64_t>();
  return options;
}

std::vector<DataFile> files_of(const json& request, const DataFormat& format) {
  return list_files(source_of(split_of(request), options_of(request)), format, {.data = options_of(request)});
}

SquadDataset dataset_of(const json& request) {
  const WindowOptions windows{.max_length = request.value("max_length", 384),
                              .doc_stride = request.value("doc_stride", 128),
                              .max_query_length = request.value("max_query_length", 64),
                              .max_answer_length = request.value("max_answer_length", 30)};
  return SquadDataset::open(split_of(request), files_of(request, kSquadFormat), tokenizer_of(request),
                            windows, options_of(request), cache_request_of(request));
}

json tokens(const json& request) {
  const Tokenizer tokenizer = tokenizer_of(request);
  if (request.contains("save_to"))
    tokenizer.save(request.at("save_to").get<std::string>(), /*positions=*/512);
  json result = json::array();
  for (const std::string& text : request.at("texts").get<std::vector<std::string>>()) {
    std::vector<int> code_points_before{0};
    for (const unsigned char byte : text) {
      code_points_before.push_back(code_points_before.back() + ((byte & 0xC0U) == 0x80U ? 0 : 1));
    }
    json ids = json::array();
    json offsets = json::array();
    for (const tokenizer::Token& token : tokenizer.encode(text)) {
      ids.push_back(token.id);
      offsets.push_back({code_points_before.at(token.begin), code_points_before.at(token.end)});
    }
    result.push_back({{"ids", std::move(ids)}, {"offsets", std::move(offsets)}});
  }
  return result;
}

json cuts(const json& request) {
  const Tokenizer tokenizer = tokenizer_of(request);
  json result = json::array();
  for (const std::string& text : request.at("texts").get<std::vector<std::string>>()) {
    json& attempts = result.emplace_back(json::array());
    for (std::size_t seen = text.size(); seen > 0; seen = previous_code_point(text, seen)) {
      const std::size_t cut = tokenizer.last_cut(text.substr(0, seen));
      if (cut == 0) break;
      tokenizer::Ids ids = tokenizer.ids_of(text.substr(0, cut));
      std::ranges::copy(tokenizer.ids_after_cut(text.substr(cut)), std::back_inserter(ids));
      attempts.push_back(ids);
    }
  }
  return result;
}

json decode(const json& request) {
  const Tokenizer tokenizer = tokenizer_of(request);
  json result = json::array();
  for (const json& ids : request.at("ids")) result.push_back(tokenizer.decode(ids.get<tokenizer::Ids>()));
  return result;
}

json matches_of(const json& regex, const json& texts) try {
  const tokenizer::Pattern pattern(JsonNode::parse(json{{"Regex", regex}}.dump(), "the pattern", ""));
  json result = json::array();
  for (const json& text : texts) {
    json& spans = result.emplace_back(json::array());
    for (const auto [begin, end] : pattern.find_all(text.get<std::string>())) spans.push_back({begin, end});
  }
  return result;
} catch (const InputError& error) {
  return error.what();
}

json matches(const json& request) {
  json result = json::array();
  for (const json& regex : request.at("patterns")) result.push_back(matches_of(regex, request.at("texts")));
  return result;
}

json templates(const json& request) {
  const Tokenizer tokenizer = tokenizer_of(request);
  const auto parts = [](const Template& frame) { return json{frame.before, frame.between, frame.after}; };
  const Template& pair = tokenizer.pair_template();
  return {{"single", parts(tokenizer.single_template())},
          {"pair", parts(pair)},
          {"second_type_lead", pair.has_second_type ? json(pair.second_type_lead) : json()},
          {"vocabulary_size", tokenizer.vocabulary_size()}};
}

json windows(const json& request) {
  const SquadDataset dataset = dataset_of(request);
  json result = json::array();
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    const Window window = dataset.window(i);
    result.push_back({{"id", dataset.question_id(i)},
                      {"ids", window.ids},
                      {"context_start", window.context_start},
                      {"second_segment", window.second_segment},
                      {"start_label", window.start_label},
                      {"end_label", window.end_label}});
  }
  return result;
}

json answers(const json& request) {
  const SquadDataset dataset = dataset_of(request);
  std::vector<AnswerSpan> spans(dataset.size());
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    spans[i] = dataset.best_span(i, request.at("start_logits").at(i).get<std::vector<float>>(),
                                 request.at("end_logits").at(i).get<std::vector<float>>());
  }
  const Predictions predictions = dataset.predictions(spans);
  const SquadScore result = dataset.score(predictions);
  return {{"predictions", predictions}, {"exact_match", result.exact_match}, {"f1", result.f1}};
}

json bpe(const json& request) {
  const Tokenizer tokenizer = bpe_of(request);
  if (request.contains("save_to"))
    tokenizer.save(request.at("save_to").get<std::string>(), /*positions=*/512);
  json result = json::array();
  for (const std::string& text : request.at("texts").get<std::vector<std::string>>()) {
    result.push_back(tokenizer.ids_of(text));
  }
  return result;
}

json corpus(const json& request) {
  const bool is_decoder = request.contains("bpe");
  const Tokenizer tokenizer = is_decoder ? bpe_of(request) : tokenizer_of(request);
  const Corpus text = Corpus::open(split_of(request), files_of(request, kCorpusFormat), tokenizer,
                                   is_decoder ? decoder_documents(tokenizer) : encoder_documents(tokenizer),
                                   options_of(request), cache_request_of(request),
                                   request.contains("max_tokens")
                                       ? std::optional(request.at("max_tokens").get<std::int64_t>())
                                       : std::nullopt);
  return {{"size", text.size()},
          {"documents", text.document_count()},
          {"fingerprint", text.fingerprint()},
          {"file", text.cache().file.string()},
          {"built", text.cache().built},
          {"ids", text.tokens(0, request.value("count", text.size()))}};
}

json mask(const json& request) {
  const Masker masker(tokenizer_of(request), request.value("mask_probability", 0.15));
  json result = json::array();
  for (const json& row : request.at("rows")) {
    const MaskedSample sample = masker.mask(row.at("ids").get<std::vector<std::int32_t>>(), row.at("key"));
    result.push_back({{"ids", sample.ids}, {"targets", sample.targets}});
  }
  return result;
}

json order(const json& request) {
  const SampleOrder samples(request.at("samples"), request.at("seed"), request.at("batch_size"));
  json result = json::array();
  for (int step = 0; step < request.at("steps").get<int>(); ++step)
    result.push_back(samples.samples_of_step(step));
  return result;
}

json score(const json& request) {
  const SquadScore result =
      score_predictions_file(request.at("predictions").get<std::string>(), {.data = options_of(request)});
  return {{"exact_match", result.exact_match},
          {"f1", result.f1},
          {"count", result.count},
          {"missing", result.missing}};
}

/// The records are texts of JSON, which keeps the order of their keys. A prompt leaves out the last message.
json chats(const json& request) {
  const Tokenizer tokenizer = tokenizer_of(request);
  const auto describe = [&](const ChatTemplate& chat_template, const std::string& record) -> json {
    const Chat chat = chat_of(jinja::from_json(record).value(), {});
    if (request.value("prompts", false))
      return {{"text", chat_template.render(chat, chat.messages.size() - 1, /*prompts=*/true).bytes()}};
    const TokenizedChat tokens = tokenize_chat(chat, chat_template, tokenizer, kNoLimit);
    return {{"text", chat_template.render(chat, chat.messages.size(), /*prompts=*/false).bytes()},
            {"ids", tokens.ids},
            {"has_loss", tokens.has_loss}};
  };
  json all = json::array();
  for (const json& file : request.at("templates")) {
    ChatOptions options{.date = std::chrono::year(2024) / 7 / 26};
    if (!file.is_null()) options.template_file = file.get<std::string>();
    std::optional<ChatTemplate> parsed;
    json& results = all.emplace_back(json::array());
    for (const std::string& record : request.at("records").get<std::vector<std::string>>()) {
      try {
        if (!parsed) parsed.emplace(tokenizer, options);
        results.push_back(describe(*parsed, record));
      } catch (const InputError& error) {
        results.push_back(error.what());
      }
    }
  }
  return all;
}

json cell_of(const Row& row, const Column& column, const std::string& kind) {
  if (kind == "texts" || kind == "labels") return kind == "texts" ? row.texts(column) : row.labels(column);
  return kind == "text" ? row.text(column) : row.label(column);
}

json rows(const json& request) {
  std::vector<Column> columns;
  for (const auto& [key, name] : request.at("columns").items()) columns.push_back({key, name});
  TableReader reader(files_of(request, kTableFormat), columns);
  json result{{"rows", json::array()}, {"class_names", json::object()}};
  const std::int64_t most = request.value("count", kNoLimit);
  std::int64_t count = 0;
  while (const std::optional<Row> row = reader.next()) {
    if (count++ >= most) continue;
    json cells = request.contains("read") ? json() : json::parse(jinja::to_json(row->as_dict(), {}).bytes());
    for (const Column& column : columns) {
      if (request.contains("read")) cells[column.key] = cell_of(*row, column, request["read"].at(column.key));
      if (const auto* names = row->class_names(column)) result["class_names"][column.key] = *names;
    }
    result["rows"].push_back({{"place", row->describe_place()}, {"cells", cells}});
  }
  result["count"] = count;
  return result;
}

json held_out(const json& request) {
  std::vector<Example> examples;
  for (const std::string& text : request.at("texts").get<std::vector<std::string>>())
    examples.push_back(
        {group_of(text), request.contains("labels") ? request["labels"].at(examples.size()).get<int>() : 0});
  return {{"train", examples_of(Split::kTrain, examples, options_of(request))},
          {"eval", examples_of(Split::kEval, examples, options_of(request))}};
}

json normalize(const json& request) {
  auto texts = request.at("texts").get<std::vector<std::string>>();
  for (std::string& text : texts) text = fmt::to_string(fmt::join(normalized_words(text), " "));
  return texts;
}

}  // namespace
}  // namespace dstrain::data

int main(int argc, char** argv) try {
  using namespace dstrain::data;  // NOLINT(google-build-using-namespace)
  dstrain::log::reserve_standard_output();
  std::ios::sync_with_stdio(false);
  const std::map<std::string_view, json (*)(const json&)> commands{
      {"tokens", tokens},    {"windows", windows},     {"answers", answers},
      {"order", order},      {"score", score},         {"normalize", normalize},
      {"bpe", bpe},          {"corpus", corpus},       {"mask", mask},
      {"cuts", cuts},        {"templates", templates}, {"decode", decode},
      {"matches", matches},  {"chats", chats},         {"rows", rows},
      {"held_out", held_out}};
  if (argc != 2 || !commands.contains(argv[1]))
    throw dstrain::InputError("usage: dump_data COMMAND < request.json");
  std::cout << commands.at(argv[1])(json::parse(std::cin)) << '\n';
  return 0;
} catch (const dstrain::Error& error) {
  std::cerr << error.what() << '\n';
  return static_cast<int>(error.status());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
