#include "data/text/document_split.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "data/splits/hold_out.h"

namespace dstrain::data {
namespace {

struct DocumentSurvey final : DocumentSink {
  void begin_document() override { documents.push_back({.size = 0}); }
  void append(std::string_view text) override {
    documents.back().group = group_of(text, documents.back().group);
    documents.back().size += std::ssize(text);
  }

  std::vector<Example> documents;
};

/// How many of each document's bytes are trained on.
std::vector<std::int64_t> trained_sizes(std::vector<Example> documents, double fraction) {
  std::unordered_map<std::uint64_t, std::int64_t> group_sizes;
  double total = 0;
  for (const Example& document : documents) {
    group_sizes[document.group] += document.size;
    total += static_cast<double>(document.size);
  }
  std::vector<std::int64_t> sizes;
  for (Example& document : documents) {
    const bool is_long = static_cast<double>(group_sizes[document.group]) > fraction * total;
    sizes.push_back(is_long ? std::llround((1 - fraction) * static_cast<double>(document.size))
                            : document.size);
    if (is_long) document.size = 0;  // It has given its share.
  }
  const std::vector<bool> is_held = choose_held_out(documents, fraction);
  for (std::size_t i = 0; i < documents.size(); ++i) {
    if (is_held[i] && documents[i].size > 0) sizes[i] = 0;
  }
  return sizes;
}

/// Passes on the start or the end of each document. They meet at the first space or line end from its trained
/// size on, or between two characters if there is none nearby.
class DocumentFilter final : public DocumentSink {
 public:
  DocumentFilter(Split split, std::vector<std::int64_t> trained, DocumentSink& sink)
      : split_(split), trained_(std::move(trained)), sink_(sink) {}

  void begin_document() override {
    // A file that has grown meanwhile is refused once it has been read.
    left_ = document_ < trained_.size() ? trained_[document_++] : 0;
    is_held_ = left_ == 0;
    sink_.begin_document();
  }

  void append(std::string_view text) override {
    std::size_t cut = is_held_ ? 0 : std::clamp<std::int64_t>(left_, 0, std::ssize(text));
    while (cut < text.size() && !is_held_) {
      constexpr std::int64_t kLongestWord = 64;
      const bool begins_character = (static_cast<unsigned char>(text[cut]) & 0xC0U) != 0x80U;
      is_held_ = text[cut] == ' ' || text[cut] == '\n' ||
                 (begins_character && std::cmp_greater_equal(cut, left_ + kLongestWord));
      if (!is_held_) ++cut;
    }
    left_ -= std::ssize(text);
    sink_.append(split_ == Split::kTrain ? text.substr(0, cut) : text.substr(cut));
  }

  void count_entity() override { sink_.count_entity(); }

 private:
  Split split_;
  std::vector<std::int64_t> trained_;
  DocumentSink& sink_;
  std::size_t document_ = 0;
  std::int64_t left_ = 0;  ///< Of the document's trained size.
  bool is_held_ = false;
};

}  // namespace

void read_split(Split split, double fraction, const std::function<void(DocumentSink&)>& read_all,
                DocumentSink& sink) {
  DocumentSurvey survey;
  read_all(survey);
  DocumentFilter filter(split, trained_sizes(std::move(survey.documents), fraction), sink);
  read_all(filter);
}

}  // namespace dstrain::data
