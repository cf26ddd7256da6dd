#include "checkpoint/reader.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "checkpoint/pretrained.h"

namespace dstrain::checkpoint {
namespace {

void check_shape(const SafetensorsReader& part, const std::string& key, const Shape& expected) {
  if (const Shape& shape = part.float_tensor(key).shape; shape != expected) {
    throw InputError("{}: tensor '{}' has shape {}, where {} is needed", part.path().string(), key,
                     format_shape(shape), format_shape(expected));
  }
}

}  // namespace

bool is_checkpoint(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(folder / kManifestFile, absent) && !fs::exists(folder / kWeightsFile, absent) &&
         !fs::exists(folder / kShardIndexFile, absent);
}

Reader::Reader(fs::path folder) : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {
  for (const SavedTensor& tensor : manifest_.tensors)
    tensor_index_.emplace(tensor.name, tensor_index_.size());
}

const SavedTensor* Reader::find(std::string_view tensor) const {
  const auto found = tensor_index_.find(tensor);
  return found == tensor_index_.end() ? nullptr : &manifest_.tensors[found->second];
}

std::vector<std::string> Reader::small_files() const {
  std::vector<std::string> names;
  for (const auto& [name, sum] : manifest_.files) {
    if (!name.ends_with(".safetensors")) names.push_back(name);
  }
  return names;
}

std::vector<std::string> Reader::model_files() const {
  std::vector<std::string> names = small_files();
  std::erase(names, kRunConfigFile);
  return names;
}

// At the layout that wrote it, a rank checks the part that it is about to read, and so finds it cached.
void Reader::verify(std::int64_t index, std::int64_t count) const {
  if (index == 0) verify_small_files();
  for (std::int64_t part = index; part < manifest_.ranks; part += count) {
    verify_file(part_file(part));
    verify_slices(part);
  }
}

void Reader::verify_small_files() const {
  for (const std::string& name : small_files()) verify_file(name);
}

void Reader::verify_file(const std::string& name) const {
  const fs::path path = folder_ / name;
  const FileSum& written = manifest_.files.at(name);
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(path, error);
  if (error) throw InputError("cannot read {}: {}", path.string(), error.message());
  if (std::cmp_not_equal(bytes, written.bytes))
    throw InputError("{} has {} bytes, but {} were written", path.string(), bytes, written.bytes);
  if (sum_of_file(path) != written)
    throw InputError("{} does not have the checksum that it was written with", path.string());
}

void Reader::verify_slices(std::int64_t part) const {
  const SafetensorsReader& file = open_part(part);
  for (const SavedTensor& tensor : manifest_.tensors) {
    const std::optional<Slice> slice = tensor.slice_in(part);
    if (!slice) continue;
    check_shape(file, tensor.name, tensor.shape_of(*slice));
    if (!tensor.has_moments) continue;
    for (const std::string& moment : manifest_.moments)
      check_shape(file, key_of(moment, tensor.name), tensor.shape_of(*slice));
  }
}

const SafetensorsReader& Reader::open_part(std::int64_t part) const {
  return parts_.try_emplace(part, folder_ / part_file(part)).first->second;
}

void Reader::read(std::string_view moment, std::string_view tensor, std::int64_t first_element,
                  std::span<float> values, std::int64_t worker) const {
  const SavedTensor* saved = find(tensor);
  DS_ASSERT(saved != nullptr && first_element + std::ssize(values) <= element_count(saved->shape));
  const std::string key = key_of(moment, tensor, worker);
  while (!values.empty()) {
    const Slice slice = saved->slice_with(first_element);
    const std::int64_t count = std::min(std::ssize(values), slice.first + slice.count - first_element);
    const SafetensorsReader& file =
        open_part(slice.part + worker * manifest_.ranks / manifest_.worker_count());
    check_shape(file, key, saved->shape_of(slice));
    file.read(key, first_element - slice.first, values.first(count));
    first_element += count;
    values = values.subspan(count);
  }
}

bool Reader::has_extra(std::int64_t part, const std::string& key, std::int64_t count) const {
  const SafetensorsReader& file = open_part(part);
  if (!file.tensors().contains(key)) return false;
  check_shape(file, key, {count});
  return true;
}

}  // namespace dstrain::checkpoint
