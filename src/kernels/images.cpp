#include "kernels/images.h"

#include "kernels/backend/backend.h"
#include "kernels/backend/philox.h"

namespace dstrain::kernels {
namespace {

constexpr int kColours = ImageTransform::kColours;
constexpr int kTeamPixels = 1024;

/// The part of a stored image that the network sees. It is in whole pixels, so all devices draw the same.
struct Box {
  int top;
  int left;
  int height;
  int width;
  bool mirrored;
};

/// Where a pixel of the output lies along one axis of a scaled box: `share` of the way from `near` to `far`.
struct Between {
  DS_DEVICE Between(int pixel, int side, int first, int length) {
    const int place = std::max((2 * pixel + 1) * length - side, 0);  // In 1 / (2 side) of a stored pixel.
    near = first + place / (2 * side);
    far = std::min(near + 1, first + length - 1);
    share = static_cast<float>(place % (2 * side)) / static_cast<float>(2 * side);
  }

  int near;
  int far;
  float share;
};

/// A team for each `kTeamPixels` pixels of an image.
template <bool Resizes>
struct Gather : GatherImages {
  DS_DEVICE void operator()(const Team& team, std::int64_t part) const {
    const int side = transform.side;
    const int pixels = side * side;
    const std::int64_t parts = divide_up(pixels, kTeamPixels);
    const std::int64_t image = part / parts;
    const int first = static_cast<int>(part % parts) * kTeamPixels;
    const std::int32_t index = indices[image];
    const std::int64_t start = (is_whole_set ? index : image) * transform.stored_bytes();
    const Box box = draw_box(index);
    team.stride(first + kTeamPixels < pixels ? kTeamPixels : pixels - first, [&](int offset) {
      const int pixel = first + offset;
      const int column = box.mirrored ? side - 1 - pixel % side : pixel % side;
      store(out, (image * pixels + pixel) * kPack,
            index < 0 ? Pack{} : read(data + start, box, pixel / side, column));
    });
  }

  [[nodiscard]] DS_DEVICE Box draw_box(std::int32_t index) const {
    const int side = transform.side;
    const int stored = transform.stored_side;
    Box box{(stored - side) / 2, (stored - side) / 2, side, side, false};
    if (step == nullptr) return box;
    const RandomBits bits =
        philox(seed, {{0, static_cast<std::uint32_t>(index), 0, static_cast<std::uint32_t>(*step)}});
    const auto within = [](std::uint32_t word, int least, int most) {
      return least + static_cast<int>(word % static_cast<std::uint32_t>(most - least + 1));
    };
    box.mirrored = transform.mirrors && bits.words[2] % 2 == 1;
    if constexpr (Resizes) {
      box.height = within(bits.words[3], 3 * stored / 5, stored);
      box.width = within(bits.words[2] / 2, 3 * box.height / 4, std::min(4 * box.height / 3, stored));
      box.top = within(bits.words[0], 0, stored - box.height);
      box.left = within(bits.words[1], 0, stored - box.width);
    } else if (transform.crop == ImageTransform::Crop::kShifted) {
      box.top += within(bits.words[0], -side / 8, side / 8);
      box.left += within(bits.words[1], -side / 8, side / 8);
    }
    return box;
  }

  [[nodiscard]] DS_DEVICE Pack read(const std::uint8_t* image, const Box& box, int row, int column) const {
    const int stored = transform.stored_side;
    const auto at = [&](int colour, int y, int x) {
      return static_cast<float>(image[(colour * stored + y) * stored + x]);
    };
    if constexpr (Resizes) {
      const Between y(row, transform.side, box.top, box.height);
      const Between x(column, transform.side, box.left, box.width);
      return normalised([&](int colour) {
        const auto along = [&](int line) {
          return at(colour, line, x.near) * (1 - x.share) + at(colour, line, x.far) * x.share;
        };
        return along(y.near) * (1 - y.share) + along(y.far) * y.share;
      });
    } else {
      const int y = box.top + row;
      const int x = box.left + column;
      if (y < 0 || y >= stored || x < 0 || x >= stored) return Pack{};
      return normalised([&](int colour) { return at(colour, y, x); });
    }
  }

  template <class Level>
  [[nodiscard]] DS_DEVICE Pack normalised(const Level& level_of) const {
    Pack colours{};
    DS_UNROLL
    for (int i = 0; i < kColours; ++i)
      colours[i] = (level_of(i) / 255 - transform.mean[i]) / transform.deviation[i];
    return colours;
  }
};

}  // namespace

void run(Backend backend, const GatherImages& args) {
  const int side = args.transform.side;
  const std::int64_t teams = args.images * divide_up(std::int64_t{side} * side, kTeamPixels);
  if (args.step != nullptr && args.transform.crop == ImageTransform::Crop::kResized)
    return for_each_team(backend, teams, 256, Gather<true>{args});
  for_each_team(backend, teams, 256, Gather<false>{args});
}

}  // namespace dstrain::kernels
