#include "kernels/diloco.h"

#include "kernels/backend/backend.h"

namespace dstrain::kernels {
namespace {

/// One block of a message. Columns count from its start.
template <int Bits>
struct ChangeBlock {
  static constexpr int kWordsInPack = kPack * Bits / 16;
  static constexpr int kScaleWord = kChangeBlock * Bits / 16;
  static constexpr auto kLargest = static_cast<float>((std::uint32_t{1} << (Bits - 1U)) - 1);

  std::uint16_t* words;

  DS_DEVICE static ChangeBlock at(const Changes& message, std::int64_t number) {
    return {message.words + number * (Bits < 32 ? kScaleWord + 1 : kScaleWord)};
  }

  [[nodiscard]] DS_DEVICE Pack read(int column) const {
    if constexpr (Bits == 32) {
      return load<float>(words, column);
    } else {
      const std::uint16_t* own = words + column / kPack * kWordsInPack;
      const float scale = from_bits(std::uint32_t{words[kScaleWord]} << 16U);
      return make_pack([&](int i) {
        const std::uint32_t word = own[i * Bits / 16];
        const std::uint32_t code =
            (word >> static_cast<unsigned>(i * Bits % 16)) & ((1U << unsigned{Bits}) - 1);
        return (static_cast<float>(code) - kLargest) * scale;
      });
    }
  }

  /// Writes `value(column)` plus the block's `error`, and leaves there what rounding has lost.
  template <class Value>
  DS_DEVICE void write(const Team& team, float* error, std::int64_t first, const Value& value) const {
    if constexpr (Bits == 32) {
      team.columns([&](int column) { store<float>(words, column, value(column)); });
    } else {
      Team::Row row;
      float largest = 0;
      team.columns([&](int column) {
        const Pack x = row[column] = value(column) + load<float>(error, first + column);
        largest = std::max(largest, largest_of(make_pack([&](int i) { return fabsf(x[i]); })));
      });
      const std::uint32_t scale = (bits_of(team.max(largest) / (kLargest + 0.5F)) + 0xFFFFU) >> 16U;
      if (team.leads()) words[kScaleWord] = static_cast<std::uint16_t>(scale);
      team.columns([&](int column) {
        store<float>(error, first + column, write_pack(column, row[column], from_bits(scale << 16U)));
      });
    }
  }

  /// Returns what rounding has lost.
  [[nodiscard]] DS_DEVICE Pack write_pack(int column, const Pack& x, float scale) const {
    const Pack levels = make_pack(
        [&](int i) { return scale > 0 ? fminf(fmaxf(rintf(x[i] / scale), -kLargest), kLargest) : 0.0F; });
    for (int word = 0; word < kWordsInPack; ++word) {
      std::uint32_t codes = 0;
      for (int i = 0; i < 16 / Bits; ++i) {
        codes |= static_cast<std::uint32_t>(levels[word * 16 / Bits + i] + kLargest)
                 << static_cast<unsigned>(i * Bits);
      }
      words[column / kPack * kWordsInPack + word] = static_cast<std::uint16_t>(codes);
    }
    return x - levels * scale;
  }
};

DS_DEVICE Pack finite_or(const Pack& x, const Pack& otherwise) {
  return make_pack([&](int i) { return fabsf(x[i]) < INFINITY ? x[i] : otherwise[i]; });
}

template <int Bits>
struct PackBlock : PackChanges {
  DS_DEVICE void operator()(const Team& team, std::int64_t number) const {
    const std::int64_t first = number * kChangeBlock;
    ChangeBlock<Bits>::at(out, number).write(team, error, first, [&](int column) {
      return finite_or(load<float>(shared, first + column) - load<float>(own, first + column), Pack{});
    });
  }
};

template <int Bits>
struct MergeBlock : MergeChanges {
  DS_DEVICE void operator()(const Team& team, std::int64_t number) const {
    ChangeBlock<Bits>::at(out, number).write(team, error, number * kChangeBlock, [&](int column) {
      Pack sum{};
      for (int worker = 0; worker < workers; ++worker)
        sum += ChangeBlock<Bits>::at(in, worker * (count / kChangeBlock) + number).read(column);
      return make_pack([&](int i) { return sum[i] / static_cast<float>(workers); });
    });
  }
};

template <int Bits>
struct StepBlock : OuterStep {
  DS_DEVICE void operator()(const Team& team, std::int64_t number) const {
    team.columns([&](int column) {
      const std::int64_t index = number * kChangeBlock + column;
      Pack step = ChangeBlock<Bits>::at(mean, number).read(column);
      if (velocity != nullptr) {
        const Pack v = load<float>(velocity, index) * rule.momentum + step;
        store<float>(velocity, index, v);
        step += v * rule.momentum;
      }
      const Pack moved = load<float>(shared, index) - step * rule.lr;
      const Pack merged = finite_or(load<float>(own, index), moved) * rule.kept + moved * (1 - rule.kept);
      store<float>(shared, index, moved);
      store<float>(own, index, merged);
      if (weight.data != nullptr) store(weight, index, merged);
    });
  }
};

struct Swap : SwapWeights {
  DS_DEVICE void operator()(std::int64_t pack) const {
    const std::int64_t index = pack * kPack;
    const Pack incoming = load<float>(other, index);
    store<float>(other, index, load<float>(master, index));
    store<float>(master, index, incoming);
    if (weight.data != nullptr) store(weight, index, incoming);
  }
};

/// Gives each block to a team, which runs the `Body` for messages of `bits` bits.
template <template <int> class Body, int Bits = 2, class Args>
void over_blocks(Backend backend, const Args& args, int bits) {
  if (bits == Bits) return for_each_row(backend, args.count / kChangeBlock, kChangeBlock, Body<Bits>{args});
  if constexpr (Bits < 32) {
    over_blocks<Body, 2 * Bits>(backend, args, bits);
  } else {
    fail_launch("its message has an unknown number of bits");
  }
}

}  // namespace

void run(Backend backend, const PackChanges& args) { over_blocks<PackBlock>(backend, args, args.out.bits); }
void run(Backend backend, const MergeChanges& args) { over_blocks<MergeBlock>(backend, args, args.in.bits); }
void run(Backend backend, const OuterStep& args) { over_blocks<StepBlock>(backend, args, args.mean.bits); }
void run(Backend backend, const SwapWeights& args) { for_each(backend, args.count / kPack, Swap{args}); }

}  // namespace dstrain::kernels
