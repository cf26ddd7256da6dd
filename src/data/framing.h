#pragma once

#include <cstdint>

#include "tokenizer/tokenizer.h"

/// The special tokens that each task puts around its texts. Everything throws InputError for a tokenizer that
/// lacks what the task needs.
namespace dstrain::data {

using tokenizer::Template;
using tokenizer::Tokenizer;

/// The token that ends a document: the end token, or else the separator.
std::int32_t end_of_text_id(const Tokenizer& tokenizer);

/// What goes before, between and after the documents of a decoder's corpus: the tokenizer's template around
/// each, and the end token between two unless the template has put it there.
Template decoder_documents(const Tokenizer& tokenizer);

/// The same for an encoder's corpus: a separator between two.
Template encoder_documents(const Tokenizer& tokenizer);

/// What goes around an encoder's sample: the tokenizer's template, or BERT's if that adds nothing.
Template encoder_sample(const Tokenizer& tokenizer);

/// The same around two texts.
Template encoder_pair(const Tokenizer& tokenizer);

/// The same around a question and its context. It begins with a token, which stands for no answer.
Template question_and_context(const Tokenizer& tokenizer);

std::uint64_t fingerprint_of(const Template& frame);

}  // namespace dstrain::data
