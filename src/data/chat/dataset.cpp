#include "data/chat/dataset.h"

#include <array>
#include <atomic>

#include "base/error.h"
#include "base/hash.h"
#include "data/parallel.h"
#include "data/progress_meter.h"
#include "data/splits/hold_out.h"

namespace dstrain::data {
namespace {

/// Part of a cache's key. Raise it whenever any file gives other samples, through the reader, a template or a
/// tokenizer.
constexpr int kChatTablesVersion = 2;

/// A cache has the tokens, the samples and the statistics. A token that carries loss is stored as -1 - id.
enum ChatTable : std::uint8_t { kChatTokens, kChatSamples, kChatStatistics };

std::string chat_place(std::span<const DataFile> files, RowPlace place) {
  return describe_place(place.file < std::ssize(files) ? files[place.file].path : "synthetic", place.line);
}

class ChatWriter {
 public:
  ChatWriter(const std::vector<DataFile>& files, const ChatSpec& spec, CacheWriter& writer)
      : files_(files), spec_(spec), writer_(writer) {}

  void write() && {
    files_.empty() ? add_sums() : add_files();
    if (samples_.empty()) refuse_empty();
    writer_.end_table();
    writer_.write_tables(samples_, std::array{stats_});
  }

 private:
  /// Every eleventh sum is kept for evaluation.
  void add_sums() {
    std::vector<Row> rows;
    for (int sum = 0; sum < 2500 && std::ssize(rows) < spec_.max_chats; ++sum) {
      const int a = sum * 7 % 50;
      const int b = (sum + sum / 50) % 50;
      if ((sum % 11 == 0) != (spec_.split == Split::kEval)) continue;
      rows.emplace_back(nullptr, RowPlace{.line = std::ssize(rows) + 1},
                        jinja::Entries{{jinja::text_value("prompt"),
                                        jinja::text_value(fmt::format("What is {} + {}?", a, b))},
                                       {jinja::text_value("completion"), std::int64_t{a + b}}});
    }
    add(rows, {});
  }

  void add_files() {
    constexpr std::size_t kBatchRows = 1024;
    constexpr std::int64_t kBatchBytes = std::int64_t{4} << 20U;
    ProgressMeter progress(fmt::format("tokenising {}", key_of(spec_.split)));
    TableReader reader(files_, spec_.options.columns.all());
    for (bool has_more = true; has_more; progress.show(reader.progress())) {
      std::vector<Row> rows;
      for (const std::int64_t end = reader.bytes_read() + kBatchBytes;
           has_more && rows.size() < kBatchRows && reader.bytes_read() < end;)
        has_more = read_row(reader, rows);
      add(rows, spec_.options.columns);
    }
    stats_.replacements = reader.replacements();
  }

  /// The first fault of a file is the one to report, so the rows that wait are checked before the reader's.
  bool read_row(TableReader& reader, std::vector<Row>& waiting) try {
    std::optional<Row> row =
        stats_.chats + std::ssize(waiting) < spec_.max_chats ? reader.next() : std::nullopt;
    if (row) waiting.push_back(*row);
    return row.has_value();
  } catch (const InputError&) {
    add(waiting, spec_.options.columns);
    throw;
  }

  void add(const std::vector<Row>& rows, const ChatColumns& columns) {
    std::vector<TokenizedChat> chats(rows.size());
    std::vector<std::uint64_t> groups(rows.size());
    std::vector<std::string> errors(rows.size());
    std::atomic<std::size_t> a_failure = rows.size();  // No row after it matters.
    parallel_for(rows.size(), [&](std::size_t i) {
      if (i > a_failure) return;
      try {
        const Chat chat = chat_of(rows[i].as_dict(), columns);
        groups[i] = group_of(chat.opening());
        chats[i] = tokenize_chat(chat, spec_.chat_template, spec_.tokenizer, spec_.options.max_length);
      } catch (const InputError& error) {
        errors[i] = error.what();
        a_failure = i;
      }
    });
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (!errors[i].empty()) throw InputError("{}: {}", chat_place(files_, rows[i].place()), errors[i]);
      add(std::move(chats[i]), groups[i], rows[i].place());
    }
  }

  void add(TokenizedChat chat, std::uint64_t group, RowPlace place) {
    const auto labels = static_cast<std::int32_t>(std::ranges::count(chat.has_loss, true));
    ++stats_.chats;
    was_any_cut_ |= chat.is_cut;
    if (labels == 0) {
      if (stats_.left_out++ == 0) stats_.first_left_out = place;
      return;
    }
    samples_.push_back({token_count_, static_cast<std::int32_t>(chat.ids.size()), labels, chat.is_cut ? 1 : 0,
                        group, place});
    token_count_ += std::ssize(chat.ids);
    for (std::size_t i = 0; i < chat.ids.size(); ++i) {
      if (chat.has_loss[i]) chat.ids[i] = -1 - chat.ids[i];
    }
    writer_.append(chat.ids);
  }

  [[noreturn]] void refuse_empty() const {
    if (stats_.chats == 0)
      throw InputError("{}: {} has no chats; name files that have some", key_of(spec_.split),
                       files_.front().path.string());
    throw InputError(
        "{}: no token carries loss in any of its {} chats, from {} on. {}", key_of(spec_.split),
        format_count(stats_.chats), chat_place(files_, stats_.first_left_out),
        was_any_cut_
            ? fmt::format("The assistant's turns begin after the first {} tokens; raise data.max_length",
                          spec_.options.max_length)
            : "The chat template leaves out the assistant's turns; set data.chat_template to another");
  }

  const std::vector<DataFile>& files_;
  const ChatSpec& spec_;
  CacheWriter& writer_;
  std::int64_t token_count_ = 0;
  std::vector<ChatSample> samples_;
  ChatStats stats_;
  bool was_any_cut_ = false;
};

/// All that the tables depend on besides the files.
std::string settings_of(const ChatSpec& spec) {
  const ChatColumns& columns = spec.options.columns;
  std::string special;  // Which tokens are special decides where a turn ends.
  for (std::int32_t id = 0; id < spec.tokenizer.vocabulary_size(); ++id) {
    if (spec.tokenizer.is_special(id)) special += fmt::format(" {}", id);
  }
  return fmt::format("{} {} {} {} {} {} {:?} {:?} {:?}{}", kChatTablesVersion, kTableVersion,
                     spec.tokenizer.fingerprint(), spec.chat_template.fingerprint(), spec.options.max_length,
                     spec.max_chats, columns.messages.given, columns.prompt.given, columns.completion.given,
                     special);
}

}  // namespace

ChatDataset::ChatDataset(std::vector<DataFile> files, const ChatSpec& spec, const config::Data& options,
                         const CacheRequest& request)
    : files_(std::move(files)),
      tables_({"chat", spec.split, files_, settings_of(spec)}, options, request,
              [&](CacheWriter& writer) { ChatWriter(files_, spec, writer).write(); }),
      samples_(tables_.read_all<ChatSample>(kChatSamples)) {
  std::vector<std::int32_t> lengths;
  lengths.reserve(samples_.size());
  for (const ChatSample& sample : samples_) lengths.push_back(sample.token_count);
  fingerprint_ = hash_bytes(std::as_bytes(std::span(lengths)), tables_.info(kChatTokens).hash);

  const ChatStats stats = tables_.read_all<ChatStats>(kChatStatistics).at(0);
  if (stats.left_out > 0) {
    log::warn(
        "{}: {} of {} chats {} left out, first at {}, because no token of the first {} carries loss; raise "
        "data.max_length to keep them",
        key_of(spec.split), format_count(stats.left_out), format_count(stats.chats),
        stats.left_out == 1 ? "is" : "are", chat_place(files_, stats.first_left_out),
        spec.options.max_length);
  }
  stats.replacements.warn(key_of(spec.split), files_);
}

ChatDataset ChatDataset::part(Split split, const config::Data& options) const {
  ChatDataset part = *this;
  if (options.eval_fraction == 0) return part;
  std::vector<Example> examples;
  examples.reserve(samples_.size());
  for (const ChatSample& sample : samples_) examples.push_back({.group = sample.group});
  const std::vector<std::int64_t> indices = examples_of(split, examples, options);
  part.samples_.clear();
  for (const std::int64_t index : indices) part.samples_.push_back(samples_[index]);
  part.fingerprint_ = hash_bytes(std::as_bytes(std::span(indices)), fingerprint_);
  return part;
}

TokenizedChat ChatDataset::read(std::int64_t index) const {
  const ChatSample& sample = samples_.at(index);
  TokenizedChat chat{.ids = tables_.read<std::int32_t>(kChatTokens, sample.first_token, sample.token_count)};
  for (std::int32_t& id : chat.ids) {
    chat.has_loss.push_back(id < 0);
    if (id < 0) id = -1 - id;
  }
  return chat;
}

std::string ChatDataset::place_of(std::int64_t index) const {
  return chat_place(files_, samples_.at(index).place);
}

}  // namespace dstrain::data
