#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/cache/split_cache.h"
#include "data/images/cifar.h"
#include "data/images/class_folders.h"
#include "data/images/resize.h"

namespace dstrain::data {

/// The labelled images that data.train or data.eval names, each as the square that `resize` stores. They are
/// decoded once, into the cache, and read from there, so they may be larger than memory. Only CIFAR's, at
/// their own size, stay in memory instead.
class ImageSet {
 public:
  /// `known_classes` are those of data.labels. Throws InputError.
  ImageSet(Split source, const Resize& resize, std::span<const std::string> known_classes,
           const config::Config& config, const CacheRequest& request);

  [[nodiscard]] std::int64_t size() const { return std::ssize(labels_); }
  /// Of a set in CIFAR's format, also those that no image has.
  [[nodiscard]] const std::vector<ImageClass>& classes() const { return classes_; }
  /// Into `classes`.
  [[nodiscard]] std::int32_t label_of(std::int64_t image) const { return labels_[image]; }
  /// A hash of the stored square.
  [[nodiscard]] std::uint64_t hash_of(std::int64_t image) const;
  [[nodiscard]] std::string name_of(std::int64_t image) const;
  /// Such as "photos/train and 1 more".
  [[nodiscard]] std::string origin() const;

  [[nodiscard]] bool is_cifar() const { return !folders_; }
  /// Null if the images are in the cache.
  [[nodiscard]] const Images* in_memory() const { return cache_ ? nullptr : &cifar_; }
  [[nodiscard]] CacheStatus cache_status() const { return cache_ ? cache_->status() : CacheStatus(); }

  /// Threads may call it at once. Throws InputError if the cache has been damaged.
  void read(std::int64_t image, std::span<std::uint8_t> planes) const;
  /// Has the system start reading the image from the disk, and does not wait.
  void prefetch(std::int64_t image) const;

 private:
  [[nodiscard]] Picture picture_of(std::int64_t image) const;
  void write_cache(CacheWriter& writer, Split source) const;

  Resize resize_;
  std::optional<ClassFolders> folders_;
  Images cifar_;
  std::vector<ImageClass> classes_;
  std::vector<std::int32_t> labels_;
  std::optional<SplitCache> cache_;
  std::vector<std::uint64_t> hashes_;  ///< Of the cache's images.
};

}  // namespace dstrain::data
