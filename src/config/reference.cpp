#include "config/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "config/key_table.h"
#include "config/parser.h"
#include "config/validate.h"

namespace dstrain::config {
namespace {

using Json = nlohmann::ordered_json;
using Class = Key::Class;
using Type = Rule::Type;

std::string section_of(const Key& key) {
  const std::size_t dot = key.path.rfind('.');
  return dot == std::string::npos ? "" : key.path.substr(0, dot);
}

std::string_view class_of(const Key& key) {
  if (key.key_class == Class::kUnsupported) return "Unsupported";
  // Some old spellings do their work before the table sees them, and have no effect only if they are left
  // over.
  if (key.key_class != Class::kHonoured && !key.is_old_spelling) return "No effect";
  return key.defines_experiment ? "Honoured, experiment" : "Honoured";
}

std::string meaning_of(const Key& key) {
  std::string text = key.types.empty() ? "" : join(key.types) + ": ";
  if (key.key_class == Class::kNoOutput) text += "Draws a warning when on, as dstrain does not write ";
  if (key.key_class == Class::kUnsupported) text += "dstrain does not support ";
  text += key.help;
  if (!key.unsupported_values.empty()) text += ". Unsupported: " + join(key.unsupported_values);
  return text;
}

Json to_json(const Node& node) { return Json::parse(to_line(node)); }

Json any_of(Json choices) { return {{"anyOf", std::move(choices)}}; }

Json defined(std::string_view name) { return {{"$ref", fmt::format("#/definitions/{}", name)}}; }

/// JSON Schema has no flag for ignoring case.
Json in_any_case(std::span<const std::string> words) {
  std::string pattern;
  for (const std::string& word : words) {
    if (!pattern.empty()) pattern += '|';
    for (const unsigned char c : word) {
      pattern += std::isalpha(c) != 0 ? fmt::format("[{:c}{:c}]", std::toupper(c), std::tolower(c))
                                      : fmt::format("[{:c}]", c);
    }
  }
  return {{"type", "string"}, {"pattern", "^(" + pattern + ")$"}};
}

Json in_any_case(std::span<const Spelling> spellings) {
  std::vector<std::string> words;
  for (const Spelling& spelling : spellings) words.emplace_back(spelling.word);
  return in_any_case(words);
}

Json definitions() {
  return {
      {"open", any_of({{{"enum", {"auto", nullptr}}}, {{"type", "string"}, {"pattern", R"(\$\{)"}}})},
      {"flag", any_of({{{"type", "boolean"}}, {{"enum", {0, 1}}}, in_any_case(kFlagSpellings)})},
      {"dtype", any_of({{{"enum", {"fp32", "fp16", "bf16"}}}, in_any_case(kDTypeSpellings)})},
      {"quoted_number",
       {{"type", "string"}, {"pattern", R"(^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$)"}}},
  };
}

Json number_schema(const Rule& rule) {
  Json number = {{"type", rule.type == Type::kWhole ? "integer" : "number"}};
  if (std::isfinite(rule.min))
    number[rule.excludes_min ? "exclusiveMinimum" : "minimum"] = to_json(Node::of_real(rule.min));
  if (std::isfinite(rule.max))
    number[rule.excludes_max ? "exclusiveMaximum" : "maximum"] = to_json(Node::of_real(rule.max));
  return number;
}

/// The forms that one value may have.
Json forms_of(const Rule& rule) {
  Json forms = Json::array();
  switch (rule.type) {
    case Type::kFlag:
      forms.push_back(defined("flag"));
      break;
    case Type::kWhole:
    case Type::kReal:
      forms = Json::array({number_schema(rule), defined("quoted_number")});
      break;
    case Type::kText:
      forms.push_back({{"type", Json::array({"string", "number"})}, {"minLength", rule.or_empty ? 0 : 1}});
      break;
    case Type::kChoice:
      break;
    case Type::kDType:
      forms.push_back(defined("dtype"));
      break;
    case Type::kBlock:
      forms.push_back({{"type", "object"}});
      break;
    case Type::kAny:
      forms.push_back(Json::object());
      break;
  }
  if (!rule.choices.empty()) {
    forms.push_back({{"enum", rule.choices}});
    forms.push_back(in_any_case(rule.choices));
  }
  return forms;
}

Json key_schema(const Key& key) {
  const Rule& rule = key.rule;
  Json forms = rule.count == Rule::Count::kTwo ? Json::array() : forms_of(rule);
  if (rule.count != Rule::Count::kOne) {
    Json list = {{"type", "array"}, {"items", any_of(forms_of(rule))}};
    if (rule.count != Rule::Count::kAny) list["minItems"] = rule.count == Rule::Count::kTwo ? 2 : 1;
    if (rule.count == Rule::Count::kTwo) list["maxItems"] = 2;
    forms.push_back(std::move(list));
  }
  if (rule.or_false) forms.push_back({{"const", false}});
  forms.push_back(defined("open"));
  Json schema = {{"description", fmt::format("{}. ({})", meaning_of(key), class_of(key))}};
  if (!key.fallback.is(Node::Kind::kNull)) schema["default"] = to_json(key.fallback);
  schema["anyOf"] = std::move(forms);
  return schema;
}

Json section_schema(const KeyTable& keys, const std::string& section) {
  Json schema = {{"type", Json::array({"object", "null"})}};
  for (const std::string& name : keys.names_in(section)) {
    const std::string path = section.empty() ? name : fmt::format("{}.{}", section, name);
    const Key* key = keys.find(path);
    schema["properties"][name] = key != nullptr ? key_schema(*key) : section_schema(keys, path);
  }
  if (is_strict(section)) schema["additionalProperties"] = false;
  return schema;
}

std::set<std::string> keys_of_recipes(const Catalog& catalog) {
  std::set<std::string> paths;
  Report report;
  for (const Preset* preset : catalog.presets()) {
    for (const TaskSchema* task : catalog.tasks_of(*preset)) {
      const Validated keys = validate(recipe_of(*preset, *task, ""), catalog.keys(), /*strict=*/true, report);
      for (const auto& [path, value] : keys.values) paths.insert(path);
    }
  }
  return paths;
}

std::string default_of(const Key& key, bool is_in_a_recipe) {
  std::string value = key.fallback.is(Node::Kind::kNull) ? "" : "`" + to_line(key.fallback) + "`";
  if (!is_in_a_recipe) return value;
  return value.empty() ? "Recipe" : "Recipe, else " + value;
}

constexpr std::string_view kPreface = R"(# Config reference

Written by `dstrain schema --markdown` from the table that the parser reads; do not edit it. [The config](config.md)
explains how files, overrides and recipes combine, and [Coming from DeepSpeed](deepspeed.md) what differs from DeepSpeed.

| Class | Means |
|---|---|
| Honoured | It takes effect wherever it applies, and is listed as having no effect elsewhere |
| Honoured, experiment | The same, and another value makes another run, with another default folder |
| No effect | It cannot change the result. It is accepted, and listed |
| Unsupported | It would change the result. It is an error unless it is switched off, or has the default that is shown |

Every key also takes `"auto"` and `null`. "Recipe" means that some models have a default of their own, which
`dstrain models NAME` shows. In a section that is marked strict, a key that is not listed is an error; elsewhere it is a warning.
)";

}  // namespace

std::string json_schema(const Catalog& catalog) {
  Json schema = {{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "dstrain config"}};
  schema.update(section_schema(catalog.keys(), ""));
  schema["type"] = "object";
  Json& top = schema["properties"];
  for (const Preset* preset : catalog.presets())
    top["model"]["properties"]["name"]["examples"].push_back(preset->name);
  // What `modernise` and `validate` take in place of a section.
  top["zero_optimization"]["type"].push_back("boolean");
  for (const char* section : {"optimizer", "scheduler"}) {
    top[section]["type"].push_back("string");
    top[section]["pattern"] = "^auto$";
  }
  top["bfloat16"] = {{"$ref", "#/properties/bf16"}};
  schema["definitions"] = definitions();
  return schema.dump(2) + "\n";
}

std::string reference_page(const Catalog& catalog) {
  const std::set<std::string> in_recipes = keys_of_recipes(catalog);
  std::vector<std::string> sections = {""};
  for (const Key& key : catalog.keys().all()) {
    if (std::ranges::find(sections, section_of(key)) == sections.end()) sections.push_back(section_of(key));
  }
  std::string page(kPreface);
  for (const std::string& section : sections) {
    page += fmt::format("\n## {}\n\n{}| Key | Class | Takes | Default | Meaning |\n|---|---|---|---|---|\n",
                        section.empty() ? "The top level" : section, is_strict(section) ? "Strict.\n\n" : "");
    for (const Key& key : catalog.keys().all()) {
      if (section_of(key) != section) continue;
      page += fmt::format("| `{}` | {} | {} | {} | {} |\n", key.path, class_of(key), describe(key.rule),
                          default_of(key, in_recipes.contains(key.path)), meaning_of(key));
    }
  }
  return page;
}

}  // namespace dstrain::config
