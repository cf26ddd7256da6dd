#pragma once

#include "base/files.h"
#include "data/images/picture.h"

namespace dstrain::data {

/// Whether the extension, in any case, is an image's. That includes formats that `read_image` refuses, so
/// that no image is left out unnoticed.
bool has_image_extension(const fs::path& path);

/// An image as a viewer shows it, upright and on white. Throws InputError.
Picture read_image(const fs::path& path);

}  // namespace dstrain::data
