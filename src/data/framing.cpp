#include "data/framing.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/hash.h"
#include "tokenizer/post_processor.h"

namespace dstrain::data {
namespace {

using tokenizer::PostProcessor;
using tokenizer::Role;

/// The id of the token with the role `first`, or else `second`.
std::int32_t either_role(const Tokenizer& tokenizer, Role first, Role second) {
  for (const Role role : {first, second}) {
    if (const auto id = tokenizer.id_of(role)) return *id;
  }
  throw InputError(
      "the tokenizer of {} has no token to put between documents. Name one as \"eos_token\" or \"sep_token\" "
      "in its tokenizer_config.json",
      tokenizer.source());
}

/// The tokenizer's templates, or else BERT's. One that was trained with the `tokenizers` library often has
/// BERT's tokens and no post-processor.
PostProcessor encoder_templates(const Tokenizer& tokenizer) {
  const auto cls = tokenizer.id_of(Role::kCls);
  const auto sep = tokenizer.id_of(Role::kSep);
  if (tokenizer.pair_template().size() == 0 && cls && sep) return PostProcessor::bert(*cls, *sep);
  return {tokenizer.single_template(), tokenizer.pair_template()};
}

}  // namespace

std::int32_t end_of_text_id(const Tokenizer& tokenizer) {
  return either_role(tokenizer, Role::kEos, Role::kSep);
}

Template decoder_documents(const Tokenizer& tokenizer) {
  Template separators = tokenizer.single_template();
  const std::int32_t end = end_of_text_id(tokenizer);
  separators.between = separators.after;
  const bool has_end = (!separators.after.empty() && separators.after.back() == end) ||
                       (!separators.before.empty() && separators.before.front() == end);
  if (!has_end) separators.between.push_back(end);
  separators.between.insert(separators.between.end(), separators.before.begin(), separators.before.end());
  return separators;
}

Template encoder_documents(const Tokenizer& tokenizer) {
  return {.between = {either_role(tokenizer, Role::kSep, Role::kEos)}};
}

Template encoder_sample(const Tokenizer& tokenizer) { return encoder_templates(tokenizer).single; }

Template encoder_pair(const Tokenizer& tokenizer) { return encoder_templates(tokenizer).pair; }

Template question_and_context(const Tokenizer& tokenizer) {
  Template frame = encoder_pair(tokenizer);
  if (!frame.before.empty()) return frame;
  throw InputError(
      "the tokenizer of {} puts no token such as [CLS] before a question, and model.task \"squad\" needs one "
      "to stand for no answer. Set data.tokenizer to the model's own tokenizer",
      tokenizer.source());
}

std::uint64_t fingerprint_of(const Template& frame) {
  return hash_text(fmt::format("{} {} {} {} {}", frame.before, frame.between, frame.after,
                               frame.has_second_type, frame.second_type_lead));
}

}  // namespace dstrain::data
