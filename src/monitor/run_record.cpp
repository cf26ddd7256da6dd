#include "monitor/run_record.h"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "checkpoint/checkpoint_dir.h"

namespace dstrain::monitor {
namespace {

using checkpoint::Inventory;

constexpr auto kFingerprints = std::to_array<std::pair<const char*, std::string RunIdentity::*>>({
    {"settings", &RunIdentity::settings},
    {"length", &RunIdentity::length},
    {"data", &RunIdentity::data},
    {"data_paths", &RunIdentity::data_paths},
    {"weights", &RunIdentity::weights},
    {"weights_paths", &RunIdentity::weights_paths},
});
constexpr const char* kEvaluation = "evaluation";
constexpr const char* kBest = "best";
constexpr const char* kBestEvaluation = "best_evaluation";
constexpr const char* kSaved = "saved";
constexpr const char* kOverwriting = "overwriting";

}  // namespace

RunRecord RunRecord::of(const Inventory::Notes& notes) {
  const auto note = [&](const char* key) { return notes.contains(key) ? notes.at(key) : ""; };
  RunRecord record{.evaluation = note(kEvaluation),
                   .best = note(kBest),
                   .best_evaluation = note(kBestEvaluation),
                   .is_saved = note(kSaved) == "true",
                   .is_overwriting = note(kOverwriting) == "true"};
  for (const auto& [key, member] : kFingerprints) record.identity.*member = note(key);
  return record;
}

Inventory::Notes RunRecord::notes() const {
  Inventory::Notes notes = {{kEvaluation, evaluation},
                            {kBest, best},
                            {kBestEvaluation, best_evaluation},
                            {kSaved, fmt::to_string(is_saved)},
                            {kOverwriting, fmt::to_string(is_overwriting)}};
  for (const auto& [key, member] : kFingerprints) notes[key] = identity.*member;
  return notes;
}

bool holds_run(const Inventory& inventory) {
  return !inventory.files().empty() || !checkpoint::CheckpointDir(inventory.folder()).steps().empty();
}

}  // namespace dstrain::monitor
