// The rows of a Parquet file, from the module that links Arrow.

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_file.h"
#include "data/table/parquet/module.h"
#include "data/table/row_source.h"

namespace dstrain::data {
namespace {

/// The module is beside the program in a build folder, and beside its folder otherwise. It stays loaded.
decltype(&dstrain_open_parquet) load_parquet_module(const fs::path& file) {
  constexpr std::string_view kModule = "lib/dstrain/libdstrain_parquet.so";
  std::error_code absent;
  fs::path folder = fs::read_symlink("/proc/self/exe", absent).parent_path();
  if (!fs::exists(folder / kModule, absent)) folder = folder.parent_path();
  void* module = dlopen((folder / kModule).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module != nullptr ? dlsym(module, "dstrain_open_parquet") : nullptr;
  if (entry != nullptr) return reinterpret_cast<decltype(&dstrain_open_parquet)>(entry);
  throw InputError(
      "{} is a Parquet file, and this dstrain was built or copied without Arrow, which reads those ({}). "
      "Build it "
      "with scripts/build, install it with `cmake --install`, or export the table as JSON Lines",
      file.string(), dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is for each thread.
}

class CellStack final : public CellSink {
 public:
  void add_none() override { values_.emplace_back(jinja::None{}); }
  void add_flag(bool flag) override { values_.emplace_back(flag); }
  void add_whole(std::int64_t number) override { values_.emplace_back(number); }
  /// NaN is how pandas marks a missing number.
  void add_real(double number) override {
    values_.push_back(std::isnan(number) ? jinja::Value(jinja::None{}) : number);
  }
  void add_text(std::string_view text) override { values_.push_back(jinja::text_value(text)); }
  void end_list(std::size_t count) override { values_.emplace_back(pop(count)); }

  void end_dict(std::size_t count) override {
    jinja::Items parts = pop(2 * count);
    jinja::Entries entries;
    entries.reserve(count);
    for (std::size_t i = 0; i < parts.size(); i += 2)
      entries.emplace_back(std::move(parts[i]), std::move(parts[i + 1]));
    values_.emplace_back(std::move(entries));
  }

  jinja::Items pop(std::size_t count) {
    jinja::Items last(std::make_move_iterator(values_.end() - static_cast<std::ptrdiff_t>(count)),
                      std::make_move_iterator(values_.end()));
    values_.resize(values_.size() - count);
    return last;
  }

 private:
  jinja::Items values_;
};

/// `datasets` describes a ClassLabel as {"names": [...]}, and a list of them as {"feature": ...} or [...].
void read_class_names(const std::string& metadata, TableFile& file) {
  const nlohmann::json all = parse_json(metadata);
  const nlohmann::json::json_pointer features("/info/features");
  if (!all.contains(features) || !all[features].is_object()) return;
  for (const auto& [column, described] : all[features].items()) {
    const nlohmann::json& feature = described.contains("feature")                ? described["feature"]
                                    : described.is_array() && !described.empty() ? described.front()
                                                                                 : described;
    if (!feature.contains("names") || !feature["names"].is_array()) continue;
    for (const nlohmann::json& name : feature["names"])
      file.class_names[column].push_back(name.is_string() ? name.get<std::string>() : name.dump());
  }
}

class ParquetRows final : public RowSource {
 public:
  explicit ParquetRows(TableFile& table) : path_(table.path) {
    std::ignore = InputFile(path_).read(1);  // Says why if the file cannot be read.
    size_ = static_cast<double>(fs::file_size(path_));
    const auto open = load_parquet_module(path_);
    try {
      file_.reset(open(path_.c_str(), kMaxJsonDepth));
    } catch (const std::exception& error) {
      throw InputError(
          "{}: the index at the end of its {} bytes cannot be read, so the file is truncated, damaged or not "
          "Parquet; fetch or write it again. Arrow says: {}",
          path_.string(), size_, trimmed(error.what()));
    }
    read_class_names(file_->metadata("huggingface"), table);
  }

  std::optional<SourceRow> next() override try {
    if (file_->read_row(cells_)) return SourceRow{cells_.pop(1).front(), ++row_};
    if (row_ != file_->row_count()) throw InputError("its index promises {} rows", file_->row_count());
    return std::nullopt;
  } catch (const std::exception& error) {
    throw InputError(
        "{}: the file is damaged at this row or soon after it; fetch or write it again. Arrow says: {}",
        describe_place(path_, row_ + 1), trimmed(error.what()));
  }

  [[nodiscard]] const TextFile* text() const override { return nullptr; }
  [[nodiscard]] std::int64_t stored_offset() const override {
    return static_cast<std::int64_t>(size_ * static_cast<double>(row_) /
                                     static_cast<double>(std::max<std::int64_t>(file_->row_count(), 1)));
  }

 private:
  fs::path path_;
  double size_ = 0;
  std::unique_ptr<ParquetFile> file_;
  CellStack cells_;
  std::int64_t row_ = 0;
};

}  // namespace

std::unique_ptr<RowSource> parquet_rows(TableFile& file) { return std::make_unique<ParquetRows>(file); }

}  // namespace dstrain::data
