// CoNLL files, and the samples that are made of their sentences.

#include "base/error.h"
#include "data/labelled/conll.h"
#include "data/labelled/encoding.h"
#include "data/squad/synthetic.h"
#include "fuzz/targets.h"

namespace dstrain::fuzz {
namespace {

void run_conll(std::string_view input) {
  constexpr std::size_t kLength = 16;
  static const data::SampleEncoder kEncoder(data::SampleEncoder::Kind::kWords, data::byte_tokenizer(),
                                            kLength);
  const fs::path file = as_file(input, "sentences.txt");
  std::ignore = data::layout_of(file);
  data::ConllReader reader(file, {"tokens"}, data::Column{"tags"});
  while (const std::optional<data::LabelledExample> sentence = reader.next()) {
    DS_ASSERT(!sentence->texts.empty() && sentence->labels.size() == sentence->texts.size());
    std::size_t labelled = 0;
    for (const data::LabelledSample& sample : kEncoder.encode(sentence->texts)) {
      DS_ASSERT(sample.ids.size() <= kLength && sample.rows.back() < std::ssize(sample.ids));
      labelled += sample.rows.size();
    }
    DS_ASSERT(labelled == sentence->texts.size());
  }
}

std::vector<std::string> conll_seeds() {
  return {
      "-DOCSTART- -X- O\n\n# id 1 = 2\nAda NNP B-PER\nLovelace NNP I-PER\r\nwrote VBD O\nprograms NNS O\n",
      "Tags\t\nword\ttag\n#\tO\n\"\"\"\"\tO\n \tO\n\t\nNew York\tB-LOC",
      "# text = "
      "a\n1-2\tab\t_\t_\t_\t_\t_\t_\t_\t_\n1\ta\t_\tX\t_\t_\t_\t_\t_\t_\n2\tb\t_\tY\t_\t_\t_\t_\t_\t_\n"};
}

}  // namespace

std::vector<Target> labelled_targets() { return {{"conll", run_conll, conll_seeds}}; }

}  // namespace dstrain::fuzz
