#pragma once

#include <array>
#include <string>

#include "checkpoint/inventory.h"

/// The names of a run's files, and what its inventory records about the run.
namespace dstrain::monitor {

// What a run writes in its folder, besides checkpoints.
inline constexpr const char* kInventoryFile = ".dstrain.json";
inline constexpr const char* kConfigFile = "config.resolved.json";
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSummaryFile = "summary.json";
inline constexpr const char* kPredictionsFile = "predictions.json";
inline constexpr const char* kConfusionFile = "confusion.json";
/// What a task may write at the final evaluation.
inline constexpr std::array kEvaluationFiles = {kPredictionsFile, kConfusionFile};
inline constexpr const char* kModelFolder = "model";
inline constexpr const char* kModelConfig = "model/config.json";
inline constexpr const char* kModelWeights = "model/model.safetensors";
// Under LoRA, in their place.
inline constexpr const char* kAdapterFolder = "adapter";
inline constexpr const char* kAdapterWeights = "adapter/adapter_model.safetensors";
// The model or the adapter of the best evaluation, and that evaluation.
inline constexpr const char* kBestFolder = "best";
inline constexpr const char* kBestScoresFile = "best/evaluation.json";

/// What a run is, as fingerprints. An empty one is not known: the input is gone, or has not been read yet, or
/// the run is from a release that did not record it.
struct RunIdentity {
  std::string settings;  ///< The keys that define the experiment, but for the inputs' paths.
  std::string length;
  std::string data;  ///< The training samples.
  std::string data_paths;
  std::string weights;  ///< Those that it starts from.
  std::string weights_paths;
};

/// What a run keeps in its inventory, besides its files.
struct RunRecord {
  RunIdentity identity;
  std::string evaluation;  ///< A fingerprint of what the summary's score was measured on.
  /// This run's `Best` as JSON. Empty if it has none: any best/ is then that of the run that it overwrote.
  std::string best;
  std::string best_evaluation;  ///< A fingerprint of what that was measured on.
  bool is_saved = false;        ///< It has published trained weights, so a lack of checkpoints is a loss.
  bool is_overwriting = false;  ///< Its last launch had train.resume=overwrite, and did not get to its end.

  static RunRecord of(const checkpoint::Inventory::Notes& notes);
  [[nodiscard]] checkpoint::Inventory::Notes notes() const;
};

/// The inventory of a run's folder. Version 0.1.0 kept none, so there the files are those that a manifest or
/// a summary accounts for. Changes nothing.
checkpoint::Inventory open_inventory(const fs::path& run);

/// Whether the inventory's folder shows any sign of a run of dstrain's.
bool holds_run(const checkpoint::Inventory& inventory);

}  // namespace dstrain::monitor
