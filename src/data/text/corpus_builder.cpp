// Tokenises a corpus into its cache, on all cores.

#include <algorithm>
#include <array>
#include <deque>
#include <future>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "data/parallel.h"
#include "data/progress_meter.h"
#include "data/squad/synthetic.h"
#include "data/text/corpus.h"
#include "data/text/document_split.h"
#include "data/text/documents.h"

namespace dstrain::data {
namespace {

constexpr std::size_t kBatchBytes = std::size_t{1} << 18U;
/// A word that is longer than this is cut anyway.
constexpr std::size_t kMaxWordBytes = std::size_t{1} << 20U;

/// Unwinds the readers when there are enough tokens.
struct ReachedMaxTokens : std::exception {};

/// The text that one thread tokenises. Its text up to the first start belongs to the document of the batch
/// before.
struct Batch {
  std::string text;
  std::vector<std::size_t> document_starts;
  bool is_after_cut = false;  ///< Whether the batch before has some of that document's text.
};

/// The ids of the text before a batch's first start, and then of each of its documents.
using Pieces = std::vector<std::vector<std::int32_t>>;

Pieces encode_batch(const Tokenizer& tokenizer, const Batch& batch) {
  const std::string_view text = batch.text;
  Pieces pieces;
  std::size_t begin = 0;
  const auto encode_until = [&](std::size_t end) {
    const std::string_view part = text.substr(begin, end - begin);
    pieces.push_back(pieces.empty() && batch.is_after_cut ? tokenizer.ids_after_cut(part)
                                                          : tokenizer.ids_of(part));
    begin = end;
  };
  std::ranges::for_each(batch.document_starts, encode_until);
  encode_until(text.size());
  return pieces;
}

/// Gathers documents into batches, has them tokenised side by side, and writes their ids in order.
class CorpusBuilder final : public DocumentSink {
 public:
  CorpusBuilder(const CorpusSpec& spec, CacheWriter& writer)
      : spec_(spec), writer_(&writer), meter_(fmt::format("tokenising {}", key_of(spec.split))) {}

  CorpusStats run(std::span<const DataFile> files) {
    total_bytes_ = total_size(files);
    try {
      try {
        const auto read_all = [&](DocumentSink& sink) { read(files, sink); };
        spec_.eval_fraction > 0 ? read_split(spec_.split, spec_.eval_fraction, read_all, *this)
                                : read_all(*this);
        drop_if_blank();
        submit(batch_.text.size());
      } catch (const InputError&) {
        // The reader runs ahead, and a flaw beyond the last token that is wanted does not matter.
        submit(last_cut());
        write_until(0);
        throw;
      }
      write_until(0);
      if (document_count_ > 0) put(spec_.separators.after);
    } catch (const ReachedMaxTokens&) {
      pending_.clear();
    }
    written_.token_bytes = is_narrow_ ? sizeof(std::uint16_t) : sizeof(std::int32_t);
    written_.token_count = token_count_;
    written_.document_count = document_count_;
    return written_;
  }

  void begin_document() override {
    drop_if_blank();
    if (batch_.document_starts.empty() || document_start() < batch_.text.size()) {
      batch_.document_starts.push_back(batch_.text.size());
    }
    blank_ = true;
  }

  void append(std::string_view text) override {
    batch_.text += text;
    blank_ = blank_ && text.find_first_not_of(kBlanks) == std::string_view::npos;
    if (batch_.text.size() < next_cut_) return;
    const std::size_t cut = last_cut();
    if (cut > 0) {
      submit(cut);
    } else if (batch_.text.size() > kMaxWordBytes) {
      warn_of_forced_cut();
      submit(batch_.text.size());
    }
    next_cut_ = batch_.text.size() + kBatchBytes;
  }

  void count_entity() override { ++earlier_files_.entity_count; }

 private:
  struct Pending {
    /// Shared, so that a failure of the tokenizer is thrown again if writing is tried again.
    std::shared_future<Pieces> pieces;
    // As they were when the batch had been read.
    CorpusStats stats;
    std::int64_t stored_bytes_read = 0;
  };

  void read(std::span<const DataFile> files, DocumentSink& sink) {
    for (const std::string& story :
         files.empty() ? synthetic_stories(spec_.source()) : std::vector<std::string>()) {
      sink.begin_document();
      sink.append(story);
    }
    earlier_files_ = {};
    earlier_size_ = 0;
    for (file_index_ = 0; file_index_ < std::ssize(files); ++file_index_) {
      file_.emplace(files[file_index_], spec_.column).read(sink);
      earlier_files_ = stats_so_far();
      earlier_size_ += files[file_index_].size;
      file_.reset();
    }
  }

  [[nodiscard]] std::size_t document_start() const {
    return batch_.document_starts.empty() ? 0 : batch_.document_starts.back();
  }

  [[nodiscard]] std::size_t last_cut() const {
    return document_start() +
           spec_.tokenizer.last_cut(std::string_view(batch_.text).substr(document_start()));
  }

  void warn_of_forced_cut() {
    if (std::exchange(has_forced_cut_, true)) return;
    log::warn(
        "{} has more than {} MiB of text with no place where the tokenizer always ends a token. It is cut "
        "anyway, so the ids at the cut may differ from Hugging Face's. Split that text into documents",
        key_of(spec_.split), kMaxWordBytes >> 20U);
  }

  void drop_if_blank() {
    if (blank_) batch_.text.resize(document_start());
  }

  [[nodiscard]] CorpusStats stats_so_far() const {
    CorpusStats stats = earlier_files_;
    if (!file_) return stats;
    const Replacements replaced = file_->replacements();
    stats.replacements.add(replaced.count, file_index_, replaced.first_line);
    stats.bytes_read += file_->bytes_read();
    return stats;
  }

  /// Starts tokenising the text before `cut`, which is not before the last document's start.
  void submit(std::size_t cut) {
    Batch batch =
        std::exchange(batch_, {.text = batch_.text.substr(cut), .is_after_cut = cut > document_start()});
    batch.text.resize(cut);
    write_until(core_count_);
    pending_.push_back(
        {std::async(std::launch::async, encode_batch, std::cref(spec_.tokenizer), std::move(batch)),
         stats_so_far(), earlier_size_ + (file_ ? file_->stored_offset() : 0)});
  }

  /// Writes the oldest batches until only `pending_count` are left.
  void write_until(std::size_t pending_count) {
    for (; pending_.size() > pending_count; pending_.pop_front()) {
      written_ = pending_.front().stats;
      for (bool first = true; const std::vector<std::int32_t>& ids : pending_.front().pieces.get()) {
        if (!std::exchange(first, false)) in_document_ = false;
        write(ids);
      }
      const auto share = [](double part, double whole) { return part / std::max(whole, 1.0); };
      meter_.show(std::max(share(pending_.front().stored_bytes_read, total_bytes_),
                           share(token_count_, spec_.max_tokens)));
    }
  }

  /// Writes part of a document. One that has no tokens gets no separators.
  void write(std::span<const std::int32_t> ids) {
    if (ids.empty()) return;
    if (!std::exchange(in_document_, true)) {
      put(document_count_ > 0 ? spec_.separators.between : spec_.separators.before);
      ++document_count_;
    }
    put(ids);
  }

  void put(std::span<const std::int32_t> ids) {
    ids = ids.first(std::min(std::ssize(ids), spec_.max_tokens - token_count_));
    is_narrow_ ? writer_->append(std::vector<std::uint16_t>(ids.begin(), ids.end())) : writer_->append(ids);
    token_count_ += std::ssize(ids);
    if (token_count_ == spec_.max_tokens) throw ReachedMaxTokens();
  }

  CorpusSpec spec_;
  CacheWriter* writer_;
  bool is_narrow_ = spec_.tokenizer.vocabulary_size() <= 0x10000;
  std::int64_t total_bytes_ = 0;
  std::size_t core_count_ = usable_core_count();
  ProgressMeter meter_;

  // The reading end.
  std::optional<DocumentFile> file_;
  std::int64_t file_index_ = 0;
  CorpusStats earlier_files_;
  std::int64_t earlier_size_ = 0;  ///< Theirs on the disk.
  Batch batch_;
  std::size_t next_cut_ = kBatchBytes;  ///< The size of the batch at which to look for a cut.
  bool blank_ = true;                   ///< Whether the last document is only white space so far.
  bool has_forced_cut_ = false;

  std::deque<Pending> pending_;

  // The writing end.
  bool in_document_ = false;
  std::int64_t token_count_ = 0;
  std::int64_t document_count_ = 0;
  CorpusStats written_;
};

}  // namespace

CorpusStats write_corpus(std::span<const DataFile> files, const CorpusSpec& spec, CacheWriter& writer) {
  const CorpusStats stats = CorpusBuilder(spec, writer).run(files);
  writer.end_table();
  writer.write_tables(std::array{stats});
  return stats;
}

}  // namespace dstrain::data
