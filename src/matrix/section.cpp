#include "matrix/section.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "config/layers.h"

namespace dstrain::matrix {
namespace {

using config::Node;
using config::Report;
using Kind = Node::Kind;

constexpr std::size_t kMaxRows = 1000;

/// What would end a trial early, slow it down, or write outside its folder.
constexpr auto kRemovedKeys = std::to_array<std::string_view>(
    {"matrix", "train.epochs", "train.resume", "train.eval_every", "train.best_metric", "train.patience",
     "train.save_every_s", "train.keep_last", "train.keep_every", "train.stop_after_step",
     "train.time_limit_s", "tensorboard", "csv_monitor", "flops_profiler"});
constexpr auto kReplacedKeys =
    std::to_array<std::string_view>({"train.max_steps", "train.output_dir", "train.save_every", "data.eval"});

bool is_set_by_trials(std::string_view key) {
  const auto covers = [&](std::string_view own) {
    return key == own || key.starts_with(std::string(own) + ".");
  };
  return std::ranges::any_of(kRemovedKeys, covers) || std::ranges::any_of(kReplacedKeys, covers);
}

/// Values, each with a dotted key for its name.
using Choices = std::vector<Node>;
/// What each of an axis's values sets.
using Axis = std::vector<Choices>;

void refuse(const Node& value, std::string_view path, std::string_view rule, Report& report) {
  report.error(value.place, fmt::format("{} is {}, but it must be {}.", path, excerpt(value), rule));
}

/// A member that is there and not null.
const Node* given(const Node* object, std::string_view key) {
  const Node* member = object != nullptr ? object->find(key) : nullptr;
  return member == nullptr || member->is(Kind::kNull) ? nullptr : member;
}

/// The members of `object`, with those of nested objects under dotted keys.
Choices flatten(const Node& object, const std::string& prefix = "") {
  Choices leaves;
  for (const Node& member : object.children) {
    if (member.is(Kind::kObject) && !member.children.empty()) {
      std::ranges::move(flatten(member, prefix + member.name + "."), std::back_inserter(leaves));
    } else {
      leaves.emplace_back(member).name = prefix + member.name;
    }
  }
  return leaves;
}

/// Text as it is, unless it would break the line.
std::string label_of(const Node& value) {
  const bool is_plain = value.is(Kind::kText) && !value.text.empty() &&
                        std::ranges::none_of(value.text, [](unsigned char c) { return c < ' '; });
  return is_plain ? value.text : to_line(value);
}

bool is_config_key(const config::KeyTable& keys, std::string_view path) {
  if (path.empty()) return false;
  if (keys.find(path) != nullptr || !keys.names_in(path).empty()) return true;
  const config::Key* holder = nullptr;
  for (std::size_t dot = 0; holder == nullptr && (dot = path.find('.', dot + 1)) != std::string_view::npos;)
    holder = keys.find(path.substr(0, dot));
  return holder != nullptr && holder->rule.type == config::Rule::Type::kBlock;
}

/// Training only warns of most unknown keys. Here one would make rows that differ in nothing, and agree.
void check_key(const config::KeyTable& keys, const Node& choice, std::string_view list, Report& report) {
  const std::string quoted = excerpt(Node::of_text(choice.name));
  if (is_set_by_trials(choice.name)) {
    report.error(
        choice.place,
        fmt::format("{} names {}, which the matrix sets itself in every row. Remove it.", list, quoted));
  } else if (!is_config_key(keys, choice.name)) {
    std::vector<std::string> paths;
    for (const config::Key& key : keys.all()) paths.push_back(key.path);
    report.error(choice.place,
                 fmt::format("{} names {}, but there is no such key. {}Correct it or remove it.", list,
                             quoted, config::did_you_mean(choice.name, paths)));
  }
}

/// An axis whose name is no key is a list of objects, each of which sets any keys.
Axis read_axis(const config::KeyTable& keys, const Node& list, Report& report) {
  const bool sets_many =
      !is_config_key(keys, list.name) &&
      std::ranges::all_of(list.children, [](const Node& x) { return x.is(Kind::kObject); });
  if (!sets_many) check_key(keys, list, "matrix.axes", report);
  Axis axis;
  for (const Node& value : list.children) {
    Choices& choices = axis.emplace_back(sets_many ? value.children : Choices{value});
    if (!sets_many) choices.front().name = list.name;
  }
  std::set<std::string> checked;
  for (const Choices& choices : axis) {
    for (const Node& choice : choices) {
      if (sets_many && checked.insert(choice.name).second) check_key(keys, choice, "matrix.axes", report);
    }
  }
  return axis;
}

std::vector<Axis> read_axes(const config::KeyTable& keys, const Node* section, Report& report) {
  const Node* axes = given(section, "axes");
  if (axes == nullptr) return {};
  if (!axes->is(Kind::kObject)) {
    refuse(*axes, "matrix.axes", R"(an object, as in {"zero_optimization.stage": [1, 2, 3]})", report);
    return {};
  }
  std::vector<Axis> all;
  double rows = 1;
  for (const Node& list : flatten(*axes)) {
    if (list.is(Kind::kNull)) continue;
    if (!list.is(Kind::kList) || list.children.empty()) {
      refuse(list, "the axis " + excerpt(Node::of_text(list.name)), "a list of one value or more", report);
      continue;
    }
    rows *= static_cast<double>(list.children.size());
    if (rows <= kMaxRows) all.push_back(read_axis(keys, list, report));
  }
  if (rows > kMaxRows) {
    report.error(axes->place,
                 fmt::format("matrix.axes has {:.15g} combinations, and the limit is {}. Use fewer "
                             "values, or list the rows that matter in matrix.include.",
                             rows, kMaxRows));
  }
  return all;
}

/// The objects of `include`, `exclude` or `expect_reject`.
std::vector<Node> read_entries(const config::KeyTable& keys, const Node* section, std::string_view key,
                               Report& report) {
  const Node* list = given(section, key);
  if (list == nullptr) return {};
  const std::string path = fmt::format("matrix.{}", key);
  const auto is_entry = [&](const Node& entry) {
    return entry.is(Kind::kObject) && (key == "include" || !entry.children.empty());
  };
  std::vector<Node> entries = list->is(Kind::kList) ? list->children : std::vector{*list};
  if (entries.size() > kMaxRows || !std::ranges::all_of(entries, is_entry)) {
    refuse(*list, path,
           fmt::format(R"(a list of up to {} objects, as in [{{"zero_optimization.stage": 3}}])", kMaxRows),
           report);
    return {};
  }
  if (key == "expect_reject") return entries;  // An unknown key is a fair thing to be rejected for.
  for (const Node& entry : entries) {
    for (const Node& choice : entry.children) check_key(keys, choice, path, report);
  }
  return entries;
}

std::vector<Choices> combinations_of(const std::vector<Axis>& axes) {
  std::vector<Choices> rows(axes.empty() ? 0 : 1);
  for (const Axis& axis : axes) {
    std::vector<Choices> longer;
    for (const Choices& row : rows) {
      for (const Choices& more : axis) std::ranges::copy(more, std::back_inserter(longer.emplace_back(row)));
    }
    rows = std::move(longer);
  }
  return rows;
}

Node layer_of(const Node& choice) {
  if (choice.name == "extends") {
    Report made_again_by_the_row;
    return config::load_layers({}, std::array{override_of(choice.name, choice)}, made_again_by_the_row);
  }
  Node layer = Node::object();
  layer.add_path(choice.name, choice);
  return layer;
}

/// A row while it may still be excluded.
class RowBuilder {
 public:
  RowBuilder(Choices choices, Node base) : choices_(std::move(choices)), merged_(std::move(base)) {
    for (const Node& choice : choices_)
      name_ += fmt::format("{}{}={}", name_.empty() ? "" : " ", label_of(Node::of_text(choice.name)),
                           label_of(choice));
    // A new type starts its section afresh, so it must come before the row's other keys there.
    std::ranges::stable_partition(choices_,
                                  [](const Node& choice) { return choice.name.ends_with(".type"); });
    // A file comes before both, or it would undo them.
    std::ranges::stable_partition(choices_, [](const Node& choice) { return choice.name == "extends"; });
    for (const Node& choice : choices_) config::merge(merged_, layer_of(choice));
  }

  /// Whether the config, with the row's values, has all those of `pattern`.
  [[nodiscard]] bool matches(const Choices& pattern) const {
    return std::ranges::all_of(pattern, [&](const Node& wanted) {
      const Node* value = merged_.find_path(wanted.name);
      return value == nullptr ? wanted.is(Kind::kNull) : to_line(*value) == to_line(wanted);
    });
  }

  void expect_rejection() { expects_rejection_ = true; }

  [[nodiscard]] Row finish(config::Request request) const {
    for (const Node& choice : choices_) request.overrides.push_back(override_of(choice.name, choice));
    return {name_.empty() ? "the config as it is" : name_, std::move(request), expects_rejection_};
  }

 private:
  Choices choices_;
  Node merged_;
  std::string name_;
  bool expects_rejection_ = false;
};

Options options_of(const Node* section, Report& report) {
  Options options;
  if (section == nullptr) return options;
  if (!section->is(Kind::kObject)) {
    refuse(*section, "matrix", R"(an object, as in {"axes": {"zero_optimization.stage": [1, 2, 3]}})",
           report);
    return options;
  }
  const config::KeyTable table = config::general_keys("");
  const std::vector<std::string> keys = table.names_in("matrix");
  for (const Node& member : section->children) {
    if (std::ranges::count(keys, member.name) > 0) continue;
    report.error(member.place,
                 fmt::format("matrix has no key {}. {}It takes {}.", excerpt(Node::of_text(member.name)),
                             config::did_you_mean(member.name, keys), config::join(keys, " and ")));
  }
  const auto take = [&](std::string_view key) -> std::optional<Node> {
    const std::string path = fmt::format("matrix.{}", key);
    const config::Rule& rule = table.at(path).rule;
    const Node* written = given(section, key);
    if (written == nullptr || written->is_auto()) return std::nullopt;
    std::optional<Node> value = coerce(rule, *written);
    if (!value) refuse(*written, path, describe(rule), report);
    return value;
  };
  if (const auto steps = take("steps")) options.updates = steps->integer();
  if (const auto tolerance = take("tolerance")) options.tolerance = tolerance->number;
  if (const auto junit = take("junit")) options.junit = junit->text;
  return options;
}

/// The axes' combinations that are not excluded, then the included rows, then those that exist to be
/// rejected.
std::vector<RowBuilder> list_rows(const config::KeyTable& keys, const Node* section, const Node& base,
                                  Report& report) {
  const std::vector<Axis> axes = read_axes(keys, section, report);
  const std::vector<Node> excluded = read_entries(keys, section, "exclude", report);
  const std::vector<Node> included = read_entries(keys, section, "include", report);
  const std::vector<Node> rejected = read_entries(keys, section, "expect_reject", report);
  report.throw_errors();

  std::vector<RowBuilder> builders;
  for (Choices& choices : combinations_of(axes)) builders.emplace_back(std::move(choices), base);
  for (const Node& entry : excluded) {
    const Choices pattern = flatten(entry);
    if (std::erase_if(builders, [&](const RowBuilder& builder) { return builder.matches(pattern); }) == 0)
      report.warn(section->find("exclude")->place,
                  fmt::format("{} in matrix.exclude removes no row.", excerpt(entry)));
  }
  for (const Node& entry : included) builders.emplace_back(entry.children, base);
  for (const Node& entry : rejected) {
    const auto matches = [pattern = flatten(entry)](const RowBuilder& builder) {
      return builder.matches(pattern);
    };
    if (std::ranges::none_of(builders, matches))
      builders.emplace_back(entry.children, base).expect_rejection();
    for (RowBuilder& builder : builders) {
      if (matches(builder)) builder.expect_rejection();
    }
  }
  return builders;
}

}  // namespace

std::string override_of(std::string_view key, Node value) {
  config::escape_variables(value);
  return fmt::format("{}={}", key, to_line(value));
}

config::Request shortened(config::Request request, std::int64_t updates, const fs::path& folder) {
  for (const std::string_view key : kRemovedKeys) request.overrides.push_back(override_of(key, Node()));
  request.overrides.insert(
      request.overrides.end(),
      {fmt::format("train.max_steps={}", updates), override_of("train.output_dir", Node::of_text(folder)),
       "train.save_every=0", "data.eval=false", "data.eval_fraction=null"});
  return request;
}

Options read_options(const config::Request& request) {
  Report report;
  const Node root = config::load_layers(request.files, request.overrides, report);
  Options options = options_of(given(&root, "matrix"), report);
  report.throw_errors();
  return options;
}

void check_section(const config::Request& request, const config::KeyTable& keys) {
  Report report;
  const Node root = config::load_layers(request.files, request.overrides, report);
  options_of(given(&root, "matrix"), report);
  list_rows(keys, given(&root, "matrix"), Node::object(), report);
}

Section read_section(const config::Request& request, const config::KeyTable& keys) {
  Report report;
  const Node root = config::load_layers(request.files, request.overrides, report);
  const Node* written = given(&root, "matrix");
  Section section{.options = options_of(written, report)};
  Node base = root;
  std::erase_if(base.children, [](const Node& member) { return member.name == "matrix"; });
  config::Request without_matrix = request;
  without_matrix.overrides.emplace_back("matrix=null");

  std::set<std::string> names;
  for (const RowBuilder& builder : list_rows(keys, written, base, report)) {
    Row row = builder.finish(without_matrix);
    if (names.insert(row.name).second) section.rows.push_back(std::move(row));
  }
  if (section.rows.empty()) {
    throw InputError(
        "{}. List values under matrix.axes, as in "
        R"("matrix": {{"axes": {{"zero_optimization.stage": [1, 2, 3]}}}}, or rows under matrix.include)",
        written == nullptr ? "the config has no matrix section" : "the matrix is left with no row");
  }
  if (section.rows.size() > kMaxRows)
    throw InputError("the matrix has {} rows, and the limit is {}. Split it in two", section.rows.size(),
                     kMaxRows);
  section.warnings = report.warnings();
  return section;
}

}  // namespace dstrain::matrix
