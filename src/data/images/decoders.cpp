// The calls into libjpeg-turbo, libpng, libwebp and stb. The first three are Pillow's too, and so give its
// pixels. Their error handlers throw, which unwinds through the libraries as their longjmp would.

#include "data/images/decoders.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

// jpeglib.h needs <cstdio>, and jerror.h needs jpeglib.h.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <png.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include "base/error.h"
#include "base/units.h"

#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_BMP
#define STBI_ONLY_GIF
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#define STBI_FAILURE_USERMSG
#include <stb_image.h>

namespace dstrain::data {
namespace {

constexpr std::string_view kEndsEarly = "the file ends before the image does";

/// A file that is being decoded.
struct Encoded {
  std::string_view bytes;
  const std::string& name;
  std::size_t position = 0;
  bool was_read_past_end = false;

  [[nodiscard]] const std::uint8_t* data() const {
    return reinterpret_cast<const std::uint8_t*>(bytes.data());
  }

  /// Copies up to `size` of the next bytes, and returns how many there were.
  std::size_t read(void* out, std::size_t size) {
    const std::size_t count = bytes.copy(static_cast<char*>(out), size, std::min(position, bytes.size()));
    position += count;
    return count;
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{} is damaged or cut short ({}). Save it again, or remove it", name, cause);
  }

  /// Checks the size that the header states, before anything is allocated for it.
  [[nodiscard]] Picture blank(std::int64_t width, std::int64_t height) const {
    if (width <= 0 || height <= 0) refuse("it has no pixels");
    if (width > kMaxImagePixels / height) {
      throw InputError("{} has {} x {} pixels, and the limit is {}. Scale it down", name, width, height,
                       format_count(kMaxImagePixels));
    }
    return {width, height, std::vector<std::uint8_t>(width * height * Picture::kChannels)};
  }
};

[[noreturn]] void refuse_jpeg(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  jpeg->err->format_message(jpeg, message.data());
  static_cast<const Encoded*>(jpeg->client_data)->refuse(message.data());
}

/// After these warnings the library makes pixels up. The others, such as stray bytes, are common and
/// harmless.
void note_jpeg_warning(j_common_ptr jpeg, int level) {
  constexpr std::array kLosesPixels = {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC};
  if (level < 0 && std::ranges::count(kLosesPixels, jpeg->err->msg_code) > 0) refuse_jpeg(jpeg);
}

/// Each scan of a progressive file is a pass over the image, however few bytes it has.
void limit_jpeg_scans(j_common_ptr jpeg) {
  constexpr int kMostScans = 100;
  if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number > kMostScans)
    static_cast<const Encoded*>(jpeg->client_data)->refuse(fmt::format("it has over {} scans", kMostScans));
}

/// JPEG files store each ink inverted, as Adobe's programs do.
void cmyk_to_rgb(Picture& picture) {
  for (std::size_t at = 0; at < picture.pixels.size(); at += Picture::kChannels) {
    std::uint8_t* pixel = &picture.pixels[at];
    for (int colour = 0; colour < 3; ++colour) pixel[colour] = (pixel[colour] * pixel[3] + 127) / 255;
    pixel[3] = 255;
  }
}

StoredImage decode_jpeg(Encoded& file) {
  constexpr int kExifMarker = JPEG_APP0 + 1;
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = limit_jpeg_scans};
  jpeg_decompress_struct jpeg{.err = jpeg_std_error(&errors), .client_data = &file};
  errors.error_exit = refuse_jpeg;
  errors.emit_message = note_jpeg_warning;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(&jpeg,
                                                                                  jpeg_destroy_decompress);
  jpeg_create_decompress(&jpeg);
  jpeg.progress = &progress;
  jpeg_mem_src(&jpeg, file.data(), file.bytes.size());
  jpeg_save_markers(&jpeg, kExifMarker, 0xFFFF);
  jpeg_read_header(&jpeg, TRUE);

  StoredImage image{file.blank(jpeg.image_width, jpeg.image_height)};
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (image.exif.empty() && content.starts_with(kExifHeader)) image.exif = content;
  }
  const bool is_cmyk = jpeg.out_color_space == JCS_CMYK;
  if (!is_cmyk) jpeg.out_color_space = JCS_EXT_RGBA;
  jpeg_start_decompress(&jpeg);
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW row = &image.picture.pixels[image.picture.offset_of(jpeg.output_scanline)];
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  if (is_cmyk) cmyk_to_rgb(image.picture);
  return image;
}

struct PngReader {
  explicit PngReader(Encoded& file)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, &file, refuse,
                                   [](png_structp, png_const_charp) {})),
        info(png_create_info_struct(png)) {
    if (info == nullptr) throw SystemError("libpng cannot start to read {}", file.name);
    png_set_read_fn(png, &file, [](png_structp reader, png_bytep out, std::size_t size) {
      auto* source = static_cast<Encoded*>(png_get_io_ptr(reader));
      if (source->read(out, size) < size) source->refuse(kEndsEarly);
    });
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  static void refuse(png_structp reader, png_const_charp cause) {
    static_cast<const Encoded*>(png_get_error_ptr(reader))->refuse(cause);
  }

  png_structp png;
  png_infop info;
};

StoredImage decode_png(Encoded& file) {
  const PngReader reader(file);
  png_structp png = reader.png;
  // Texts and colour profiles may inflate to megabytes each, and are not used.
  constexpr png_byte kSkipped[] = "zTXt\0iTXt\0tEXt\0iCCP";
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, kSkipped, 4);
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
  png_read_info(png, reader.info);
  StoredImage image{
      file.blank(png_get_image_width(png, reader.info), png_get_image_height(png, reader.info))};
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_gray_to_rgb(png);
  png_set_add_alpha(png, 0xFF, PNG_FILLER_AFTER);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, reader.info);
  for (int pass = 0; pass < passes; ++pass) {
    for (std::int64_t row = 0; row < image.picture.height; ++row)
      png_read_row(png, &image.picture.pixels[image.picture.offset_of(row)], nullptr);
  }
  png_read_end(png, reader.info);
  png_uint_32 size = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(png, reader.info, &size, &exif) != 0)
    image.exif.assign(reinterpret_cast<const char*>(exif), size);
  return image;
}

/// The decoder of animations takes still images too.
StoredImage decode_webp(const Encoded& file) {
  int width = 0;
  int height = 0;
  if (WebPGetInfo(file.data(), file.bytes.size(), &width, &height) == 0) file.refuse("its header is wrong");
  StoredImage image{file.blank(width, height)};
  const WebPData whole{file.data(), file.bytes.size()};
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&whole, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas{};
  std::uint8_t* frame = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0 ||
      !std::cmp_equal(canvas.canvas_width, width) || !std::cmp_equal(canvas.canvas_height, height) ||
      WebPAnimDecoderGetNext(decoder.get(), &frame, &time) == 0)
    file.refuse("its WebP data cannot be decoded");
  std::copy_n(frame, image.picture.pixels.size(), image.picture.pixels.begin());
  WebPChunkIterator chunk{};
  if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &chunk) != 0)
    image.exif.assign(reinterpret_cast<const char*>(chunk.chunk.bytes), chunk.chunk.size);
  WebPDemuxReleaseChunkIterator(&chunk);
  return image;
}

/// stb takes zeros for what a file lacks, so it reads through callbacks, which notice that.
StoredImage decode_bmp_or_gif(Encoded& file) {
  int width = 0;
  int height = 0;
  if (stbi_info_from_memory(file.data(), static_cast<int>(file.bytes.size()), &width, &height, nullptr) == 0)
    file.refuse("its header is wrong, or of a kind that dstrain does not read");
  StoredImage image{file.blank(width, std::abs(std::int64_t{height}))};  // A BMP's may be negative.
  const stbi_io_callbacks callbacks{
      .read =
          [](void* user, char* out, int size) {
            auto* source = static_cast<Encoded*>(user);
            const auto count = static_cast<int>(source->read(out, size));
            source->was_read_past_end |= count == 0;
            return count;
          },
      .skip = [](void* user, int size) { static_cast<Encoded*>(user)->position += size; },
      .eof = [](void* user) { return static_cast<Encoded*>(user)->was_read_past_end ? 1 : 0; }};
  const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(
      stbi_load_from_callbacks(&callbacks, &file, &width, &height, nullptr, STBI_rgb_alpha), stbi_image_free);
  if (file.was_read_past_end) file.refuse(kEndsEarly);
  if (!pixels) file.refuse("it cannot be decoded");
  DS_ASSERT(width == image.picture.width && height == image.picture.height);
  std::copy_n(pixels.get(), image.picture.pixels.size(), image.picture.pixels.begin());
  return image;
}

}  // namespace

StoredImage decode_image(std::string_view bytes, const std::string& name) {
  Encoded file{bytes, name};
  if (bytes.empty()) file.refuse("it is empty");
  if (bytes.starts_with("\xFF\xD8")) return decode_jpeg(file);
  if (bytes.starts_with("\x89PNG")) return decode_png(file);
  if (bytes.starts_with("RIFF")) return decode_webp(file);
  if (bytes.starts_with("BM") || bytes.starts_with("GIF8")) return decode_bmp_or_gif(file);
  throw InputError(
      "{} is not a PNG or JPEG image, nor WebP, BMP or GIF. Convert it, as `mogrify -format png` does, or "
      "remove it",
      name);
}

}  // namespace dstrain::data
