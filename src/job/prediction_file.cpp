#include "job/prediction_file.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"
#include "checkpoint/inventory.h"

namespace dstrain::job {
namespace {

fs::path target_of(const fs::path& output, const fs::path& input) {
  std::error_code absent;
  if (!output.has_filename() || (fs::exists(output, absent) && !fs::is_regular_file(output, absent)))
    throw InputError(
        "--output is \"{}\", which is not a plain file. Name one, or leave it out to print the lines",
        output.string());
  if (fs::equivalent(output, input, absent))
    throw InputError("--output is {}, which is the input. Name another file", output.string());
  return fs::weakly_canonical(fs::absolute(output));
}

bool is_as_recorded(const fs::path& file, const fs::path& record) {
  try {
    return checkpoint::is_as_written(file, checkpoint::FileSum::read(JsonNode::read(record, "")));
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

PredictionFile::PredictionFile(const fs::path& path, const fs::path& input, bool overwrite)
    : name_(path), target_(target_of(path, input)), overwrite_(overwrite), file_(target_) {
  refuse_users_file();
}

fs::path PredictionFile::record() const {
  return user_cache_folder() / "dstrain/predictions" / checkpoint::format_hash(hash_text(target_.string()));
}

void PredictionFile::refuse_users_file() const {
  if (overwrite_ || !fs::exists(target_) || fs::is_empty(target_) || is_as_recorded(target_, record()))
    return;
  throw InputError(
      "{} is there already, and is not as `dstrain predict` wrote it. Name another --output, or add "
      "--overwrite",
      name_.string());
}

void PredictionFile::write(std::string_view lines) {
  file_.write(lines);
  checksum_.add(std::as_bytes(std::span(lines)));
}

void PredictionFile::commit() {
  refuse_users_file();  // It may have been written meanwhile.
  file_.commit();
  try {
    write_file_atomically(record(), checksum_.sum().to_json().dump());
  } catch (const SystemError&) {
    return;  // Without a cache, replacing the file takes --overwrite.
  }
}

}  // namespace dstrain::job
