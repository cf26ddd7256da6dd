#include "kernels/max_pool.h"

#include <cmath>

#include "kernels/backend/backend.h"
#include "kernels/backend/unrolled.h"

namespace dstrain::kernels {
namespace {

/// The pack of channels that a lane owns, in maps of some side.
struct PixelPack {
  DS_DEVICE PixelPack(std::int64_t pack, int side, int channels) {
    const int packs_in_pixel = channels / kPack;
    const int packs_in_image = side * side * packs_in_pixel;
    image = pack / packs_in_image;
    const auto within = static_cast<int>(pack - image * packs_in_image);
    row = within / packs_in_pixel / side;
    column = within / packs_in_pixel % side;
    channel = within % packs_in_pixel * kPack;
  }

  /// Where the same channels of the same image lie at another pixel, in maps of another side.
  [[nodiscard]] DS_DEVICE std::int64_t index_at(int y, int x, int side, int channels) const {
    return ((image * side + y) * side + x) * channels + channel;
  }

  std::int64_t image;
  int row;
  int column;
  int channel;
};

/// A pack's winners, which move as one word.
struct alignas(kPack) Winners {
  std::uint8_t taps[kPack];
};

template <class T>
struct Pool : MaxPoolForward {
  DS_DEVICE void operator()(std::int64_t pack) const {
    const PixelPack own(pack, maps.out_side(), maps.channels);
    // A pixel beyond the edge is read as the one at the edge, which is in the window too.
    const auto inside = [&](int place) { return std::min(std::max(place, 0), maps.side - 1); };
    Pack largest{};
    Pack taps{};
    unrolled<9>([&](int number) {
      const int y = inside(2 * own.row - 1 + number / 3);
      const int across = inside(2 * own.column - 1 + number % 3);
      const auto tap = static_cast<float>(3 * (y - 2 * own.row + 1) + across - 2 * own.column + 1);
      const Pack values = load<T>(x, own.index_at(y, across, maps.side, maps.channels));
      const auto wins = [&](int i) { return number == 0 || values[i] > largest[i] || std::isnan(values[i]); };
      taps = make_pack([&](int i) { return wins(i) ? tap : taps[i]; });
      largest = make_pack([&](int i) { return wins(i) ? values[i] : largest[i]; });
    });
    store<T>(out, pack * kPack, largest);
    if (winners == nullptr) return;
    Winners bytes{};
    unrolled<kPack>([&](int i) { bytes.taps[i] = static_cast<std::uint8_t>(taps[i]); });
    reinterpret_cast<Winners*>(winners)[pack] = bytes;
  }
};

template <class T>
struct Unpool : MaxPoolBackward {
  DS_DEVICE void operator()(std::int64_t pack) const {
    const PixelPack own(pack, maps.side, maps.channels);
    Pack sum{};
    unrolled<4>([&](int number) {
      const int row = own.row / 2 + number / 2;
      const int column = own.column / 2 + number % 2;
      const int down = own.row - 2 * row + 1;
      const int across = own.column - 2 * column + 1;
      if (down < 0 || across < 0 || row == maps.out_side() || column == maps.out_side()) return;
      const std::int64_t index = own.index_at(row, column, maps.out_side(), maps.channels);
      const Winners won = reinterpret_cast<const Winners*>(winners)[index / kPack];
      const Pack whole = gradient_at(index);
      sum += make_pack([&](int i) { return won.taps[i] == 3 * down + across ? whole[i] : 0.0F; });
    });
    store<T>(x_grad, pack * kPack, sum);
  }

  [[nodiscard]] DS_DEVICE Pack gradient_at(std::int64_t index) const {
    const Pack first = load<T>(grad, index);
    if (added == nullptr) return first;
    const Pack second = load<T>(added, index);
    const unsigned mask = added_mask != nullptr ? added_mask[index / kPack] : 0xFFU;
    return first +
           make_pack([&](int i) { return (mask >> static_cast<unsigned>(i) & 1U) != 0 ? second[i] : 0.0F; });
  }
};

constexpr std::int64_t packs_in(const PooledMaps& maps, int side) {
  return maps.images * side * side * maps.channels / kPack;
}

}  // namespace

void run(Backend backend, const MaxPoolForward& args) {
  with_type(args.maps.dtype,
            [&]<class T>(T) { for_each(backend, packs_in(args.maps, args.maps.out_side()), Pool<T>{args}); });
}

void run(Backend backend, const MaxPoolBackward& args) {
  with_type(args.maps.dtype,
            [&]<class T>(T) { for_each(backend, packs_in(args.maps, args.maps.side), Unpool<T>{args}); });
}

}  // namespace dstrain::kernels
