#pragma once

#include "kernels/backend/backend.h"
#include "kernels/update.h"

/// How the optimizers' kernels walk over a shard.
namespace dstrain::kernels {
inline namespace DS_BACKEND {

inline constexpr int kChunkLanes = 256;

/// Gives each chunk of `body`'s shard to a team.
template <class Body>
void over_chunks(Backend backend, const Body& body) {
  for_each_team(backend, body.shard.chunk_count, kChunkLanes, body);
}

/// The same, for a body that is a template of the gradient's type.
template <template <class> class Body, class Args>
void over_gradients(Backend backend, const Args& args) {
  with_type(args.shard.grad.dtype, [&]<class G>(G) { over_chunks(backend, Body<G>{args}); });
}

/// Calls `f(index, count)` for each pack of a chunk. Only the first `count` of its elements are the chunk's.
template <class F>
DS_DEVICE void for_packs(const Team& team, const Chunk& chunk, const F& f) {
  team.stride((chunk.count + kPack - 1) / kPack,
              [&](int pack) { f(chunk.first + std::int64_t{pack} * kPack, chunk.count - pack * kPack); });
}

/// Calls `f(index, gradient * factor)` for each pack of a chunk.
template <class G, class F>
DS_DEVICE void for_gradients(const Team& team, const ShardView& shard, const Chunk& chunk, float factor,
                             const F& f) {
  for_packs(team, chunk, [&](std::int64_t index, int count) {
    f(index, keep_first(count, load<G>(shard.grad.data, index) * factor));
  });
}

DS_DEVICE void store_weights(const ShardView& shard, std::int64_t index, const Pack& masters) {
  store<float>(shard.master, index, masters);
  if (shard.weight.data != nullptr) store(shard.weight, index, masters);
}

/// Gives a chunk's sums to `out`. They are doubles, since a pack holds the same elements in every layout, but
/// a chunk does not.
DS_DEVICE void store_sums(const Team& team, double (&sums)[2], SumPair& out) {
  team.sum(sums);
  if (team.leads()) out = {sums[0], sums[1]};
}

/// LAMB's ratio of a tensor's norm to its update's, before any limit. 0 if either is 0.
DS_DEVICE float trust_ratio(const SumPair& squares) {
  return squares.second == 0 ? 0.0F : static_cast<float>(sqrt(squares.first / squares.second));
}

DS_DEVICE float clamp(float value, double low, double high) {
  return std::min(std::max(value, static_cast<float>(low)), static_cast<float>(high));
}

}  // namespace DS_BACKEND
}  // namespace dstrain::kernels
