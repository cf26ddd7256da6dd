#pragma once

#include <functional>

#include "checkpoint/reader.h"

/// Writes a model's folder as Transformers reads it, holding a few megabytes at a time.
namespace dstrain::checkpoint {

struct ExportFormat {
  DType dtype = DType::kFloat32;
  /// Weights of more bytes are written in shards of at most this many, with an index. No tensor is cut.
  std::int64_t shard_bytes = 5'000'000'000;
};

struct ModelToExport {
  std::vector<TensorEntry> tensors;
  /// Fills `values` with consecutive elements of one of them.
  std::function<void(const std::string& name, std::int64_t first_element, std::span<float> values)> read;
  std::map<std::string, std::string> files;  ///< The contents of config.json and the tokenizer's, by name.
};

/// Throws InputError rather than replace a file, and if a value is too large for the type.
void export_model(ModelToExport model, const fs::path& folder, const ExportFormat& format = {});
/// The same for a verified checkpoint.
void export_model(const Reader& checkpoint, const fs::path& folder, const ExportFormat& format = {});
/// The same for a folder with a config.json and a model.safetensors, such as a run's best/.
void export_model_folder(const fs::path& model, const fs::path& folder, const ExportFormat& format = {});

}  // namespace dstrain::checkpoint
