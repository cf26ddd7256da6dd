#include "checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/units.h"
#include "checkpoint/safetensors_header.h"

namespace dstrain::checkpoint {
namespace {

using nlohmann::json;

constexpr std::string_view kChecksumKey = R"("checksum":)";
constexpr std::int64_t kMostRanks = 1 << 20;
constexpr std::int64_t kMostMoments = 16;
/// Small enough that sums and products with a part's number cannot overflow.
constexpr std::int64_t kMostElements = std::int64_t{1} << 40U;
constexpr std::int64_t kMostCounted = std::int64_t{1} << 62U;

constexpr auto kCounters = std::to_array<std::pair<const char*, std::int64_t RunState::*>>({
    {"step", &RunState::step},
    {"updates", &RunState::updates},
    {"inherited_updates", &RunState::inherited_updates},
    {"samples", &RunState::samples},
    {"tokens", &RunState::tokens},
    {"clean_in_a_row", &RunState::clean_in_a_row},
    {"skipped_in_a_row", &RunState::skipped_in_a_row},
    {"bad_losses_in_a_row", &RunState::bad_losses_in_a_row},
    {"hysteresis_left", &RunState::hysteresis_left},
});
constexpr auto kReals = std::to_array<std::pair<const char*, double RunState::*>>({
    {"loss_scale", &RunState::loss_scale},
    {"highest_lr", &RunState::highest_lr},
});
constexpr const char* kFrozenVariance = "frozen_variance";
constexpr const char* kFirstLoss = "first_loss";
constexpr const char* kBlownUp = "blown_up_in_a_row";

std::string hex(std::uint64_t value) { return fmt::format("{:016x}", value); }

/// The end of a manifest, which vouches for all that comes before it.
std::string seal_of(std::string_view body) {
  return fmt::format("{} \"{}\"\n}}\n", kChecksumKey, hex(hash_text(body)));
}

/// Brackets within names count too, which a limit this far above a real manifest's depth can afford.
bool is_shallow(std::string_view text) {
  constexpr int kDeepest = 32;
  int depth = 0;
  return std::ranges::all_of(text, [&](char c) {
    if (c == '[' || c == '{') ++depth;
    if ((c == ']' || c == '}') && depth > 0) --depth;
    return depth <= kDeepest;
  });
}

/// A manifest's text, and checked ways into it.
class Document {
 public:
  explicit Document(const fs::path& folder) : path_(folder / kManifestFile) {
    std::error_code error;
    if (!fs::is_regular_file(path_, error)) refuse(error ? error.message() : "it is not a file");
    text_ = read_file(path_, kMaxHeaderBytes);
    if (is_shallow(text_)) root_ = json::parse(text_, nullptr, /*allow_exceptions=*/false);
    if (!root_.is_object()) refuse("the JSON is damaged or cut short");
    if (text(root_, "format") != kFormatName) refuse("it is not the manifest of a dstrain checkpoint");
    version_ = whole(root_, "format_version", 1, kMostCounted);
  }

  void refuse_newer_format() const {
    if (version_ <= kFormatVersion) return;
    throw InputError(
        "{} has format version {}, which is newer than this dstrain reads ({}). Use the release that wrote "
        "it, or a later one",
        path_.string(), version_, kFormatVersion);
  }

  [[nodiscard]] Manifest manifest() const {
    refuse_newer_format();
    const std::string_view body = std::string_view(text_).substr(0, text_.rfind(kChecksumKey));
    if (text_.substr(body.size()) != seal_of(body)) refuse("its checksum does not match its content");
    Manifest manifest{.state = run_state(field(root_, "state", json::value_t::object)),
                      .data_fingerprint = hash(root_, "data_fingerprint"),
                      .ranks = whole(root_, "ranks", 1, kMostRanks),
                      .ep_size = whole(root_, "ep_size", 1, kMostRanks),
                      .optimizer = text(root_, "optimizer"),
                      .moments = moments()};
    std::set<std::string> names;
    for (const json& entry : field(root_, "tensors", json::value_t::array)) {
      const std::string& name = manifest.tensors.emplace_back(tensor(entry, manifest.ranks)).name;
      if (!names.insert(name).second) refuse(fmt::format("tensor '{}' is listed twice", name));
    }
    for (const auto& [name, part] : field(root_, "shared", json::value_t::object).items())
      manifest.extra_parts[name] = in_range(part, name, 0, manifest.ranks - 1);
    manifest.files = files(manifest.ranks);
    return manifest;
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{}: {}", path_.string(), cause);
  }

  [[noreturn]] void refuse_value(std::string_view key) const {
    refuse(fmt::format("\"{}\" is missing or has an impossible value", printable_name(key)));
  }

  [[nodiscard]] const json& field(const json& object, const char* key, json::value_t type) const {
    const auto found = object.find(key);
    if (found == object.end() || found->type() != type) refuse_value(key);
    return *found;
  }

  [[nodiscard]] std::int64_t in_range(const json& value, std::string_view key, std::int64_t least,
                                      std::int64_t most) const {
    if (!value.is_number_unsigned() || std::cmp_less(value.get<std::uint64_t>(), least) ||
        std::cmp_greater(value.get<std::uint64_t>(), most))
      refuse_value(key);
    return value.get<std::int64_t>();
  }

  [[nodiscard]] std::int64_t whole(const json& object, const char* key, std::int64_t least,
                                   std::int64_t most) const {
    return in_range(field(object, key, json::value_t::number_unsigned), key, least, most);
  }

  [[nodiscard]] std::string text(const json& object, const char* key) const {
    auto value = field(object, key, json::value_t::string).get<std::string>();
    if (value.empty() || printable_name(value) != value || value == "__metadata__") refuse_value(key);
    return value;
  }

  [[nodiscard]] std::uint64_t hash(const json& object, const char* key) const {
    const std::string digits = text(object, key);
    std::uint64_t value = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
    if (hex(value) != digits) refuse_value(key);
    return value;
  }

  [[nodiscard]] RunState run_state(const json& object) const {
    RunState state;
    for (const auto& [key, member] : kCounters) state.*member = whole(object, key, 0, kMostCounted - 1);
    for (const auto& [key, member] : kReals) {
      const auto found = object.find(key);
      if (found == object.end() || !found->is_number()) refuse_value(key);
      state.*member = found->get<double>();
    }
    if (object.contains(kFrozenVariance))
      state.frozen_variance = field(object, kFrozenVariance, json::value_t::boolean).get<bool>();
    if (object.contains(kFirstLoss))
      state.first_loss = field(object, kFirstLoss, json::value_t::number_float).get<double>();
    if (object.contains(kBlownUp)) state.blown_up_in_a_row = whole(object, kBlownUp, 0, state.step);
    if (state.loss_scale <= 0 || state.loss_scale > std::numeric_limits<float>::max())
      refuse_value("loss_scale");
    if (state.updates + state.skipped_in_a_row > state.step ||
        state.bad_losses_in_a_row > state.skipped_in_a_row)
      refuse("its counts of steps contradict each other");
    return state;
  }

  [[nodiscard]] std::vector<std::string> moments() const {
    std::vector<std::string> names;
    for (const json& name : field(root_, "moments", json::value_t::array)) {
      if (!name.is_string() || std::ssize(names) == kMostMoments) refuse_value("moments");
      names.push_back(name.get<std::string>());
    }
    return names;
  }

  [[nodiscard]] SavedTensor tensor(const json& entry, std::int64_t parts) const {
    SavedTensor tensor{.name = text(entry, "name"),
                       .has_moments = field(entry, "moments", json::value_t::boolean).get<bool>(),
                       .cut = {.first_part = whole(entry, "part", 0, parts - 1),
                               .part_step = whole(entry, "part_step", 1, parts),
                               .head = whole(entry, "head", 1, kMostElements),
                               .each = whole(entry, "each", 1, kMostElements)}};
    std::int64_t count = 1;
    for (const json& extent : field(entry, "shape", json::value_t::array)) {
      if (tensor.shape.size() == kMaxDimensions) refuse_value("shape");
      count *= tensor.shape.emplace_back(in_range(extent, "shape", 1, kMostElements / count));
    }
    if (tensor.cut.head > count || tensor.slice_with(count - 1).part >= parts)
      refuse(fmt::format("tensor '{}' does not fit the parts that it is said to lie in", tensor.name));
    return tensor;
  }

  [[nodiscard]] std::map<std::string, FileSum> files(std::int64_t parts) const {
    std::map<std::string, FileSum> sums;
    for (const auto& [name, entry] : field(root_, "files", json::value_t::object).items()) {
      if (name.find('/') != std::string::npos || printable_name(name) != name)
        refuse(fmt::format("'{}' is not the name of a file in the same folder", printable_name(name)));
      sums[name] = {whole(entry, "bytes", 0, kMostCounted), hash(entry, "xxh3")};
    }
    for (std::int64_t part = 0; part < parts; ++part) {
      if (!sums.contains(part_file(part))) refuse_value(part_file(part));
    }
    return sums;
  }

  fs::path path_;
  std::string text_;
  json root_;
  std::int64_t version_ = 0;
};

/// One to a line, which keeps a large model's manifest short and fit for grep.
std::string in_lines(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "\n  " : ",\n  ") + item;
  return text + "\n";
}

}  // namespace

std::string part_file(std::int64_t part) { return fmt::format("part-{:05}.safetensors", part); }

std::string key_of(std::string_view moment, std::string_view tensor) {
  return moment.empty() ? std::string(tensor) : fmt::format("{}/{}", moment, tensor);
}

std::string key_of_extra(std::string_view name, bool per_rank) {
  return key_of(per_rank ? "own" : "shared", name);
}

Slice SavedTensor::slice_with(std::int64_t element) const {
  if (element < cut.head) return {cut.first_part, 0, cut.head};
  const std::int64_t later = (element - cut.head) / cut.each;
  const std::int64_t first = cut.head + later * cut.each;
  return {cut.first_part + (later + 1) * cut.part_step, first,
          std::min(cut.each, element_count(shape) - first)};
}

std::optional<Slice> SavedTensor::slice_in(std::int64_t part) const {
  if (part < cut.first_part || (part - cut.first_part) % cut.part_step != 0) return std::nullopt;
  const std::int64_t index = (part - cut.first_part) / cut.part_step;
  const std::int64_t first = index == 0 ? 0 : cut.head + (index - 1) * cut.each;
  return first < element_count(shape) ? std::optional(slice_with(first)) : std::nullopt;
}

Shape SavedTensor::shape_of(const Slice& slice) const {
  return slice.count == element_count(shape) ? shape : Shape{slice.count};
}

std::string to_json(const Manifest& manifest) {
  using nlohmann::ordered_json;
  ordered_json state;
  for (const auto& [key, member] : kCounters) state[key] = manifest.state.*member;
  for (const auto& [key, member] : kReals) state[key] = manifest.state.*member;
  if (manifest.state.frozen_variance) state[kFrozenVariance] = true;
  if (manifest.state.first_loss != 0) state[kFirstLoss] = manifest.state.first_loss;
  if (manifest.state.blown_up_in_a_row > 0) state[kBlownUp] = manifest.state.blown_up_in_a_row;
  std::vector<std::string> tensors;
  tensors.reserve(manifest.tensors.size());
  for (const auto& [name, shape, has_moments, cut] : manifest.tensors) {
    tensors.push_back(ordered_json{
        {"name", name},
        {"shape", shape},
        {"moments", has_moments},
        {"part", cut.first_part},
        {"part_step", cut.part_step},
        {"head", cut.head},
        {"each",
         cut.each}}.dump());
  }
  std::vector<std::string> files;
  files.reserve(manifest.files.size());
  for (const auto& [name, sum] : manifest.files)
    files.push_back(
        fmt::format(R"({}:{{"bytes":{},"xxh3":"{}"}})", json(name).dump(), sum.bytes, hex(sum.xxh3)));
  const std::string body =
      fmt::format(R"({{
"format": "{}",
"format_version": {},
"state": {},
"data_fingerprint": "{}",
"ranks": {},
"ep_size": {},
"optimizer": {},
"moments": {},
"tensors": [{}],
"shared": {},
"files": {{{}}},
)",
                  kFormatName, kFormatVersion, state.dump(), hex(manifest.data_fingerprint), manifest.ranks,
                  manifest.ep_size, json(manifest.optimizer).dump(), json(manifest.moments).dump(),
                  in_lines(tensors), json(manifest.extra_parts).dump(), in_lines(files));
  return body + seal_of(body);
}

void refuse_oversized(const Manifest& manifest) {
  constexpr std::int64_t kBytesPerFile = 96;
  constexpr std::int64_t kOtherFiles = 256;
  if (std::ssize(to_json(manifest)) + (manifest.ranks + kOtherFiles) * kBytesPerFile <= kMaxHeaderBytes)
    return;
  throw InputError(
      "the model has {} tensors, and a checkpoint's list of them would exceed the limit of {}. Use fewer "
      "layers or experts, or do without checkpoints: --set train.save_every=0",
      format_count(std::ssize(manifest.tensors)), format_bytes(kMaxHeaderBytes));
}

Manifest read_manifest(const fs::path& folder) { return Document(folder).manifest(); }

void refuse_newer_format(const fs::path& folder) {
  std::optional<Document> document;
  try {
    document.emplace(folder);
  } catch (const InputError&) {
    return;
  }
  document->refuse_newer_format();
}

}  // namespace dstrain::checkpoint
