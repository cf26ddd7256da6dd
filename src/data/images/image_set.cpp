#include "data/images/image_set.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/hash.h"
#include "base/units.h"
#include "data/images/image_file.h"
#include "data/parallel.h"
#include "data/progress_meter.h"
#include "data/splits/hold_out.h"
#include "data/splits/splits.h"

namespace dstrain::data {
namespace {

/// Raise it whenever a file would give other pixels.
constexpr int kImageReaderVersion = 1;

enum ImageTable : std::uint8_t { kPixelTable, kHashTable };

/// Mending files one at a time, with a wait before each, is tedious, so up to this many are named at once.
constexpr std::size_t kMostBadImages = 20;

[[noreturn]] void refuse_images(std::vector<std::string> faults, bool has_read_all) {
  if (faults.size() == 1) throw InputError("{}", faults.front());
  const bool are_all = has_read_all && faults.size() <= kMostBadImages;
  faults.resize(std::min(faults.size(), kMostBadImages));
  throw InputError("{}{} images cannot be used:\n  {}", are_all ? "" : "at least ", faults.size(),
                   fmt::join(faults, "\n  "));
}

}  // namespace

ImageSet::ImageSet(Split source, const Resize& resize, std::span<const std::string> known_classes,
                   const config::Config& config, const CacheRequest& request)
    : resize_(resize) {
  const std::vector<std::string>& sources = source == Split::kTrain ? config.data.train : config.data.eval;
  const std::int64_t most = examples_to_read(config.data);
  if (std::ranges::none_of(sources, holds_cifar))
    folders_ = list_class_folders(sources, source, known_classes);
  std::vector<DataFile> cifar_files;
  if (folders_) {
    folders_->files.resize(std::min(std::ssize(folders_->files), most));
    classes_ = folders_->classes;
    labels_.assign(folders_->labels.begin(), folders_->labels.begin() + std::ssize(folders_->files));
  } else {
    cifar_files = list_files(source, kCifarFormat, config);
    cifar_ = read_cifar(cifar_files, source, most);
    for (const std::string& name : cifar_.class_names) classes_.push_back({name, origin()});
    labels_.assign(cifar_.labels.begin(), cifar_.labels.end());
    if (resize.stored_side() == Images::kSide) return;
  }

  const std::string settings =
      fmt::format("{} {} images, {} {} {} {}", kImageReaderVersion, size(), static_cast<int>(resize.rule),
                  resize.side, resize.stored_side(), static_cast<int>(resize.filter));
  cache_.emplace(CacheInputs{"images", source, folders_ ? folders_->files : cifar_files, settings},
                 config.data, request, [&](CacheWriter& writer) { write_cache(writer, source); });
  hashes_ = cache_->read_all<std::uint64_t>(kHashTable);
  cifar_.pixels = std::vector<std::uint8_t>();
}

Picture ImageSet::picture_of(std::int64_t image) const {
  if (folders_) return read_image(folders_->files[image].path);
  constexpr int kPixels = Images::kSide * Images::kSide;
  Picture picture{Images::kSide, Images::kSide};
  picture.pixels.resize(picture.offset_of(Images::kSide));
  for (int at = 0; at < Images::kBytes; ++at)
    picture.pixels[at % kPixels * Picture::kChannels + at / kPixels] =
        cifar_.pixels[image * Images::kBytes + at];
  return picture;
}

void ImageSet::write_cache(CacheWriter& writer, Split source) const {
  const std::int64_t bytes = resize_.stored_bytes();
  const std::int64_t batch = std::int64_t{16} * usable_core_count();
  ProgressMeter meter(fmt::format("decoding {} into {}", key_of(source), format_bytes(size() * bytes)));
  std::vector<std::uint64_t> hashes(size());
  std::vector<std::uint8_t> pixels;
  std::vector<std::string> faults;
  std::int64_t first = 0;
  for (; first < size() && faults.size() < kMostBadImages; first += batch) {
    std::vector<std::string> found(std::min(batch, size() - first));
    pixels.resize(found.size() * bytes);
    const auto decode = [&](std::size_t i) {
      const std::span planes = std::span(pixels).subspan(i * bytes, bytes);
      try {
        resize_image(picture_of(first + static_cast<std::int64_t>(i)), resize_, planes);
      } catch (const InputError& error) {
        found[i] = error.what();
      }
      hashes[first + i] = hash_bytes(std::as_bytes(planes));
    };
    parallel_for(found.size(), decode, /*grain=*/1);
    std::ranges::remove_copy(found, std::back_inserter(faults), "");
    if (faults.empty()) writer.append(pixels);
    meter.show(static_cast<double>(first + batch) / static_cast<double>(size()));
  }
  if (!faults.empty()) refuse_images(faults, /*has_read_all=*/first >= size());
  writer.end_table();
  writer.write_tables(hashes);
}

std::uint64_t ImageSet::hash_of(std::int64_t image) const {
  if (cache_) return hashes_[image];
  return hash_bytes(std::as_bytes(std::span(cifar_.pixels).subspan(image * Images::kBytes, Images::kBytes)));
}

std::string ImageSet::name_of(std::int64_t image) const {
  return folders_ ? folders_->files[image].path.string() : cifar_.name_of(image);
}

std::string ImageSet::origin() const {
  if (folders_) return first_of(folders_->folders);
  std::vector<fs::path> files(cifar_.sources.size());
  std::ranges::transform(cifar_.sources, files.begin(), &Images::Source::name);
  return first_of(files);
}

void ImageSet::read(std::int64_t image, std::span<std::uint8_t> planes) const {
  const std::int64_t offset = image * resize_.stored_bytes();
  if (cache_) return cache_->read_bytes(kPixelTable, offset, std::as_writable_bytes(planes));
  std::copy_n(&cifar_.pixels[offset], planes.size(), planes.begin());
}

void ImageSet::prefetch(std::int64_t image) const {
  if (cache_) cache_->prefetch(kPixelTable, image * resize_.stored_bytes(), resize_.stored_bytes());
}

}  // namespace dstrain::data
