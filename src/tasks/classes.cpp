#include "tasks/classes.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/json_file.h"
#include "base/text.h"
#include "base/units.h"
#include "models/hub_config.h"

namespace dstrain::tasks {
namespace {

using Label = FoundLabels::Label;

constexpr std::string_view kLabelsKey = "data.labels";
/// config.json holds each name twice, and must stay small enough to be read again.
constexpr std::size_t kMaxBytesOfNames = 1U << 20U;

std::optional<std::int64_t> whole_number_in(std::string_view text) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

bool is_whole_number(const std::string& text) { return whole_number_in(text).has_value(); }

/// Such as 3.75.
bool is_fraction(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() && text.find('.') != std::string_view::npos;
}

/// As JSON, Python or NumPy writes a list of names or numbers. A tag such as [PAD] is none.
bool is_list(std::string_view text) {
  return text.starts_with('[') && text.ends_with(']') && text.find_first_of("\"'0123456789 ]") == 1;
}

bool are_placeholders(std::span<const std::string> names) {
  return std::ranges::equal(names, models::placeholder_classes(std::ssize(names)));
}

std::vector<std::string> sorted_names(const std::vector<Label>& labels) {
  std::vector<std::string> names(labels.size());
  std::ranges::transform(labels, names.begin(), &Label::name);
  std::ranges::sort(names);
  if (std::ranges::all_of(names, is_whole_number)) std::ranges::stable_sort(names, {}, whole_number_in);
  return names;
}

bool covers(const std::vector<std::string>& names, const std::vector<Label>& labels) {
  const std::set<std::string_view> known(names.begin(), names.end());
  return std::ranges::all_of(labels, [&](const Label& label) { return known.contains(label.name); });
}

/// Throws InputError for labels that are most likely slips, and would otherwise become classes.
void refuse_slips(const std::vector<Label>& labels) {
  constexpr std::string_view kWayOut = "If they are the classes, list them all in data.labels";
  constexpr std::array kMissing = {"NaN", "nan", "#N/A", "<NA>", "NULL", "#VALUE!", "#REF!"};
  std::map<std::string, const Label*> in_lower_case;
  for (const Label& label : labels) {
    if (std::ranges::count(kMissing, std::string_view(label.name)) > 0) {
      throw InputError("{}: the label {} usually marks a missing value. Correct the labels. {}", label.place,
                       quote_label(label.name), kWayOut);
    }
    if (is_fraction(label.name) || is_list(label.name)) {
      throw InputError(
          "{}: the label {} looks like a {}, and dstrain predicts one class. Give it a class. {}",
          label.place, quote_label(label.name), is_list(label.name) ? "list" : "score", kWayOut);
    }
    const Label& first = *in_lower_case.emplace(ascii_lower(label.name), &label).first->second;
    if (&first == &label) continue;
    throw InputError("{}: the label {} differs only in case from {}, at {}. Spell the labels alike. {}",
                     label.place, quote_label(label.name), quote_label(first.name), first.place, kWayOut);
  }
}

/// The first few names, quoted.
std::string list_classes(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 6;
  std::vector<std::string> shown(std::min(kShown, names.size()));
  std::ranges::transform(std::span(names).first(shown.size()), shown.begin(), quote_label);
  if (names.size() > kShown) shown.push_back(fmt::format("{} more", names.size() - kShown));
  return config::join(shown, " and ");
}

}  // namespace

std::string quote_label(std::string_view name) {
  constexpr std::size_t kShownBytes = 80;
  return json_quote(name.substr(0, kShownBytes)) + (name.size() > kShownBytes ? "..." : "");
}

void declare_labels(config::KeyTable& keys) {
  using config::rules::list;
  keys.section("data");
  keys.experiment(
      "labels", list(config::Rule::Count::kAny, config::rules::text()), "[]",
      "The classes, in order. Else the weights', if they cover the training labels; else those of "
      "the training data");
}

std::vector<std::string> read_labels(config::Values& values) {
  std::vector<std::string> names = values.take_texts(kLabelsKey);
  if (names.size() == 1) values.refuse(kLabelsKey, "but there must be two classes or more. Write a list.");
  std::set<std::string_view> seen;
  const auto twice =
      std::ranges::find_if(names, [&](const std::string& name) { return !seen.insert(name).second; });
  if (twice != names.end())
    values.refuse(kLabelsKey, fmt::format("which has {} twice. Name each class once.", quote_label(*twice)));
  return names;
}

Classes::Classes(const std::vector<std::string>& given, const std::vector<std::string>& weights,
                 const FoundLabels* training) {
  if (!given.empty()) {
    names_ = given;
  } else if (training == nullptr || (!weights.empty() && covers(weights, training->used))) {
    names_ = weights;
    source_ = Source::kWeights;
  } else {
    source_ = training->declared.empty() ? Source::kTrainingData : Source::kMetadata;
    if (training->declared.empty()) refuse_slips(training->used);
    names_ = training->declared.empty() ? sorted_names(training->used) : training->declared;
  }
  if (names_.size() == 1) {
    throw InputError(
        "{} has only one class, {}, and it takes two to classify. Check the labels, or list all "
        "classes in data.labels",
        origin(), quote_label(names_.front()));
  }
  std::size_t bytes = 0;
  for (std::int32_t id = 0; const std::string& name : names_) {
    ids_.emplace(name, id++);
    bytes += name.size();
  }
  if (size() > kMaxClasses || bytes > kMaxBytesOfNames) {
    throw InputError(
        "{} has {} classes, such as {}. The limit is {}, with {} bytes of names. Are these the labels?",
        origin(), format_count(size()), quote_label(names_.front()), format_count(kMaxClasses),
        format_count(kMaxBytesOfNames));
  }
}

std::vector<std::int32_t> Classes::ids_of(const FoundLabels& labels) const {
  require_any();
  const bool are_indices = source_ != Source::kTrainingData &&
                           std::ranges::all_of(labels.used, is_whole_number, &Label::name) &&
                           std::ranges::none_of(names_, is_whole_number);
  std::vector<std::int32_t> ids;
  for (const auto& [name, place] : labels.used) {
    const auto named = ids_.find(name);
    std::int64_t id = named != ids_.end() ? named->second : -1;
    if (are_indices) id = whole_number_in(name).value_or(-1);
    if (id < 0 || id >= size()) {
      throw InputError(
          "{}: the label {} is none of the {} classes of {}: {}. {}Correct it, or list every class in "
          "data.labels and train with those",
          place, quote_label(name), format_count(size()), origin(), list_classes(names_),
          are_indices ? "They count from 0. " : config::did_you_mean(name, names_));
    }
    ids.push_back(static_cast<std::int32_t>(id));
  }
  return ids;
}

void Classes::require_any() const {
  if (!names_.empty()) return;
  throw InputError(
      "the model has no head that gives one of several classes for this task. Train it first, or name a "
      "trained "
      "model. PEFT's adapters do not list their classes, so for those set data.labels");
}

std::uint64_t Classes::fingerprint() const {
  std::uint64_t hash = 0;
  for (const std::string& name : names_) hash = hash_text(name, hash);
  return hash;
}

std::string Classes::describe() const {
  return fmt::format("classes: {}, from {}: {}", format_count(size()), origin(), list_classes(names_));
}

std::string_view Classes::origin() const {
  if (source_ == Source::kGiven) return kLabelsKey;
  if (source_ == Source::kWeights) return "the model";
  return source_ == Source::kMetadata ? "the training data's metadata" : "the training data";
}

bool is_head_for(std::span<const std::string> saved, std::span<const std::string> wanted, bool are_given) {
  if (saved.size() != wanted.size() || !are_placeholders(saved)) return std::ranges::equal(saved, wanted);
  std::int64_t id = 0;
  const auto is_next_id = [&](const std::string& name) { return whole_number_in(name) == id++; };
  return are_given || are_placeholders(wanted) || std::ranges::all_of(wanted, is_next_id);
}

}  // namespace dstrain::tasks
