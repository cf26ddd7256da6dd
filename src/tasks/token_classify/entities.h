#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tasks/class_scores.h"

/// Finds entities among tags, and scores them, by the rules of CoNLL's conlleval and of seqeval.
namespace dstrain::tasks::token_classify {

/// Words [first, end) of a sentence.
struct Entity {
  std::size_t first = 0;
  std::size_t end = 0;
  std::string_view type;  ///< Part of a class's name: "PER" of "B-PER".

  auto operator<=>(const Entity&) const = default;
};

/// The entities of a sentence with these `tags`, in order. IOB1, IOB2, IOE, IOBES and BILOU may be mixed, and
/// an entity may begin with I-. A tag with no prefix counts as I-.
std::vector<Entity> entities_of(std::span<const std::int32_t> tags, const Classes& classes);

/// "loss", and in percent "precision", "recall" and "f1" over all entities, and the "accuracy" of the words'
/// tags. `words` are in order, and `sentence_starts` has the place among them of each sentence's first.
Evaluation score_entities(std::span<const ClassOutcome> words, std::span<const std::int64_t> sentence_starts,
                          const Classes& classes);

/// Throws InputError for tags that are numbers, in which no entity can be found, and for a tag that does not
/// fit the others' scheme, which is a sign of a misread line.
void refuse_odd_tags(const FoundLabels& tags);

}  // namespace dstrain::tasks::token_classify
