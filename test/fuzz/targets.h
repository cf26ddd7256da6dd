#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

/// Each of dstrain's parsers as a function of bytes, for libFuzzer (scripts/fuzz) and for test_fuzz.
namespace dstrain::fuzz {

struct Target {
  std::string_view name;
  /// Refuses bad input with an InputError. Any other exception is a finding, so checks use DS_ASSERT.
  void (*run)(std::string_view input);
  /// Inputs that `run` accepts.
  std::vector<std::string> (*seeds)();
};

std::span<const Target> all_targets();

// Each file's share of them.
std::vector<Target> chat_targets();
std::vector<Target> config_targets();
std::vector<Target> data_targets();
std::vector<Target> labelled_targets();
std::vector<Target> run_targets();
std::vector<Target> table_targets();

/// An input that stands for several files is their contents with a divider between them.
std::string joined(std::initializer_list<std::string_view> parts);
/// Exactly `count` parts, padded with empty ones. Any more are dropped.
std::vector<std::string_view> parts_of(std::string_view input, std::size_t count);

/// This process's scratch folder, emptied.
const fs::path& fresh_folder();
/// Writes `content` into a fresh folder, and returns the file's path.
fs::path as_file(std::string_view content, std::string_view name);
/// Writes the first parts of `input` into a fresh folder under `names`, leaving out those that are empty.
const fs::path& as_folder(std::string_view input, std::initializer_list<std::string_view> names);

std::string content_of(const fs::path& file);

}  // namespace dstrain::fuzz
