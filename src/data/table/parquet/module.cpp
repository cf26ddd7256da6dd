// Reads Parquet with Arrow, a batch of rows at a time.

#include "data/table/parquet/module.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/key_value_metadata.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>

#include <memory>
#include <stdexcept>
#include <utility>

namespace dstrain::data {
namespace {

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

/// Gives a sink the value at one index of an array.
class CellReader {
 public:
  CellReader(CellSink& sink, const arrow::Array& array, std::int64_t index)
      : sink_(sink), array_(array), index_(index) {}

  void read() const {
    using Type = arrow::Type;
    if (array_.IsNull(index_)) return sink_.add_none();
    switch (array_.type_id()) {
      case Type::BOOL:
        return sink_.add_flag(view<arrow::BooleanArray>());
      case Type::INT8:
        return sink_.add_whole(view<arrow::Int8Array>());
      case Type::INT16:
        return sink_.add_whole(view<arrow::Int16Array>());
      case Type::INT32:
        return sink_.add_whole(view<arrow::Int32Array>());
      case Type::INT64:
        return sink_.add_whole(view<arrow::Int64Array>());
      case Type::UINT8:
        return sink_.add_whole(view<arrow::UInt8Array>());
      case Type::UINT16:
        return sink_.add_whole(view<arrow::UInt16Array>());
      case Type::UINT32:
        return sink_.add_whole(view<arrow::UInt32Array>());
      case Type::UINT64:
        return read_unsigned(view<arrow::UInt64Array>());
      case Type::FLOAT:
        return sink_.add_real(view<arrow::FloatArray>());
      case Type::DOUBLE:
        return sink_.add_real(view<arrow::DoubleArray>());
      case Type::STRING:
        return sink_.add_text(view<arrow::StringArray>());
      case Type::LARGE_STRING:
        return sink_.add_text(view<arrow::LargeStringArray>());
      case Type::STRING_VIEW:
        return sink_.add_text(view<arrow::StringViewArray>());
      case Type::BINARY:
        return read_bytes(view<arrow::BinaryArray>());
      case Type::LARGE_BINARY:
        return read_bytes(view<arrow::LargeBinaryArray>());
      case Type::LIST:
      case Type::MAP:
        return read_list(as<arrow::ListArray>());
      case Type::LARGE_LIST:
        return read_list(as<arrow::LargeListArray>());
      case Type::FIXED_SIZE_LIST:
        return read_list(as<arrow::FixedSizeListArray>());
      case Type::STRUCT:
        return read_struct(as<arrow::StructArray>());
      case Type::DICTIONARY:
        return read_category(as<arrow::DictionaryArray>());
      case Type::EXTENSION:
        return CellReader(sink_, *as<arrow::ExtensionArray>().storage(), index_).read();
      default:
        return read_bytes(checked(array_.GetScalar(index_))->ToString());  // Such as a date.
    }
  }

 private:
  template <class Array>
  [[nodiscard]] const Array& as() const {
    return static_cast<const Array&>(array_);
  }
  template <class Array>
  [[nodiscard]] decltype(std::declval<Array>().GetView(0)) view() const {
    return as<Array>().GetView(index_);
  }

  void read_unsigned(std::uint64_t number) const {
    std::in_range<std::int64_t>(number) ? sink_.add_whole(static_cast<std::int64_t>(number))
                                        : sink_.add_real(static_cast<double>(number));
  }

  /// Older writers do not mark text as such. Other bytes, such as an image, are of no use to a task on text.
  void read_bytes(std::string_view bytes) const {
    arrow::util::ValidateUTF8(bytes) ? sink_.add_text(bytes) : sink_.add_none();
  }

  template <class List>
  void read_list(const List& list) const {
    for (std::int64_t item = 0; item < list.value_length(index_); ++item)
      CellReader(sink_, *list.values(), list.value_offset(index_) + item).read();
    sink_.end_list(list.value_length(index_));
  }

  void read_struct(const arrow::StructArray& fields) const {
    for (int field = 0; field < fields.num_fields(); ++field) {
      const std::string& name = fields.type()->field(field)->name();
      if (!arrow::util::ValidateUTF8(name)) throw std::runtime_error("a column's name is not UTF-8");
      sink_.add_text(name);
      CellReader(sink_, *fields.field(field), index_).read();
    }
    sink_.end_dict(fields.num_fields());
  }

  void read_category(const arrow::DictionaryArray& categories) const {
    CellReader(sink_, *categories.dictionary(), categories.GetValueIndex(index_)).read();
  }

  CellSink& sink_;
  const arrow::Array& array_;
  std::int64_t index_;
};

class ArrowParquetFile final : public ParquetFile {
 public:
  // By default Arrow would hold whole row groups, and keep the memory that it frees.
  ArrowParquetFile(const std::string& path, int max_depth) {
    constexpr std::int64_t kBatchRows = 128;
    constexpr std::int64_t kBufferBytes = std::int64_t{1} << 16U;
    arrow::util::InitializeUTF8();
    parquet::ReaderProperties reading(arrow::system_memory_pool());
    reading.enable_buffered_stream();
    reading.set_buffer_size(kBufferBytes);
    reading.set_page_checksum_verification(true);
    reading.set_schema_depth_limit(max_depth);
    parquet::ArrowReaderProperties converting;
    converting.set_pre_buffer(false);
    converting.set_batch_size(kBatchRows);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(path, /*memory_map=*/false, reading));
    file_ = checked(builder.memory_pool(arrow::system_memory_pool())->properties(converting)->Build());
    batches_ = checked(file_->GetRecordBatchReader());
  }

  [[nodiscard]] std::int64_t row_count() const override {
    return file_->parquet_reader()->metadata()->num_rows();
  }

  [[nodiscard]] std::string metadata(std::string_view key) const override {
    const auto all = batches_->schema()->metadata()
                         ? batches_->schema()->metadata()
                         : file_->parquet_reader()->metadata()->key_value_metadata();
    return all ? all->Get(key).ValueOr("") : "";
  }

  bool read_row(CellSink& sink) override {
    while (!rows_ || next_row_ == rows_->length()) {
      const std::shared_ptr<arrow::RecordBatch> batch = checked(batches_->Next());
      if (!batch) return false;
      check(batch->ValidateFull());
      rows_ = checked(batch->ToStructArray());
      next_row_ = 0;
    }
    CellReader(sink, *rows_, next_row_++).read();
    return true;
  }

 private:
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::StructArray> rows_;
  std::int64_t next_row_ = 0;
};

}  // namespace
}  // namespace dstrain::data

dstrain::data::ParquetFile* dstrain_open_parquet(const char* path, int max_depth) {
  return std::make_unique<dstrain::data::ArrowParquetFile>(path, max_depth).release();
}
