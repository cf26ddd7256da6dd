#include "config/settings.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/units.h"
#include "config/key_table.h"
#include "config/layers.h"
#include "config/parser.h"
#include "config/sections.h"

namespace dstrain::config {
namespace {

constexpr std::int64_t kMaxRanks = 1'000'000;
constexpr std::string_view kEpochs = "train.epochs";
constexpr std::string_view kSteps = "train.max_steps";
constexpr std::string_view kSaveEvery = "train.save_every";
constexpr std::string_view kSaveEverySeconds = "train.save_every_s";
constexpr auto kSavingKeys =
    std::to_array<std::string_view>({kSaveEvery, kSaveEverySeconds, "train.keep_last", "train.keep_every"});

/// The keys that say what a job is, whoever chose their values.
constexpr auto kOutline = std::to_array<std::string_view>(
    {"model.name", "model.task", "model.pretrained", "data.train", "data.eval", "data.max_length", kEpochs,
     kSteps, "train.output_dir", "train_batch_size", "train_micro_batch_size_per_gpu",
     "gradient_accumulation_steps", "data_types.param_dtype", "optimizer.type", "optimizer.params.lr",
     "scheduler.type", "zero_optimization.stage"});
constexpr std::size_t kWidestAlignedValue = 40;

/// A list of one reads better as its item, and means the same.
Node as_written(const Node& value) {
  return value.is(Node::Kind::kList) && value.children.size() == 1 ? value.children.front() : value;
}

std::string titled(std::string_view title, const std::vector<std::string>& paths) {
  return paths.empty() ? "" : fmt::format("{}: {}\n", title, join(paths));
}

/// For reading general keys back from a resolved config.
const Key& general_key(std::string_view path) {
  static const KeyTable kKeys = general_keys("");
  return kKeys.at(path);
}

/// Nothing if a resolved config lacks the key, or has no whole number there that the key takes.
std::optional<std::int64_t> whole_in(const Node& root, std::string_view path) {
  const Node* written = root.find_path(path);
  const std::optional<Node> value =
      written != nullptr ? coerce(general_key(path).rule, *written) : std::nullopt;
  return value ? value->whole : std::nullopt;
}

Node read_resolved(const fs::path& path) {
  Report report;
  Node root = parse_config(read_text_file(path, kMaxFileBytes), path.string(), report);
  report.throw_errors();
  return root;
}

const Node& value_in(const Node& root, const Key& key) {
  const Node* value = root.find_path(key.path);
  return value != nullptr ? *value : key.fallback;
}

/// A long list of files is cut short, and a path never is.
std::string shown(const Node& value) { return value.is(Node::Kind::kList) ? excerpt(value) : to_line(value); }

std::int64_t count_values(const Node& node) {
  std::int64_t count = 1;
  for (const Node& child : node.children) count += count_values(child);
  return count;
}

/// A run must be able to read back its own config, which several files and the environment may have made.
void refuse_oversized(const Node& resolved, bool is_final) {
  const std::int64_t for_launch = is_final ? 0 : 1 << 12;  // Room for what is filled in then.
  if (std::ssize(to_lines(resolved)) + 4 * for_launch <= kMaxFileBytes &&
      count_values(resolved) + for_launch <= kMaxValues)
    return;
  throw InputError(
      "with its layers merged, the config is beyond the limit of {} or {} values. Name folders in place of "
      "their files.",
      format_bytes(kMaxFileBytes), format_count(kMaxValues));
}

DType precision_in(const Node& root) {
  const auto is_on = [&](std::string_view path) {
    const Node* value = root.find_path(path);
    return value != nullptr && value->flag;
  };
  if (is_on("fp16.enabled")) return DType::kFloat16;
  return is_on("bf16.enabled") ? DType::kBFloat16 : DType::kFloat32;
}

EarlierRun read_earlier_run(const fs::path& file) {
  const Node before = read_resolved(file);
  const auto needed = [&](std::string_view path) {
    if (const auto value = whole_in(before, path)) return *value;
    throw InputError(
        "{} has no {}, so its run cannot be continued. Restore the file, or choose another train.output_dir.",
        file.string(), path);
  };
  return {.batch_size = needed("train_batch_size"),
          .precision = precision_in(before),
          .steps = needed(kSteps),
          .warmup_steps = whole_in(before, kWarmupSteps),
          .config = before};
}

}  // namespace

struct Settings::State {
  Inputs inputs;
  Resolution resolution;
  std::vector<std::string> warnings;

  /// Resolves `changed` afresh, and changes nothing if that fails.
  void update(Inputs changed, Report report = {}) {
    Resolution fresh = resolve(changed, report);
    report.throw_errors();
    inputs = std::move(changed);
    inputs.fingerprints = fresh.fingerprints;
    resolution = std::move(fresh);
    for (const std::string& warning : report.warnings()) {
      if (std::ranges::find(warnings, warning) == warnings.end()) warnings.push_back(warning);
    }
  }

  /// In the table's order.
  [[nodiscard]] std::vector<std::pair<const Key&, const Decision&>> decided() const {
    std::vector<std::pair<const Key&, const Decision&>> rows;
    for (const Key& key : inputs.catalog->keys().all()) {
      const auto decision = resolution.decisions.find(key.path);
      if (decision != resolution.decisions.end()) rows.emplace_back(key, decision->second);
    }
    return rows;
  }

  /// The user's keys that nothing read: the switched-off unsupported ones, or all the others.
  [[nodiscard]] std::vector<std::string> unread(bool unsupported) const {
    std::vector<std::string> paths;
    for (const Key& key : inputs.catalog->keys().all()) {
      if (!inputs.user.values.contains(key.path) || resolution.decisions.contains(key.path)) continue;
      if ((key.key_class == Key::Class::kUnsupported) == unsupported) paths.push_back(key.path);
    }
    return paths;
  }

  [[nodiscard]] Node tree() const {
    Node root = Node::object();
    for (const auto& [key, decision] : decided()) {
      if (!key.is_old_spelling && key.path != kWrittenFor)
        root.add_path(key.path, as_written(decision.value));
    }
    escape_variables(root);
    return root;
  }
};

Settings::Settings(const Request& request, const Catalog& catalog) : state_(std::make_unique<State>()) {
  if (request.ranks && (*request.ranks < 1 || *request.ranks > kMaxRanks)) {
    throw InputError("the number of ranks is {}, but it must be from 1 to {}.", *request.ranks, kMaxRanks);
  }
  Report report;
  Validated user =
      validate(load_layers(request.files, request.overrides, report), catalog.keys(), request.strict, report);
  state_->update(
      {.user = std::move(user), .catalog = &catalog, .ranks = request.ranks, .hosts = request.hosts},
      std::move(report));
  refuse_oversized(state_->tree(), /*is_final=*/is_given(kWrittenFor));
}

Settings::Settings(const Settings& other) : state_(std::make_unique<State>(*other.state_)) {}
Settings::Settings(Settings&& other) noexcept = default;
Settings& Settings::operator=(Settings&& other) noexcept = default;
Settings::~Settings() = default;

const Config& Settings::config() const { return state_->resolution.config; }

const std::vector<std::string>& Settings::warnings() const { return state_->warnings; }

std::vector<std::string> Settings::notes() const {
  // A line for each section that the recipe filled, without the section's name on every key.
  std::vector<std::string> lines;
  std::string last_section;
  for (const auto& [key, decision] : state_->decided()) {
    if (decision.source != Decision::Source::kRecipe) continue;
    const std::size_t dot = key.path.find('.');
    const std::string section = key.path.substr(0, dot);
    const std::string value = excerpt(as_written(decision.value));
    if (section == last_section) {
      lines.back() += ",";
    } else {
      lines.push_back(fmt::format("the recipe fills {}:", section));
    }
    if (dot != std::string::npos) lines.back() += " " + key.path.substr(key.path.rfind('.') + 1);
    lines.back() += " " + value;
    last_section = section;
  }
  if (const auto idle = state_->unread(/*unsupported=*/false); !idle.empty()) {
    lines.push_back("no effect here: " + join(idle));
  }
  lines.insert(lines.end(), state_->resolution.notes.begin(), state_->resolution.notes.end());
  return lines;
}

std::string Settings::describe(bool all) const {
  const auto rows = state_->decided();
  std::size_t key_width = 0;
  std::size_t value_width = 0;
  const auto is_shown = [&](const Key& key) {
    return all || state_->inputs.user.values.contains(key.path) || std::ranges::count(kOutline, key.path) > 0;
  };
  for (const auto& [key, decision] : rows) {
    if (!is_shown(key)) continue;
    key_width = std::max(key_width, key.path.size());
    if (const std::size_t size = to_line(as_written(decision.value)).size(); size <= kWidestAlignedValue)
      value_width = std::max(value_width, size);
  }
  std::string text = "Honoured:\n";
  for (const auto& [key, decision] : rows) {
    if (!is_shown(key)) continue;
    text += fmt::format("  {:<{}}  {:<{}}  {}\n", key.path, key_width, to_line(as_written(decision.value)),
                        value_width, decision.origin);
  }
  return text + titled("No effect here", state_->unread(/*unsupported=*/false)) +
         titled("Unsupported, but switched off", state_->unread(/*unsupported=*/true)) +
         titled("Unknown, and ignored", state_->inputs.user.unknown);
}

std::string Settings::to_json() const { return to_lines(state_->tree()) + "\n"; }

std::string Settings::to_saved_json() const {
  Node root = state_->tree();
  root.find("train")->find("resume")->text = "auto";
  const Batch& batch = config().batch;
  root.add_path(kWrittenFor, Node::of_whole(batch.global / (batch.micro * batch.accumulation)));
  return to_lines(root) + "\n";
}

bool Settings::is_given(std::string_view key) const {
  const auto decision = state_->resolution.decisions.find(key);
  return decision != state_->resolution.decisions.end() && decision->second.source == Decision::Source::kUser;
}

bool Settings::is_unread(std::string_view key) const {
  return std::ranges::count(state_->unread(/*unsupported=*/false), key) > 0;
}

bool Settings::is_left_open(std::string_view key) const {
  return value_of(key) != nullptr && value_of(key)->is_auto();
}

const Node* Settings::value_of(std::string_view key) const {
  const auto decision = state_->resolution.decisions.find(key);
  return decision != state_->resolution.decisions.end() ? &decision->second.value : nullptr;
}

std::string Settings::origin_of(std::string_view key) const {
  const auto decision = state_->resolution.decisions.find(key);
  DS_ASSERT(decision != state_->resolution.decisions.end());
  return decision->second.origin;
}

void Settings::add(const LaunchFacts& facts) {
  DS_ASSERT(facts.training_samples.value_or(1) > 0);
  DS_ASSERT(config().batch.micro * config().batch.accumulation % facts.micro_batch.value_or(1) == 0);
  Inputs inputs = state_->inputs;
  LaunchFacts& known = inputs.facts;
  if (facts.weights) known.weights = facts.weights;
  if (facts.weights_lack_tokenizer) known.weights_lack_tokenizer = true;
  if (facts.training_samples) known.training_samples = facts.training_samples;
  if (facts.folder) known.folder = facts.folder;
  if (facts.earlier_config) inputs.earlier = read_earlier_run(*facts.earlier_config);
  if (facts.micro_batch) known.micro_batch = facts.micro_batch;
  state_->update(std::move(inputs));
}

const Fingerprints& Settings::fingerprints() const { return state_->resolution.fingerprints; }

fs::path Settings::default_folder(std::uint64_t fingerprint) const {
  return config::default_folder(config().model, fingerprint);
}

// A launch that turned checkpoints off does not bind the next, since saving again loses nothing.
std::string saving_keys_of(const fs::path& earlier) {
  const Node before = read_resolved(earlier);
  Node kept = Node::object();
  for (const std::string_view path : kSavingKeys) {
    std::optional<Node> value = coerce(general_key(path).rule, value_in(before, general_key(path)));
    if (value && (path != kSaveEvery || value->number > 0)) kept.add_path(path, std::move(*value));
  }
  return to_line(kept);
}

std::vector<std::string> Settings::keep_saving(const std::string& saving_keys) {
  Report report;
  const Node kept = parse_argument(saving_keys, "as the run was told", report);
  Inputs inputs = state_->inputs;
  const auto is_said = [&](std::string_view path) { return state_->inputs.user.values.contains(path); };
  const Node now = state_->tree();
  std::vector<std::string> lines;
  for (const std::string_view path : kSavingKeys) {
    const bool is_interval = path == kSaveEvery || path == kSaveEverySeconds;
    const Node* value = kept.find_path(path);
    if (value == nullptr || (is_interval ? is_said(kSaveEvery) || is_said(kSaveEverySeconds) : is_said(path)))
      continue;
    inputs.user.values.emplace(path, *value);
    if (to_line(*value) != to_line(value_in(now, general_key(path))))
      lines.push_back(fmt::format("{} stays {}, {}", path, to_line(*value), value->place));
  }
  state_->update(std::move(inputs));
  return lines;
}

bool Settings::leaves_micro_batch_open() const {
  return state_->resolution.decisions.at("train_micro_batch_size_per_gpu").source ==
         Decision::Source::kLaunch;
}

std::vector<std::string> Settings::differences_from(const fs::path& earlier,
                                                    std::optional<std::int64_t> steps_done,
                                                    SameContent same) const {
  constexpr std::string_view kDecayEnd = "scheduler.params.total_num_steps";
  const Node before = read_resolved(earlier);
  const Node now = state_->tree();
  const auto grows = [&](std::string_view path) { return whole_in(now, path) > whole_in(before, path); };
  const std::int64_t fewest_left = config().diloco ? 1 : 0;  // Its last step makes the final exchange.
  const auto may_change = [&](const Key& key) {
    if (key.path == kSteps)
      return grows(kSteps) || (steps_done && config().train.steps >= *steps_done + fewest_left);
    if (key.path == kDecayEnd) return grows(kSteps) && grows(kDecayEnd);
    const Input input = input_named_by(key.path);
    if (input == Input::kNone) return !key.defines_experiment;
    const Node& old_paths = value_in(before, key);
    const Node& new_paths = value_in(now, key);
    return with_plain_paths(old_paths) == with_plain_paths(new_paths) ||
           (input == Input::kData ? same.data : same.weights && old_paths.kind == new_paths.kind);
  };
  std::vector<std::string> lines;
  for (const Key& key : state_->inputs.catalog->keys().all()) {
    const Node& old_value = value_in(before, key);
    const Node& new_value = value_in(now, key);
    if (to_line(old_value) == to_line(new_value) || may_change(key)) continue;
    lines.push_back(fmt::format("{} was {} and is now {}", key.path, shown(old_value), shown(new_value)));
  }
  return lines;
}

bool Settings::has_length_of(const fs::path& earlier) const {
  const Node before = read_resolved(earlier);
  const Node now = state_->tree();
  const std::string_view path = now.find_path(kEpochs) != nullptr ? kEpochs : kSteps;
  return before.find_path(path) != nullptr &&
         to_line(value_in(before, general_key(path))) == to_line(value_in(now, general_key(path)));
}

}  // namespace dstrain::config
