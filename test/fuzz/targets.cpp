#include "fuzz/targets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace dstrain::fuzz {
namespace {

constexpr std::string_view kDivider = "\n=next=\n";

class Scratch {
 public:
  Scratch() {
    std::string pattern = fs::temp_directory_path() / "dstrain-fuzz-XXXXXX";
    DS_ASSERT(mkdtemp(pattern.data()) != nullptr);
    path_ = pattern;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Not atomically, which would wait for the disk at every input.
void write(const fs::path& file, std::string_view content) {
  std::ofstream stream(file, std::ios::binary);
  DS_ASSERT((stream << content).flush().good());
}

}  // namespace

std::span<const Target> all_targets() {
  static const std::vector<Target> kTargets = [] {
    std::vector<Target> targets;
    for (const auto& some : {chat_targets(), config_targets(), data_targets(), labelled_targets(),
                             run_targets(), table_targets()})
      targets.insert(targets.end(), some.begin(), some.end());
    return targets;
  }();
  return kTargets;
}

std::string joined(std::initializer_list<std::string_view> parts) {
  return fmt::to_string(fmt::join(parts, kDivider));
}

std::vector<std::string_view> parts_of(std::string_view input, std::size_t count) {
  std::vector<std::string_view> parts(count);
  for (std::string_view& part : parts) {
    part = input.substr(0, input.find(kDivider));
    input.remove_prefix(std::min(input.size(), part.size() + kDivider.size()));
  }
  return parts;
}

const fs::path& fresh_folder() {
  static const Scratch kScratch;
  for (const fs::directory_entry& entry : fs::directory_iterator(kScratch.path())) fs::remove_all(entry);
  return kScratch.path();
}

fs::path as_file(std::string_view content, std::string_view name) {
  fs::path file = fresh_folder() / name;
  write(file, content);
  return file;
}

const fs::path& as_folder(std::string_view input, std::initializer_list<std::string_view> names) {
  const fs::path& folder = fresh_folder();
  const std::vector<std::string_view> parts = parts_of(input, names.size());
  for (std::size_t i = 0; const std::string_view name : names) {
    if (const std::string_view part = parts[i++]; !part.empty()) write(folder / name, part);
  }
  return folder;
}

std::string content_of(const fs::path& file) { return read_file(file, 1 << 20); }

}  // namespace dstrain::fuzz
