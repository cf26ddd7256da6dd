#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "optim/optimizer.h"
#include "zero/policy.h"

namespace dstrain::zero {

/// Some consecutive elements of a shard.
struct Piece {
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] at::Tensor of(const at::Tensor& shard) const { return shard.narrow(0, first, count); }
};

/// Whatever streams a shard, to the host, to a file or from one, moves pieces of at most this many elements.
std::int64_t piece_size(const config::Zero& zero);
std::vector<Piece> cut_into_pieces(std::int64_t count, std::int64_t size);

/// Converts the type, and stores or adds.
void convert(const at::Tensor& from, const at::Tensor& to, bool add = false);

/// The bytes of `chunks`, as `optim::Shard` holds them.
at::Tensor chunks_on(at::Device device, const std::vector<kernels::Chunk>& chunks);

/// What one rank owns of a unit: master weights, moments, and the working weights that are rounded from them.
/// It is on the device, or offloaded (offload.h).
class ShardState {
 public:
  struct Spec {
    std::int64_t count = 0;
    /// This rank's part of the unit's resident weights, which the state keeps up to date. Undefined where
    /// they are in a ring.
    at::Tensor weights;
    bool weights_drift = false;  ///< As in `Policy`.
    /// What trains in a piece, counted from its start.
    std::function<std::vector<kernels::Chunk>(Piece)> chunks_of;
  };
  /// Fills the given piece of the master weights, which is zeroed and may be on the host or the device.
  using Filler = std::function<void(Piece piece, const at::Tensor& values)>;

  /// Is given a piece that trains, where the masters are: on the device, or on the host.
  using Work = std::function<void(Piece piece, const optim::Shard& shard)>;

  virtual ~ShardState() = default;

  virtual void fill(const Filler& filler) = 0;
  /// `reduced` is where the device keeps the reduced gradient, unless `host_gradient` says otherwise.
  virtual void prepare_training(int moment_count, const at::Tensor& reduced) = 0;
  /// Where the reduced gradient must be copied to, if anywhere.
  [[nodiscard]] virtual at::Tensor host_gradient() const { return {}; }

  /// One pass of an optimizer. Under offload it is complete only after `Offload::finish`, and `work` may
  /// leave the working weights alone only if `moves_weights` is false.
  virtual void sweep(const Work& work, bool moves_weights) = 0;
  /// The whole of it, unless it is offloaded.
  [[nodiscard]] virtual const optim::Shard* on_device() const { return nullptr; }

  /// Writes the working weights into this rank's part of a ring slot. For the side stream.
  virtual void copy_weights(const at::Tensor& out) const = 0;
  /// A piece of the masters, for `array` 0, or of a moment after them: where it lies, or if that is a file,
  /// in a buffer that the next call reuses. `piece` lies within one of those that `piece_size` makes.
  [[nodiscard]] virtual at::Tensor peek(std::size_t array, Piece piece) const = 0;
};

std::shared_ptr<ShardState> make_device_state(ShardState::Spec spec, const config::Zero& zero,
                                              at::Device device);

}  // namespace dstrain::zero
