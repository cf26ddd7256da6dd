#include "data/images/image_file.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "base/text.h"
#include "data/images/decoders.h"

namespace dstrain::data {
namespace {

constexpr std::int64_t kMaxImageFileBytes = std::int64_t{64} << 20U;

/// From 1 to 8.
int orientation_in(std::string exif) {
  if (exif.empty()) return 1;
  if (!exif.starts_with(kExifHeader)) exif.insert(0, kExifHeader);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(exif.data()), exif.size()),
      exif_data_unref);
  const ExifEntry* entry =
      data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

/// A camera stores its pixels as the sensor lay, and says in EXIF how to turn them. Orientations 1 to 4 are:
/// as it is, mirrored, turned half round, and upside down. 5 to 8 transpose it first.
Picture upright(Picture stored, int orientation) {
  if (orientation == 1) return stored;
  const bool transposes = orientation > 4;
  const int turn = (orientation - 1) % 4;
  Picture shown{stored.width, stored.height, std::vector<std::uint8_t>(stored.pixels.size())};
  if (transposes) std::swap(shown.width, shown.height);
  for (std::int64_t row = 0; row < shown.height; ++row) {
    const std::int64_t y = turn >= 2 ? shown.height - 1 - row : row;
    for (std::int64_t column = 0; column < shown.width; ++column) {
      const std::int64_t x = turn == 1 || turn == 2 ? shown.width - 1 - column : column;
      std::memcpy(&shown.pixels[shown.offset_of(row, column)],
                  &stored.pixels[transposes ? stored.offset_of(x, y) : stored.offset_of(y, x)],
                  Picture::kChannels);
    }
  }
  return shown;
}

void lay_on_white(Picture& picture) {
  for (std::size_t at = 0; at < picture.pixels.size(); at += Picture::kChannels) {
    std::uint8_t* pixel = &picture.pixels[at];
    if (pixel[3] == 255) continue;
    for (int colour = 0; colour < 3; ++colour)
      pixel[colour] = 255 - ((255 - pixel[colour]) * pixel[3] + 127) / 255;
  }
}

}  // namespace

bool has_image_extension(const fs::path& path) {
  constexpr std::string_view kExtensions[] = {".jpg", ".jpeg", ".jpe",  ".jfif", ".png",  ".webp", ".bmp",
                                              ".gif", ".tif",  ".tiff", ".heic", ".heif", ".avif", ".jxl",
                                              ".jp2", ".ppm",  ".pgm",  ".pbm",  ".pnm"};
  return std::ranges::count(kExtensions, ascii_lower(path.extension().string())) > 0;
}

Picture read_image(const fs::path& path) {
  auto [picture, exif] = decode_image(read_file(path, kMaxImageFileBytes), path.string());
  lay_on_white(picture);
  return upright(std::move(picture), orientation_in(std::move(exif)));
}

}  // namespace dstrain::data
