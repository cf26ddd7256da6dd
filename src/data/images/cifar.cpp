#include "data/images/cifar.h"

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/shipped.h"
#include "base/units.h"
#include "data/images/cifar10_classes.h"
#include "data/images/image_file.h"

namespace dstrain::data {
namespace {

/// A record is its labels, of which the last is the class, and then the pixels.
struct Edition {
  std::string_view name;
  std::size_t label_bytes;
  unsigned classes;

  [[nodiscard]] constexpr std::size_t record_bytes() const { return label_bytes + Images::kBytes; }
  [[nodiscard]] std::uint8_t label_of(std::string_view bytes, std::size_t record) const {
    return bytes[record * record_bytes() + label_bytes - 1];
  }
  /// The first record whose label is no class.
  [[nodiscard]] std::optional<std::size_t> find_bad_label(std::string_view bytes) const {
    for (std::size_t record = 0; record * record_bytes() + label_bytes <= bytes.size(); ++record) {
      if (label_of(bytes, record) >= classes) return record;
    }
    return std::nullopt;
  }
  [[nodiscard]] bool fits(std::string_view bytes) const {
    return bytes.size() % record_bytes() == 0 && !find_bad_label(bytes);
  }
};

constexpr Edition kCifar10{"CIFAR-10", 1, 10};
constexpr Edition kCifar100{"CIFAR-100", 2, 100};
constexpr std::string_view kCifar10Folder = "cifar-10-batches-bin";
constexpr std::string_view kCifar100Folder = "cifar-100-binary";

/// Their numbers, if there is no file with their names.
std::vector<std::string> cifar100_classes(const fs::path& folder) {
  constexpr std::string_view kFile = "fine_label_names.txt";
  std::vector<std::string> names;
  if (!folder_has(folder, kFile)) {
    for (unsigned label = 0; label < kCifar100.classes; ++label) names.push_back(std::to_string(label));
    return names;
  }
  std::istringstream lines(read_text_file(folder / kFile, 1 << 20));
  for (std::string line; std::getline(lines >> std::ws, line);)
    names.push_back(line.substr(0, line.find_last_not_of(" \t\r") + 1));
  if (names.size() != kCifar100.classes || std::set(names.begin(), names.end()).size() != names.size())
    throw InputError("{} must have 100 different names, one on each line", (folder / kFile).string());
  return names;
}

std::string how_to_fetch(const Edition& edition = kCifar10) {
  return fmt::format("`{} cifar{}` fetches {}'s binary edition", shipped("scripts/download"), edition.classes,
                     edition.name);
}

std::string about_pickles(const fs::path& path, const Edition& edition) {
  return fmt::format("{} is CIFAR's Python edition, whose pickles dstrain does not read; {}", path.string(),
                     how_to_fetch(edition));
}

bool has_plain_or_gzipped(const fs::path& folder, const std::string& name) {
  return folder_has(folder, name) || folder_has(folder, name + ".gz");
}

bool has_cifar10_files(const fs::path& folder) {
  return has_plain_or_gzipped(folder, "data_batch_1.bin") || has_plain_or_gzipped(folder, "test_batch.bin");
}

bool has_cifar100_files(const fs::path& folder) {
  return has_plain_or_gzipped(folder, "train.bin") || has_plain_or_gzipped(folder, "test.bin");
}

std::string name_without_gz(const fs::path& file) {
  return file.extension() == ".gz" ? file.stem() : file.filename();
}

bool is_batch_of(const fs::path& file, Split split) {
  const std::string name = name_without_gz(file);
  if (name == (split == Split::kTrain ? "train.bin" : "test.bin"))
    return !has_cifar10_files(file.parent_path()) && !folder_has(file.parent_path(), kCifar10Folder);
  return split == Split::kTrain ? name.starts_with("data_batch_") && name.ends_with(".bin")
                                : name == "test_batch.bin";
}

/// Says what a folder without batches holds instead.
std::string describe_lack_of_batches(const fs::path& folder, Split split) {
  if (folder_has(folder, "cifar-10-batches-py") || folder_has(folder, "data_batch_1"))
    return about_pickles(folder, kCifar10);
  if (folder_has(folder, "cifar-100-python")) return about_pickles(folder, kCifar100);
  std::string advice = fmt::format("put each class's images in a subfolder, or {}", how_to_fetch());
  for (const std::string_view archive : {"cifar-10-binary.tar.gz", "cifar-100-binary.tar.gz"}) {
    if (folder_has(folder, archive)) advice = fmt::format("unpack its {} with `tar xf`", archive);
  }
  return fmt::format("{}: the folder {} has no {}, and no image; {}", key_of(split), folder.string(),
                     split == Split::kTrain ? "data_batch_*.bin or train.bin" : "test_batch.bin or test.bin",
                     advice);
}

/// Whether it is a folder that an official archive unpacks into, unless its files have been copied out of it.
bool is_unpacked_archive(const fs::path& folder) {
  const fs::path parent = folder.parent_path();
  if (folder.filename() == kCifar10Folder) return !has_plain_or_gzipped(parent, "data_batch_1.bin");
  return folder.filename() == kCifar100Folder && !has_plain_or_gzipped(parent, "train.bin") &&
         !has_cifar10_files(parent) && !folder_has(parent, kCifar10Folder);
}

/// The format has no header, so other formats are considered only for a file that fits neither edition.
/// Throws InputError for that.
const Edition& edition_of(const fs::path& path, std::string_view bytes) {
  const std::string name = name_without_gz(path);
  const Edition& meant = name == "train.bin" || name == "test.bin" ? kCifar100 : kCifar10;
  if (bytes.empty()) throw InputError("{} is empty; {}", path.string(), how_to_fetch(meant));
  for (const Edition* edition : {&kCifar10, &kCifar100}) {
    if (edition->fits(bytes)) return *edition;
  }

  refuse_unread_format(path, "a folder of class folders, or CIFAR's binary format", how_to_fetch());
  if (has_image_extension(path))
    throw InputError("{} is one image. Name a folder that has a subfolder for each class", path.string());
  if (bytes.starts_with('\x80') && bytes.ends_with('.')) throw InputError("{}", about_pickles(path, meant));
  const std::optional<std::size_t> bad = meant.find_bad_label(bytes);
  const std::size_t size = meant.record_bytes();
  if (bad && bytes.size() % size == 0) {
    throw InputError("{}: record {} (at byte {}) has the label {}, and {}'s labels run from 0 to {}",
                     path.string(), *bad + 1, *bad * size, meant.label_of(bytes, *bad), meant.name,
                     meant.classes - 1);
  }
  throw InputError("{} is {}: its {} bytes end {} bytes into record {}, and a record has {}; {}",
                   path.string(), bad ? fmt::format("not a {} file", meant.name) : "truncated",
                   format_count(std::ssize(bytes)), bytes.size() % size, bytes.size() / size + 1, size,
                   how_to_fetch(meant));
}

void append_file(const fs::path& path, std::int64_t most, Images& images) {
  const std::string bytes = read_file(path, kMaxLoadedBytes);
  const Edition& edition = edition_of(path, bytes);
  if (images.sources.empty())
    images.class_names = &edition == &kCifar10 ? cifar10_classes() : cifar100_classes(path.parent_path());
  if (images.class_names.size() != edition.classes) {
    throw InputError("{} is {}, and {} is not. Name the files of only one", path.string(), edition.name,
                     images.sources.front().name);
  }
  const std::int64_t count = std::min(most, static_cast<std::int64_t>(bytes.size() / edition.record_bytes()));
  for (std::int64_t i = 0; i < count; ++i) {
    const auto* pixels =
        reinterpret_cast<const std::uint8_t*>(&bytes[i * edition.record_bytes() + edition.label_bytes]);
    images.labels.push_back(edition.label_of(bytes, i));
    images.pixels.insert(images.pixels.end(), pixels, pixels + Images::kBytes);
  }
  images.sources.push_back({path.string(), count});
}

/// Generates striped images, the same on every machine. Neither a shift nor a mirror changes their class.
Images synthetic_images(Split split, std::int64_t most) {
  constexpr std::array<std::array<int, 3>, kCifar10.classes / 2> kColours{
      {{120, 0, 0}, {0, 120, 0}, {0, 0, 120}, {120, 120, 0}, {0, 120, 120}}};
  const std::int64_t count = std::min<std::int64_t>(most, split == Split::kTrain ? 2000 : 200);
  std::mt19937 random(static_cast<unsigned>(split));  // NOLINT(bugprone-random-generator-seed)
  Images images{.sources = {{"synthetic", count}}, .class_names = cifar10_classes()};
  for (std::int64_t image = 0; image < count; ++image) {
    const auto label = static_cast<std::uint8_t>(image % kCifar10.classes);
    const auto stripe = static_cast<int>(2 + random() % 4);
    images.labels.push_back(label);
    for (const int colour : kColours[label / 2]) {
      for (int pixel = 0; pixel < Images::kSide * Images::kSide; ++pixel) {
        const int across = label % 2 == 0 ? pixel / Images::kSide : pixel % Images::kSide;
        images.pixels.push_back(static_cast<std::uint8_t>(across / stripe % 2 * colour + random() % 128));
      }
    }
  }
  return images;
}

}  // namespace

std::string Images::name_of(std::int64_t index) const {
  auto source = sources.begin();
  for (; index >= source->count; ++source) index -= source->count;
  return fmt::format("{} record {}", fs::path(source->name).filename().string(), index + 1);
}

std::uint64_t Images::fingerprint() const {
  return hash_bytes(std::as_bytes(std::span(pixels)), hash_bytes(std::as_bytes(std::span(labels))));
}

const DataFormat kCifarFormat{
    .is_data = is_batch_of,
    .enters = is_unpacked_archive,
    .advice_for_missing =
        [](const fs::path& /*path*/, Split /*split*/) {
          return fmt::format("name a folder of class folders, or {} into data/cifar10", how_to_fetch());
        },
    .describe_lack = describe_lack_of_batches};

bool holds_cifar(const fs::path& source) {
  return has_cifar10_files(source) || has_cifar100_files(source) || folder_has(source, kCifar10Folder) ||
         folder_has(source, kCifar100Folder);
}

Images read_cifar(std::span<const DataFile> files, Split split, std::optional<std::int64_t> max_images) {
  const std::int64_t most = max_images.value_or(kNoLimit);
  if (files.empty()) return synthetic_images(split, most);
  Images images;
  for (const DataFile& file : files) {
    if (images.size() < most) append_file(file.path, most - images.size(), images);
  }
  return images;
}

}  // namespace dstrain::data
