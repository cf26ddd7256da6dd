// The image kernels' CUDA backend against their CPU backend, which test/e2e/test_resnet.py checks against
// PyTorch. Linked twice, as backends_test.cpp is.

#include "kernels/images.h"

#include <doctest/doctest.h>

#include <array>
#include <cstring>
#include <numeric>

#include "kernels/batch_norm.h"
#include "kernels/filters.h"
#include "kernels/max_pool.h"
#include "kernels/twin.h"

namespace dstrain::test {
namespace {

using namespace kernels;
using Ids = std::vector<std::int32_t>;

enum class Shortcut : std::uint8_t { kNone, kMasked, kWantsGradient, kNormalised };
/// The second part of the output's gradient.
enum class Added : std::uint8_t { kNone, kWhole, kMasked };

struct Case {
  DType dtype;
  std::int32_t images;
  std::int32_t real_images;
  int pixels;
  int channels;
  Shortcut shortcut;
  Added added;
};

/// Its strips have several tiles on a GPU.
constexpr Case kLargest{DType::kFloat32, 300, 290, 16, 512, Shortcut::kMasked, Added::kNone};

float* normal_floats(Side& side, std::int64_t count, float deviation = 1) {
  return static_cast<float*>(side.input(DType::kFloat32, count, deviation).data);
}

ChannelStrips strips_for(Side& side, const FeatureMaps& maps) {
  ChannelStrips strips = plan_channel_strips(side.stream(), maps);
  strips.partials = side.scratch(std::int64_t{2} * strips.count * maps.channels);
  return strips;
}

/// Fills the real images of `values`. The fillers stay NaN, which spoils whatever reads them.
void* with_real_images(void* values, Side& side, const FeatureMaps& maps) {
  const std::int64_t real = std::int64_t{*maps.real_images} * maps.pixels * maps.channels;
  std::memcpy(values, side.input(maps.dtype, real).data, real * bytes_of(maps.dtype));
  return values;
}

void* unchanged_maps(Side& side, const FeatureMaps& maps) {
  return with_real_images(side.scratch(maps.count()), side, maps);
}

NormTerm measured_term(Side& side, const FeatureMaps& maps) {
  const int channels = maps.channels;
  void* x = with_real_images(side.output(maps.dtype, maps.count()).data, side, maps);
  float* moments = side.floats(2 * channels);
  float* step_stats = normal_floats(side, 2 * channels);
  side.run(MeasureChannels{maps, strips_for(side, maps), x, moments, step_stats,
                           side.copy_of(std::vector{0.25F})});
  side.run(UpdateRunningMoments{2 * channels, step_stats, 0.1F, side.copy_of(std::vector<StepState>(1)),
                                normal_floats(side, 2 * channels)});
  return {x, moments, side.input(maps.dtype, channels).data, side.input(maps.dtype, channels).data};
}

BatchNormBackward::Term backward_term(Side& side, const FeatureMaps& maps) {
  return {strips_for(side, maps).partials,
          side.floats(2 * maps.channels),
          {side.output(maps.dtype, maps.channels)},
          {side.input(DType::kFloat32, maps.channels), true}};
}

std::uint8_t* any_mask(Side& side, const FeatureMaps& maps) {
  std::vector<std::uint8_t> bytes(maps.count() / kPack);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::uint8_t>(i * 37);
  return side.copy_of(bytes);
}

void forward_and_backward(Side& side, const Case& given) {
  const FeatureMaps maps{given.dtype, given.images, given.pixels, given.channels,
                         side.copy_of(Ids{given.real_images})};
  BatchNorm norm{.maps = maps, .eps = 1e-5F, .main = measured_term(side, maps)};
  const bool has_second_term = given.shortcut == Shortcut::kNormalised;
  if (given.shortcut != Shortcut::kNone) {
    norm.shortcut = has_second_term ? measured_term(side, maps) : NormTerm{unchanged_maps(side, maps)};
    norm.mask = any_mask(side, maps);
  }
  side.run(BatchNormForward{norm, side.output(maps.dtype, maps.count()).data});
  side.run(
      BatchNormBackward{.norm = norm,
                        .strip_count = plan_channel_strips(side.stream(), maps).count,
                        .grad = side.input(maps.dtype, maps.count()).data,
                        .added = given.added == Added::kNone ? nullptr : unchanged_maps(side, maps),
                        .added_mask = given.added == Added::kMasked ? any_mask(side, maps) : nullptr,
                        .wants_shortcut_grad = given.shortcut == Shortcut::kWantsGradient,
                        .main = backward_term(side, maps),
                        .shortcut = has_second_term ? backward_term(side, maps) : BatchNormBackward::Term{}});
}

/// Copies filters whose values are their places in the parameters' order to the channels-last one, and adds
/// that copy back to them. Returns how many values are not what the two orders imply.
int wrong_after_transposing(Side& side) {
  constexpr std::array<std::array<int, 3>, 4> kShapes = {{{5, 24, 9}, {40, 64, 9}, {3, 16, 1}, {2, 8, 9}}};
  TransposeFilters there{.dtype = DType::kFloat32, .to_channels_last = true};
  TransposeFilters back{.dtype = DType::kFloat32, .to_channels_last = false};
  for (std::size_t i = 0; i < kShapes.size(); ++i) {
    const auto [outputs, inputs, taps] = kShapes[i];
    std::vector<float> places(static_cast<std::size_t>(outputs) * inputs * taps);
    std::iota(places.begin(), places.end(), 0);
    float* filters = side.copy_of(places);
    float* copy = side.floats(std::ssize(places));
    there.entries[i] = {filters, {{copy}}, outputs, inputs, taps};
    back.entries[i] = {copy, {{filters}, /*add=*/true}, outputs, inputs, taps};
  }
  side.run(there);
  side.run(back);
  int wrong = 0;
  for (const auto& [filters, copy, outputs, inputs, taps] : there.entries) {
    for (int place = 0; place < outputs * inputs * taps; ++place) {
      const int moved = (place / (inputs * taps) * taps + place % taps) * inputs + place / taps % inputs;
      wrong += static_cast<const float*>(copy.buffer.data)[moved] == static_cast<float>(place) ? 0 : 1;
      wrong += static_cast<const float*>(filters)[place] == static_cast<float>(2 * place) ? 0 : 1;
    }
  }
  return wrong;
}

TEST_SUITE("backends" * doctest::skip(!has_cuda_device())) {
  TEST_CASE("BatchNorm, with fillers that begin inside a tile or leave no real image") {
    for (const Case& given :
         {Case{DType::kFloat32, 5, 3, 300, 16, Shortcut::kNone, Added::kMasked},
          Case{DType::kFloat32, 4, 3, 49, 64, Shortcut::kMasked, Added::kWhole},
          Case{DType::kFloat32, 4, 3, 49, 64, Shortcut::kWantsGradient, Added::kNone},
          Case{DType::kFloat16, 4, 3, 49, 128, Shortcut::kNormalised, Added::kMasked},
          Case{DType::kFloat32, 3, 2, 25, 32, Shortcut::kNormalised, Added::kNone},
          Case{DType::kBFloat16, 2, 2, 9, 8, Shortcut::kNone, Added::kNone},
          Case{DType::kFloat16, 2, 0, 16, 16, Shortcut::kMasked, Added::kMasked}, kLargest}) {
      CAPTURE(given.channels);
      check_backends_agree(given.dtype, [&](Side& side) { forward_and_backward(side, given); });
    }
  }

  TEST_CASE("filters of four shapes go to the channels-last order and back in one launch each") {
    check_backends_agree(DType::kFloat32, [](Side& side) { CHECK(wrong_after_transposing(side) == 0); });
  }

  TEST_CASE("BatchNorm finds a variance of 1 around a mean of 10,000") {
    check_backends_agree(DType::kFloat32, [](Side& side) {
      constexpr int kPixels = 3000;
      const FeatureMaps maps{DType::kFloat32, 1, kPixels, kPack, side.copy_of(Ids{1})};
      std::vector<float> x(maps.count());
      for (int i = 0; i < maps.count(); ++i) x[i] = i / kPack % 2 == 0 ? 9999 : 10001;
      float* moments = side.floats(2 * kPack);
      float* step_stats = normal_floats(side, 2 * kPack, 0);
      side.run(MeasureChannels{maps, strips_for(side, maps), side.copy_of(x), moments, step_stats,
                               side.copy_of(std::vector{1.0F})});
      CHECK(moments[0] == doctest::Approx(10000).epsilon(1e-7));
      CHECK(moments[kPack] == doctest::Approx(1).epsilon(1e-6));
      CHECK(step_stats[kPack] == doctest::Approx(kPixels / (kPixels - 1.0)).epsilon(1e-6));
    });
  }

  TEST_CASE("gathering images, with each kind of crop and with none") {
    check_backends_agree(DType::kFloat16, [](Side& side) {
      using enum ImageTransform::Crop;
      const std::int64_t* step = side.copy_of(std::vector<std::int64_t>{5});
      for (const ImageTransform::Crop crop : {kCentre, kShifted, kResized}) {
        const ImageTransform transform{35, 40, {0.5F, 0.4F, 0.3F}, {0.2F, 0.3F, 0.4F}, crop, true};
        std::vector<std::uint8_t> data(3 * transform.stored_bytes());
        for (std::size_t i = 0; i < data.size(); ++i) data[i] = static_cast<std::uint8_t>(i % 251);
        side.run(GatherImages{.images = 4,
                              .data = side.copy_of(data),
                              .is_whole_set = crop == kShifted,
                              .indices = side.copy_of(Ids{2, 0, 1, -1}),
                              .transform = transform,
                              .step = crop == kCentre ? nullptr : step,
                              .seed = 0x123456789ULL,
                              .out = side.output(DType::kFloat16, std::int64_t{4} * 35 * 35 * kPack)});
      }
    });
  }

  TEST_CASE("max-pooling of even and odd sides, with a second part of the gradient") {
    for (const PooledMaps& maps :
         {PooledMaps{DType::kFloat32, 3, 7, 16}, PooledMaps{DType::kFloat16, 2, 8, 8}}) {
      check_backends_agree(maps.dtype, [&](Side& side) {
        const FeatureMaps pooled{maps.dtype, maps.images, maps.out_side() * maps.out_side(), maps.channels};
        const std::int64_t count = maps.images * maps.side * maps.side * maps.channels;
        std::uint8_t* winners = side.copy_of(std::vector<std::uint8_t>(pooled.count()));
        side.run(MaxPoolForward{maps, side.input(maps.dtype, count).data,
                                side.output(maps.dtype, pooled.count()).data, winners});
        side.run(MaxPoolBackward{maps, winners, side.input(maps.dtype, pooled.count()).data,
                                 side.input(maps.dtype, pooled.count()).data, any_mask(side, pooled),
                                 side.output(maps.dtype, count).data});
      });
    }
  }
}

}  // namespace
}  // namespace dstrain::test
