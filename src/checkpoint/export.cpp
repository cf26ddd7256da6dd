#include "checkpoint/export.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <list>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/pretrained.h"
#include "tokenizer/file_names.h"

namespace dstrain::checkpoint {
namespace {

struct Shard {
  std::string file;
  std::vector<TensorEntry> tensors;
  std::int64_t bytes = 0;
};

std::vector<Shard> cut_into_shards(const std::vector<TensorEntry>& tensors, const ExportFormat& format) {
  std::vector<Shard> shards(1, {.file = std::string(kWeightsFile)});
  for (const TensorEntry& tensor : tensors) {
    const std::int64_t bytes = element_count(tensor.shape) * bytes_of(format.dtype);
    if (shards.back().bytes > 0 && shards.back().bytes + bytes > format.shard_bytes) shards.emplace_back();
    shards.back().tensors.push_back(tensor);
    shards.back().bytes += bytes;
  }
  for (std::size_t i = 0; shards.size() > 1 && i < shards.size(); ++i)
    shards[i].file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
  return shards;
}

std::string index_of(const std::vector<Shard>& shards) {
  nlohmann::json files;
  std::int64_t bytes = 0;
  for (const Shard& shard : shards) {
    for (const TensorEntry& tensor : shard.tensors) files[tensor.name] = shard.file;
    bytes += shard.bytes;
  }
  return nlohmann::json{{"metadata", {{"total_size", bytes}}}, {"weight_map", files}}.dump(2) + "\n";
}

/// A config.json that states a 16-bit type. Transformers 4 has another name for the key.
std::string with_dtype(const std::string& config, DType dtype) {
  nlohmann::json root = JsonNode::parse(config, "config.json", "it should hold an object").value();
  root["dtype"] = dtype == DType::kFloat16 ? "float16" : "bfloat16";
  if (root.contains("torch_dtype")) root["torch_dtype"] = root["dtype"];
  return root.dump(2) + "\n";
}

/// Throws InputError if the export would replace a file. Small files with the same content, as an export that
/// was interrupted leaves them, do not count.
void refuse_to_replace(const ModelToExport& model, const std::vector<Shard>& shards, const fs::path& folder) {
  std::error_code absent;
  if (fs::exists(folder, absent) && !fs::is_directory(folder, absent))
    throw InputError("{} is a file. Name a folder to export to", folder.string());
  const auto refuse_if = [&](bool is_in_the_way, std::string_view name) {
    if (!is_in_the_way) return;
    throw InputError("{} is there already. Export to another folder, or remove it", (folder / name).string());
  };
  for (const std::string_view name : {kWeightsFile, kShardIndexFile, kManifestFile, kAdapterConfigFile})
    refuse_if(fs::exists(folder / name, absent), name);
  for (const Shard& shard : shards) refuse_if(fs::exists(folder / shard.file, absent), shard.file);
  for (const char* name : tokenizer::kDefiningFiles)
    refuse_if(fs::exists(folder / name, absent) && !model.files.contains(name), name);
  for (const auto& [name, content] : model.files) {
    Checksum wanted;
    wanted.add(std::as_bytes(std::span(content)));
    refuse_if(fs::exists(folder / name, absent) && sum_of_file(folder / name) != wanted.sum(), name);
  }
}

void refuse_beyond_fp16(const std::string& name, std::span<const float> values) {
  constexpr float kRoundsToInfinity = 65520;
  const auto large = std::ranges::find_if(values, [](float x) { return std::abs(x) >= kRoundsToInfinity; });
  if (large == values.end()) return;
  throw InputError("tensor '{}' holds {}, which is too large for fp16. Use --dtype bf16", name, *large);
}

void write_tensors(const ModelToExport& model, const Shard& shard, DType dtype, SafetensorsWriter& writer) {
  std::vector<float> buffer(1U << 20U);
  for (const TensorEntry& tensor : shard.tensors) {
    const std::int64_t count = element_count(tensor.shape);
    for (std::int64_t first = 0; first < count; first += std::ssize(buffer)) {
      const std::span<float> values = std::span(buffer).first(std::min(std::ssize(buffer), count - first));
      model.read(tensor.name, first, values);
      if (dtype == DType::kFloat16) refuse_beyond_fp16(tensor.name, values);
      writer.write(tensor.name, first, values);
    }
  }
}

}  // namespace

// The file that makes the folder a model comes last, so that a folder that has it has the rest.
void export_model(ModelToExport model, const fs::path& folder, const ExportFormat& format) {
  if (format.dtype != DType::kFloat32 && model.files.contains("config.json"))
    model.files["config.json"] = with_dtype(model.files["config.json"], format.dtype);
  const std::vector<Shard> shards = cut_into_shards(model.tensors, format);
  refuse_to_replace(model, shards, folder);
  std::list<SafetensorsWriter> writers;
  for (const Shard& shard : shards) {
    write_tensors(model, shard, format.dtype,
                  writers.emplace_back(folder / shard.file, shard.tensors, format.dtype));
  }
  for (const auto& [name, content] : model.files) write_file_atomically(folder / name, content);
  for (SafetensorsWriter& writer : writers) writer.commit();
  if (shards.size() > 1) write_file_atomically(folder / kShardIndexFile, index_of(shards));
}

void export_model(const Reader& checkpoint, const fs::path& folder, const ExportFormat& format) {
  ModelToExport model{.tensors = checkpoint.manifest().tensor_entries()};
  const PretrainedWeights weights(checkpoint.folder(), model.tensors, "");
  model.read = [&](const std::string& name, std::int64_t first_element, std::span<float> values) {
    weights.read(name, first_element, values);
  };
  for (const std::string& name : checkpoint.model_files())
    model.files[name] = read_file(checkpoint.folder() / name, kMaxJsonBytes);
  export_model(std::move(model), folder, format);
}

void export_model_folder(const fs::path& model, const fs::path& folder, const ExportFormat& format) {
  const SafetensorsReader weights(model / kWeightsFile);
  ModelToExport exported{.read = std::bind_front(&SafetensorsReader::read, &weights)};
  for (const auto& [name, tensor] : weights.tensors()) {
    if (is_readable_as_float(tensor.dtype)) exported.tensors.push_back({name, tensor.shape});
  }
  const auto copy = [&](const char* name) {
    if (fs::exists(model / name)) exported.files[name] = read_file(model / name, kMaxJsonBytes);
  };
  std::ranges::for_each(std::array{"config.json", "generation_config.json", "preprocessor_config.json"},
                        copy);
  std::ranges::for_each(tokenizer::kDefiningFiles, copy);
  std::ranges::for_each(tokenizer::kCopiedFiles, copy);
  export_model(std::move(exported), folder, format);
}

}  // namespace dstrain::checkpoint
