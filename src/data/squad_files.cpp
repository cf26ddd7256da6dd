// From data.train and data.eval to the bytes of SQuAD files, and from a predictions file to its score.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/shipped.h"
#include "base/text.h"
#include "base/units.h"
#include "data/squad_reader.h"
#include "data/synthetic.h"

namespace dstrain::data {
namespace {

constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 30U;

/// What to do about `path`, which does not exist.
std::string advice_for_missing(const fs::path& path, Split split) {
  std::error_code absent;
  if (const std::string packed = path.string() + ".gz"; fs::exists(packed, absent)) {
    return fmt::format("{} does, and can be read as it is", packed);
  }
  const fs::path name = path.filename();
  const bool version_2 = name == "train-v2.0.json" || name == "dev-v2.0.json";
  const bool official = version_2 || name == "train-v1.1.json" || name == "dev-v1.1.json";
  const std::string command = shipped("scripts/download") + (version_2 ? " squad2" : " squad");
  if (!official) {
    return fmt::format("correct the path, or fetch SQuAD into data/squad with `{}` and point {} there",
                       command, key_of(split));
  }
  const fs::path folder = path.lexically_normal().parent_path();
  if (folder == "data/squad") return fmt::format("fetch it with `{}`", command);
  return fmt::format("fetch it with `{} --dir {}`", command,
                     shell_quote(folder.empty() ? "." : folder.string()));
}

std::vector<fs::path> list_folder(const fs::path& folder, Split split) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = ascii_lower(entry->path().filename().string());
    if (!name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".json.gz"))) {
      paths.push_back(entry->path());
    }
  }
  if (error) throw InputError("{}: cannot list {}: {}", key_of(split), folder.string(), error.message());
  if (paths.empty()) {
    throw InputError("{}: the folder {} has no .json or .json.gz file; name a SQuAD file", key_of(split),
                     folder.string());
  }
  std::ranges::sort(paths);

  // Whoever names the folder of the official download does not mean to train on the dev set.
  const auto is_train = [](const fs::path& path) { return path.filename().string().starts_with("train"); };
  const auto is_dev = [](const fs::path& path) { return path.filename().string().starts_with("dev"); };
  if (std::ranges::any_of(paths, is_train) && std::ranges::any_of(paths, is_dev)) {
    const bool training = split == Split::kTrain;
    std::erase_if(paths, [&](const fs::path& path) { return !(training ? is_train(path) : is_dev(path)); });
    log::info("{}: {} holds both train and dev files; reading only {}*", key_of(split), folder.string(),
              training ? "train" : "dev");
  }
  return paths;
}

}  // namespace

std::vector<SquadFile> read_squad_files(std::span<const std::string> sources, Split split) {
  if (sources.empty()) throw InputError("{} names no data; set it to a SQuAD file", key_of(split));
  std::vector<SquadFile> files;
  for (const fs::path source : sources) {
    std::error_code unreadable;  // Reading the file reports it.
    const fs::file_type type = fs::status(source, unreadable).type();
    if (type == fs::file_type::not_found) {
      throw InputError("{}: {} does not exist; {}", key_of(split), source.string(),
                       advice_for_missing(source, split));
    }
    const auto paths = type == fs::file_type::directory ? list_folder(source, split) : std::vector{source};
    for (const fs::path& path : paths) files.push_back({path, read_file(path, kMaxFileBytes)});
  }
  return files;
}

SquadScore score_predictions_file(const fs::path& path, const config::Data& options) {
  SquadCorpus corpus = is_synthetic(options.eval) ? synthetic_squad(Split::kEval, options.max_examples)
                                                  : parse_squad(read_squad_files(options.eval, Split::kEval),
                                                                Split::kEval, options.max_examples);
  std::vector<Reference> references;
  references.reserve(corpus.questions.size());
  for (SquadQuestion& question : corpus.questions) references.push_back(std::move(question.reference));

  const SquadScore score = score_predictions(references, read_predictions(path));
  if (score.missing == score.count) {
    throw InputError(
        "{} answers none of the {} questions of data.eval (the first has the id {}); set data.eval "
        "to the data that it was made for",
        path.string(), format_count(score.count), references.front().id);
  }
  if (score.missing > 0) {
    log::warn("{} lacks {} of the {} questions; they score 0", path.string(), format_count(score.missing),
              format_count(score.count));
  }
  return score;
}

}  // namespace dstrain::data
