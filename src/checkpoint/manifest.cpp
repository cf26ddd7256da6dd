#include "checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/units.h"
#include "checkpoint/safetensors.h"

namespace dstrain::checkpoint {
namespace {

using nlohmann::ordered_json;

constexpr std::string_view kChecksumKey = R"("checksum":)";
constexpr std::int64_t kMaxRanks = 1 << 20;
constexpr std::size_t kMaxMoments = 16;
/// Small enough that sums and products with a part's number cannot overflow.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 40U;
constexpr std::int64_t kMaxCount = (std::int64_t{1} << 62U) - 1;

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

/// The manifest's last lines, which hold the checksum of `body`: all that comes before them.
std::string checksum_lines(std::string_view body) {
  return fmt::format("{} \"{}\"\n}}\n", kChecksumKey, format_hash(hash_text(body)));
}

std::string read_manifest_text(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error))
    throw InputError("{}: {}", path.string(), error ? error.message() : "it is not a file");
  return read_file(path, kMaxHeaderBytes);
}

JsonNode parse_manifest(std::string_view text, const fs::path& path) {
  JsonNode root = JsonNode::parse(text, path.string(), "it is not as dstrain writes a manifest");
  if (root.at("format").text() != kFormatName)
    throw InputError("{}: it is not the manifest of a dstrain checkpoint", path.string());
  return root;
}

void refuse_if_newer(std::int64_t version, const fs::path& path) {
  if (version <= kFormatVersion) return;
  throw InputError(
      "{} has format version {}, which is newer than this dstrain reads ({}). Use the release that wrote "
      "it, or a later one",
      path.string(), version, kFormatVersion);
}

std::string read_name(const JsonNode& node) {
  const std::string& name = node.text();
  node.require(!name.empty() && printable_name(name) == name && name != "__metadata__", "a printable name");
  return name;
}

RunState read_state(const JsonNode& object) {
  RunState state{.loss_scale = object.at("loss_scale").number(),
                 .highest_lr = object.at("highest_lr").number(),
                 .frozen_variance = object.flag("frozen_variance", false)};
  for (const auto& [key, member] : kCounters) state.*member = object.at(key).integer_in(0, kMaxCount);
  if (const auto loss = object.find("first_loss")) state.first_loss = loss->number();
  if (const auto count = object.find("blown_up_in_a_row"))
    state.blown_up_in_a_row = count->integer_in(0, state.step);
  object.at("loss_scale")
      .require(state.loss_scale > 0 && state.loss_scale <= FLT_MAX, "a positive fp32 number");
  if (state.updates + state.skipped_in_a_row > state.step ||
      state.bad_losses_in_a_row > state.skipped_in_a_row)
    throw InputError("{} has counts of steps that contradict each other", object.place());
  return state;
}

ordered_json state_to_json(const RunState& state) {
  ordered_json object;
  for (const auto& [key, member] : kCounters) object[key] = state.*member;
  object["loss_scale"] = state.loss_scale;
  object["highest_lr"] = state.highest_lr;
  if (state.frozen_variance) object["frozen_variance"] = true;
  if (state.first_loss != 0) object["first_loss"] = state.first_loss;
  if (state.blown_up_in_a_row > 0) object["blown_up_in_a_row"] = state.blown_up_in_a_row;
  return object;
}

SavedTensor read_tensor(const JsonNode& entry, std::int64_t parts) {
  SavedTensor tensor{.name = read_name(entry.at("name")),
                     .has_moments = entry.at("moments").boolean(),
                     .cut = {.first_part = entry.at("part").integer_in(0, parts - 1),
                             .part_step = entry.at("part_step").integer_in(1, parts),
                             .head = entry.at("head").integer_in(1, kMaxElements),
                             .each = entry.at("each").integer_in(1, kMaxElements)}};
  std::int64_t count = 1;
  for (const JsonNode& extent : entry.at("shape").elements(kMaxDimensions))
    count *= tensor.shape.emplace_back(extent.integer_in(1, kMaxElements / count));
  if (tensor.cut.head > count || tensor.slice_with(count - 1).part >= parts)
    throw InputError("{}, '{}', does not fit the parts that it is said to lie in", entry.place(),
                     tensor.name);
  return tensor;
}

ordered_json tensor_to_json(const SavedTensor& tensor) {
  const auto& [name, shape, has_moments, cut] = tensor;
  return {{"name", name},
          {"shape", shape},
          {"moments", has_moments},
          {"part", cut.first_part},
          {"part_step", cut.part_step},
          {"head", cut.head},
          {"each", cut.each}};
}

std::map<std::string, FileSum> read_files(const JsonNode& object, std::int64_t parts) {
  std::map<std::string, FileSum> sums;
  for (const auto& [name, entry] : object.members()) {
    if (!is_plain_file_name(name))
      throw InputError("{} is not the name of a file in the same folder", entry.place());
    sums[name] = FileSum::read(entry);
  }
  for (std::int64_t part = 0; part < parts; ++part) {
    if (!sums.contains(part_file(part))) throw InputError("{} lacks {}", object.place(), part_file(part));
  }
  return sums;
}

/// Prints a list or an object with one entry to a line, which keeps a large manifest short and fit for grep.
std::string dump_in_lines(const ordered_json& container) {
  const bool is_list = container.is_array();
  std::string lines;
  for (const auto& entry : container.items())
    lines += (lines.empty() ? "\n  " : ",\n  ") + (is_list ? "" : json_quote(entry.key()) + ":") +
             entry.value().dump();
  return is_list ? "[" + lines + "\n]" : "{" + lines + "\n}";
}

}  // namespace

std::string part_file(std::int64_t part) { return fmt::format("part-{:05}.safetensors", part); }

std::string key_of(std::string_view moment, std::string_view tensor, std::int64_t worker) {
  if (worker > 0) return fmt::format("worker-{}/{}/{}", worker, moment, tensor);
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

std::vector<TensorEntry> Manifest::tensor_entries() const {
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (const SavedTensor& tensor : tensors) entries.push_back({tensor.name, tensor.shape});
  return entries;
}

std::string to_json(const Manifest& manifest) {
  ordered_json tensors = ordered_json::array();
  for (const SavedTensor& tensor : manifest.tensors) tensors.push_back(tensor_to_json(tensor));
  std::map<std::string, ordered_json> files;
  for (const auto& [name, sum] : manifest.files) files[name] = sum.to_json();
  ordered_json root = {{"format", kFormatName},
                       {"format_version", kFormatVersion},
                       {"state", state_to_json(manifest.state)},
                       {"data_fingerprint", format_hash(manifest.data_fingerprint)},
                       {"ranks", manifest.ranks},
                       {"ep_size", manifest.ep_size},
                       {"optimizer", manifest.optimizer},
                       {"moments", manifest.moments},
                       {"tensors", std::move(tensors)},
                       {"shared", manifest.extra_parts},
                       {"files", files}};
  if (manifest.group_size > 0) root["group_size"] = manifest.group_size;
  for (const RunState& worker : manifest.state.workers) root["workers"].push_back(state_to_json(worker));
  std::string body = "{\n";
  for (const auto& [key, value] : root.items())
    body += json_quote(key) + ": " +
            (key == "tensors" || key == "files" ? dump_in_lines(value) : value.dump()) + ",\n";
  return body + checksum_lines(body);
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

Manifest read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifestFile;
  const std::string text = read_manifest_text(path);
  const JsonNode root = parse_manifest(text, path);
  refuse_if_newer(root.at("format_version").integer_in(1, kMaxCount), path);
  const std::string_view body = std::string_view(text).substr(0, text.rfind(kChecksumKey));
  if (text.substr(body.size()) != checksum_lines(body))
    throw InputError("{}: its checksum does not match its content", path.string());

  Manifest manifest{.state = read_state(root.at("state")),
                    .data_fingerprint = read_hash(root.at("data_fingerprint")),
                    .ranks = root.at("ranks").integer_in(1, kMaxRanks),
                    .ep_size = root.at("ep_size").integer_in(1, kMaxRanks),
                    .optimizer = read_name(root.at("optimizer"))};
  if (const auto size = root.find("group_size")) manifest.group_size = size->integer_in(1, manifest.ranks);
  if (const auto workers = root.find("workers")) {
    for (const JsonNode& worker : workers->elements(manifest.ranks))
      manifest.state.workers.push_back(read_state(worker));
    workers->require(manifest.ranks % manifest.worker_count() == 0, "a list whose length divides the ranks");
  }
  for (const JsonNode& moment : root.at("moments").elements(kMaxMoments))
    manifest.moments.push_back(moment.text());
  std::set<std::string> names;
  for (const JsonNode& entry : root.at("tensors").elements()) {
    const std::string& name =
        manifest.tensors.emplace_back(read_tensor(entry, manifest.ranks / manifest.worker_count())).name;
    if (!names.insert(name).second) throw InputError("{}: tensor '{}' is listed twice", path.string(), name);
  }
  for (const auto& [name, part] : root.at("shared").members())
    manifest.extra_parts[name] = part.integer_in(0, manifest.ranks - 1);
  manifest.files = read_files(root.at("files"), manifest.ranks);
  return manifest;
}

void refuse_newer_format(const fs::path& folder) {
  const fs::path path = folder / kManifestFile;
  std::int64_t version = 0;
  try {
    version = parse_manifest(read_manifest_text(path), path).at("format_version").integer_in(1, kMaxCount);
  } catch (const InputError&) {
    return;  // It is damaged, which reading it reports.
  }
  refuse_if_newer(version, path);
}

}  // namespace dstrain::checkpoint
