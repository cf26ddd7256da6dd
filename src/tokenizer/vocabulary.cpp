#include "tokenizer/vocabulary.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/units.h"

namespace dstrain::tokenizer {

std::int32_t read_id(const JsonNode& id) {
  const std::int64_t number = id.integer();
  if (number < 0 || number > Vocabulary::kMaxId) {
    throw InputError("{} is {}, and an id must be from 0 to the limit of {}", id.place(), number,
                     format_count(Vocabulary::kMaxId));
  }
  return static_cast<std::int32_t>(number);
}

Vocabulary Vocabulary::of(const JsonNode& ids) {
  Vocabulary vocabulary;
  for (auto& [token, id] : ids.members()) vocabulary.add(std::move(token), read_id(id));
  return vocabulary;
}

void Vocabulary::add(std::string token, std::int32_t id) {
  if (id >= id_count()) tokens_.resize(id + 1);
  tokens_[id] = token;
  ids_.insert_or_assign(std::move(token), id);
}

std::uint64_t Vocabulary::fingerprint() const {
  std::uint64_t sum = 0;  // Which no order changes.
  for (const auto& [token, id] : ids_) sum += hash_text(token, id);
  return sum;
}

}  // namespace dstrain::tokenizer
