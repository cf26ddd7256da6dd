#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "optim/optimizer.h"
#include "zero/schedule.h"

namespace dstrain::zero {

/// A range of a shard: what moves to or from the host or a file at once.
struct Piece {
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] at::Tensor of(const at::Tensor& shard) const { return shard.narrow(0, first, count); }
};

std::vector<Piece> cut_into_pieces(std::int64_t count, std::int64_t size);

/// Allocates `buffer`, zeroed, on the device or the host. The tensor is undefined if `buffer` is empty.
at::Tensor allocate(const Buffer& buffer, const comm::Device& device);

/// Converts the type, and stores or adds.
void convert(const at::Tensor& from, const at::Tensor& to, bool add = false);

/// Copies `chunks` to a tensor of bytes, as `optim::Shard` holds them.
at::Tensor chunks_on(at::Device device, const std::vector<kernels::Chunk>& chunks);

/// What a sweep finds in `optim::Shard::moments`.
enum class Arrays : std::uint8_t {
  kMoments,  ///< The optimizer's.
  kOuter,    ///< Each `OuterArray`.
};

/// What one rank owns of a unit: master weights, moments, and the working weights that are cast from them.
/// A gather-only unit has the working weights alone. It is on the device, or offloaded (offload.h).
class ShardState {
 public:
  /// Writes a piece of the weights into fp32 `values`, which are zeroed and may be on the host or the device.
  using Filler = std::function<void(Piece piece, const at::Tensor& values)>;
  /// Works on a piece that trains, where the masters are: on the device, or on the host.
  using Work = std::function<void(Piece piece, const optim::Shard& shard)>;
  /// Returns the update kernel's work items for a piece, counted from its start.
  using ChunksOf = std::function<std::vector<kernels::Chunk>(Piece)>;

  virtual ~ShardState() = default;

  /// Sets the masters and the working weights.
  virtual void fill(const Filler& filler) = 0;
  /// Allocates the moments and DiLoCo's arrays. `gradient` is where the optimizer will find the reduced
  /// gradient.
  virtual void prepare_training(int moment_count, const at::Tensor& gradient, const ChunksOf& chunks_of) = 0;

  /// Runs `work` on each piece that trains. Under offload it is complete only after `Offload::finish`, and
  /// `work` may leave the working weights alone only if `moves_weights` is false.
  virtual void sweep(const Work& work, bool moves_weights, Arrays arrays) = 0;
  /// The whole shard. Null if it is offloaded or has no masters.
  [[nodiscard]] virtual const optim::Shard* on_device() const { return nullptr; }

  /// Writes the working weights into this rank's part of a double-buffered slot. For the side stream.
  virtual void copy_weights(const at::Tensor& out) const = 0;
  /// Returns a piece of the masters, for `array` 0, or of the moments and then DiLoCo's arrays after them.
  /// One from a file is in a buffer that the next call reuses. `piece` must not cross a multiple of the piece
  /// size.
  [[nodiscard]] virtual at::Tensor read(std::size_t array, Piece piece) const = 0;
};

/// `persistent` is this rank's part of the unit's whole weights, which the state keeps up to date. It is
/// undefined where they are double-buffered.
std::shared_ptr<ShardState> make_device_state(const UnitSpec& spec, const at::Tensor& persistent,
                                              const comm::Device& device);

}  // namespace dstrain::zero
