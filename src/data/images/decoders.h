#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "data/images/picture.h"

namespace dstrain::data {

inline constexpr std::int64_t kMaxImagePixels = 64'000'000;
inline constexpr std::string_view kExifHeader{"Exif\0\0", 6};

/// An image as its file stores it.
struct StoredImage {
  Picture picture;
  std::string exif;  ///< With or without `kExifHeader`. May be empty.
};

/// Decodes JPEG, PNG, WebP, BMP or GIF, whichever the first bytes say. Of an animation it takes the first
/// frame, and of 16 bits the upper 8. Throws InputError, which calls the file `name`.
StoredImage decode_image(std::string_view bytes, const std::string& name);

}  // namespace dstrain::data
