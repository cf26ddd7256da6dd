// DeepSpeed's csv_monitor: a file for each tag.

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "monitor/appended_file.h"
#include "monitor/sink.h"

namespace dstrain::monitor {
namespace {

bool is_csv_of_tag(const std::string& name) {
  return (name.starts_with("Train_Samples_") || name.starts_with("Eval_Samples_")) && name.ends_with(".csv");
}

class CsvFiles final : public Sink {
 public:
  explicit CsvFiles(fs::path folder) : folder_(std::move(folder)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
      if (is_csv_of_tag(entry.path().filename())) fs::remove(entry);
    }
  }

  void write(const Event& event) override {
    for (const auto& [tag, value] : event.scalars)
      file_of(tag).write(fmt::format("{},{}\n", event.samples, value));
  }

  void flush() override {
    for (auto& [tag, file] : files_) file.flush();
  }

 private:
  AppendedFile& file_of(const std::string& tag) {
    if (const auto found = files_.find(tag); found != files_.end()) return found->second;
    std::string name = tag + ".csv";
    std::ranges::replace(name, '/', '_');
    AppendedFile& file = files_.emplace(tag, folder_ / name).first->second;
    file.write(fmt::format("step,{}\n", tag.substr(tag.rfind('/') + 1)));
    return file;
  }

  fs::path folder_;
  std::map<std::string, AppendedFile> files_;
};

}  // namespace

SinkFormat csv_format() {
  return {"csv_monitor", is_csv_of_tag,
          [](const fs::path& folder) -> std::unique_ptr<Sink> { return std::make_unique<CsvFiles>(folder); }};
}

}  // namespace dstrain::monitor
