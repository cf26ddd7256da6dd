#include "tokenizer/files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "base/unicode.h"
#include "tokenizer/file_names.h"

namespace dstrain::tokenizer {
namespace {

constexpr std::int64_t kMaxFileBytes = std::int64_t{64} << 20U;
constexpr std::string_view kConfigFile = "tokenizer_config.json";
constexpr const char* kAdvice = "it should be as Transformers saves it";

/// A broken link in the Hugging Face cache counts, so that it is reported and not passed over.
bool is_present(const fs::path& path) {
  std::error_code absent;
  if (fs::is_other(path, absent))
    throw InputError("{} is a pipe or a device; save it to a file", path.string());
  return fs::exists(fs::symlink_status(path, absent));
}

}  // namespace

Files::Files(fs::path folder) : folder_(std::move(folder)) {
  const auto load = [&](const char* name) {
    if (is_present(folder_ / name)) contents_.emplace(name, read_file(folder_ / name, kMaxFileBytes));
  };
  std::ranges::for_each(kDefiningFiles, load);
  std::ranges::for_each(kCopiedFiles, load);
  if (is_present(folder_ / "config.json")) model_config_ = JsonNode::read(folder_ / "config.json", kAdvice);
}

std::string Files::text(std::string_view name) const {
  DS_ASSERT(has(name));
  return decode_text(contents_.find(name)->second, path_of(name));
}

std::optional<JsonNode> Files::json(std::string_view name) const {
  if (!has(name)) return std::nullopt;
  return JsonNode::parse(text(name), path_of(name), kAdvice);
}

std::vector<std::string> Files::lines(std::string_view name) const {
  const std::string whole = text(name);
  const char line_end = whole.find('\n') == std::string::npos ? '\r' : '\n';
  std::vector<std::string> lines;
  for (std::size_t begin = 0; begin < whole.size();) {
    const std::size_t end = std::min(whole.find(line_end, begin), whole.size());
    std::string& line = lines.emplace_back(whole, begin, end - begin);
    line.erase(line.find_last_not_of(" \t\r") + 1);
    begin = end + 1;
  }
  while (!lines.empty() && lines.back().empty()) lines.pop_back();
  return lines;
}

Files Files::with_settings(const nlohmann::json& settings) const {
  Files changed = *this;
  if (settings.empty()) return changed;
  std::string& config = changed.contents_[std::string(kConfigFile)] =
      has(kConfigFile) ? text(kConfigFile) : "{}";
  nlohmann::json merged = parse_json(config);
  const std::size_t size_if_new = merged.size() + settings.size();
  merged.update(settings);
  if (merged.size() < size_if_new) {
    config = merged.dump(2) + "\n";
    return changed;
  }
  // New members go in before the closing brace, so that all the rest stays as it was written.
  config.resize(config.find_last_not_of(kBlanks, config.rfind('}') - 1) + 1);
  if (!config.ends_with('{')) config += ',';
  config += settings.dump(2).substr(1) + "\n";
  return changed;
}

void Files::save(const fs::path& folder) const {
  for (const auto& [name, content] : contents_) write_file_atomically(folder / name, content);
}

}  // namespace dstrain::tokenizer
