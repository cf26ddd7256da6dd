#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "config/sections.h"

namespace dstrain::config {
namespace {

constexpr std::string_view kGlobal = "train_batch_size";
constexpr std::string_view kMicro = "train_micro_batch_size_per_gpu";
constexpr std::string_view kAccumulation = "gradient_accumulation_steps";

/// The few of the ascending `choices` that lie around `wanted`, as "2, 4 or 8".
std::string around(const std::vector<std::int64_t>& choices, std::int64_t wanted) {
  constexpr std::int64_t kEachSide = 4;
  const std::int64_t middle = std::ranges::lower_bound(choices, wanted) - choices.begin();
  std::vector<std::string> words;
  for (std::int64_t i = std::max<std::int64_t>(0, middle - kEachSide);
       i < std::min(std::ssize(choices), middle + kEachSide); ++i) {
    words.push_back(fmt::to_string(choices[i]));
  }
  return join(words, " or ");
}

std::string count_of_ranks(std::int64_t ranks) {
  return fmt::format("{} rank{}", ranks, ranks == 1 ? "" : "s");
}

/// `batch` has 1 for the parts that were not given.
void refuse_split(Values& values, const Batch& batch, std::int64_t ranks) {
  const bool has_micro = values.given(kMicro) != nullptr;
  const bool has_accumulation = values.given(kAccumulation) != nullptr;
  const bool has_both = has_micro && has_accumulation;
  const std::int64_t per_rank = batch.micro * batch.accumulation;
  const std::int64_t product = per_rank * ranks;

  std::string factors;
  if (has_micro) factors += values.cite(kMicro) + " x ";
  if (has_accumulation) factors += values.cite(kAccumulation) + " x ";
  factors += count_of_ranks(ranks);
  if (has_micro || has_accumulation) factors += fmt::format(" = {}", product);

  std::vector<std::int64_t> sizes;
  if (!has_both && batch.global > product) sizes.push_back(batch.global / product * product);
  sizes.push_back(has_both ? product : (batch.global / product + 1) * product);
  std::string remedies = fmt::format("Set {} to {}", kGlobal, around(sizes, batch.global));
  if (batch.global % per_rank == 0) {
    const std::int64_t most_ranks = batch.global / per_rank;
    remedies += "; or make the number of ranks " +
                around(has_both ? std::vector{most_ranks} : divisors(most_ranks), ranks);
  }
  if (const std::int64_t passes = ranks * batch.accumulation; has_micro && batch.global % passes == 0) {
    const std::int64_t most = batch.global / passes;
    remedies += fmt::format("; or set {} to {}", kMicro,
                            around(has_both ? std::vector{most} : divisors(most), batch.micro));
  }
  if (has_accumulation && batch.global % (batch.micro * ranks) == 0)
    remedies += fmt::format("; or remove {}", kAccumulation);
  values.refuse(kGlobal, fmt::format("which {} {}. {}.", has_both ? "does not equal" : "does not divide by",
                                     factors, remedies));
}

/// `batch` has a rank's whole share in one pass, and stays so until there is a `fitted_micro`.
Batch split_to_fit(Values& values, Batch batch, std::optional<std::int64_t> fitted_micro) {
  constexpr const char* kOrigin = "the largest that fits";
  if (!fitted_micro) {
    values.defer(kMicro, fmt::format("{}, up to {}", kOrigin, batch.micro));
    values.defer(kAccumulation, fmt::format("{} a rank, in passes of {}", batch.micro, kOrigin));
    return batch;
  }
  batch.accumulation =
      values.derive(kAccumulation, Node::of_whole(batch.micro / *fitted_micro), kOrigin).integer();
  batch.micro = values.derive(kMicro, Node::of_whole(*fitted_micro), kOrigin).integer();
  return batch;
}

/// Splits a batch size that is settled over ranks that the other two keys were not written for. A micro-batch
/// size that was given says what fits, so it may shrink but never grows.
Batch split_afresh(Values& values, std::int64_t global, std::int64_t ranks,
                   std::optional<std::int64_t> fitted_micro) {
  if (global % ranks != 0) {
    values.refuse(kGlobal, fmt::format("which does not divide by {}. Make the number of ranks {}.",
                                       count_of_ranks(ranks), around(divisors(global), ranks)));
    return {.global = global, .micro = 1, .accumulation = 1};
  }
  const std::int64_t share = global / ranks;
  const Node* most = values.given(kMicro);
  if (most == nullptr && values.is_auto(kMicro) && share > 1) {
    return split_to_fit(values, {.global = global, .micro = share, .accumulation = 1}, fitted_micro);
  }
  const Node* passes = values.given(kAccumulation);
  const std::int64_t limit =
      most != nullptr ? most->integer()
                      : std::max<std::int64_t>(1, share / (passes != nullptr ? passes->integer() : 1));
  const std::vector<std::int64_t> sizes = divisors(share);
  const std::int64_t micro = *std::prev(std::ranges::upper_bound(sizes, limit));
  const std::string origin = fmt::format("a batch of {} on {}", global, count_of_ranks(ranks));
  values.derive(kMicro, Node::of_whole(micro), origin);
  values.derive(kAccumulation, Node::of_whole(share / micro), origin);
  values.note(fmt::format("the batch size stays {}, {}: on {}, {} is {} and {} is {}", global, kAsItBegan,
                          count_of_ranks(ranks), kMicro, micro, kAccumulation, share / micro));
  return {.global = global, .micro = micro, .accumulation = share / micro};
}

/// The batch size, if it was settled under another layout: by the run that is being continued, or by the one
/// that wrote this config.
std::optional<std::int64_t> take_settled_size(Values& values, std::int64_t per_rank, std::int64_t ranks,
                                              const std::optional<EarlierRun>& earlier) {
  if (values.given(kGlobal) != nullptr) {
    const Node* written_for = values.given(kWrittenFor);
    if (written_for == nullptr || written_for->integer() == ranks) return std::nullopt;
    return values.take(kGlobal).integer();
  }
  const Node* recipe = values.stated(kGlobal);
  const std::int64_t size =
      values.given(kMicro) == nullptr && recipe != nullptr ? recipe->integer() : per_rank * ranks;
  if (!earlier || earlier->batch_size == size) return std::nullopt;
  return values.derive(kGlobal, Node::of_whole(earlier->batch_size), kAsItBegan).integer();
}

}  // namespace

std::vector<std::int64_t> divisors(std::int64_t number) {
  std::vector<std::int64_t> found;
  for (std::int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor != 0) continue;
    found.push_back(divisor);
    if (divisor * divisor != number) found.push_back(number / divisor);
  }
  std::ranges::sort(found);
  return found;
}

Batch read_batch(Values& values, std::optional<std::int64_t> ranks, std::optional<std::int64_t> fitted_micro,
                 const std::optional<EarlierRun>& earlier) {
  if (values.given(kWrittenFor) != nullptr) values.take(kWrittenFor);
  const bool has_micro = values.given(kMicro) != nullptr;
  const bool has_accumulation = values.given(kAccumulation) != nullptr;
  Batch batch{.micro = has_micro ? values.take(kMicro).integer() : 1,
              .accumulation = has_accumulation ? values.take(kAccumulation).integer() : 1};
  if (values.is_refused(kGlobal) || values.is_refused(kMicro) || values.is_refused(kAccumulation))
    return batch;
  const std::int64_t per_rank = batch.micro * batch.accumulation;
  std::int64_t rank_count = ranks.value_or(1);
  if (const auto settled = ranks ? take_settled_size(values, per_rank, *ranks, earlier) : std::nullopt) {
    return split_afresh(values, *settled, rank_count, fitted_micro);
  }

  if (has_micro && values.given(kGlobal) == nullptr) {
    batch.global = per_rank * rank_count;
    values.derive(kGlobal, Node::of_whole(batch.global),
                  fmt::format("{} a rank, on {}", per_rank, count_of_ranks(rank_count)));
    // The same files must find the same run folder from `eval`, which does not know the rank count.
    values.identify_as(kGlobal, fmt::format("{} a rank", per_rank));
  } else if (values.stated(kGlobal) != nullptr) {
    batch.global = values.take(kGlobal).integer();
  } else {
    if (values.has_recipe()) {
      values.refuse("model.name",
                    fmt::format("whose recipe names no batch size. Set {} or {}.", kGlobal, kMicro));
    }
    return batch;
  }

  if (!ranks && has_micro && has_accumulation)
    rank_count = std::max<std::int64_t>(1, batch.global / per_rank);
  const std::int64_t rest = batch.global / (per_rank * rank_count);
  if (rest * per_rank * rank_count != batch.global || (has_micro && has_accumulation && rest != 1)) {
    refuse_split(values, batch, rank_count);
    return batch;
  }
  (has_micro ? batch.accumulation : batch.micro) *= rest;
  if (values.is_auto(kMicro) && !has_accumulation && batch.micro > 1)
    return split_to_fit(values, batch, fitted_micro);
  const std::string origin = fmt::format("a batch of {} on {}", batch.global, count_of_ranks(rank_count));
  if (!has_micro) values.derive(kMicro, Node::of_whole(batch.micro), origin);
  if (!has_accumulation) values.derive(kAccumulation, Node::of_whole(batch.accumulation), origin);
  return batch;
}

std::optional<std::int64_t> implied_ranks(const Values& values, const Batch& batch) {
  for (const std::string_view path : {kGlobal, kMicro, kAccumulation}) {
    if (values.given(path) == nullptr) return std::nullopt;
  }
  const std::int64_t per_rank = batch.micro * batch.accumulation;
  return batch.global % per_rank == 0 ? std::optional(batch.global / per_rank) : std::nullopt;
}

}  // namespace dstrain::config
