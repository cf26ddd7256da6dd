#include "checkpoint/shelf.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <functional>
#include <random>

#include "base/error.h"

namespace dstrain::checkpoint {
namespace {

constexpr std::string_view kStep = "step-";
constexpr std::string_view kDraft = "partial-step-";

std::vector<std::string> names_in(const fs::path& folder, std::error_code& error) {
  std::vector<std::string> names;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
    names.push_back(entry->path().filename());
  return names;
}

void rename_durably(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) throw SystemError("cannot rename {} to {}: {}", from.string(), to.string(), error.message());
  flush_folder(to.parent_path());
}

}  // namespace

fs::path Shelf::path_of(std::int64_t step) const { return folder_ / fmt::format("{}{}", kStep, step); }

fs::path Shelf::draft_of(std::int64_t step, std::string_view launch) const {
  return folder_ / fmt::format("{}{}-{}", kDraft, step, launch);
}

std::vector<std::int64_t> Shelf::steps() const {
  std::error_code error;
  std::vector<std::int64_t> steps;
  for (const std::string& name : names_in(folder_, error)) {
    std::int64_t step = -1;
    if (name.starts_with(kStep)) std::from_chars(name.data() + kStep.size(), name.data() + name.size(), step);
    if (step >= 0 && path_of(step).filename() == name) steps.push_back(step);
  }
  std::error_code unseen;  // A link that leads nowhere is a disk that is not mounted.
  const bool is_absent = fs::symlink_status(folder_, unseen).type() == fs::file_type::not_found;
  if (error && !is_absent) throw InputError("cannot read {}: {}", folder_.string(), error.message());
  std::ranges::sort(steps, std::greater());
  return steps;
}

void Shelf::publish(std::int64_t step, std::string_view launch) const {
  rename_durably(draft_of(step, launch), path_of(step));
  if (step > 0) std::ofstream(record_of_use()).close();  // The checkpoint is good even if this fails.
}

bool Shelf::has_been_used() const {
  std::error_code absent;
  return fs::exists(record_of_use(), absent);
}

void Shelf::forget_use() const {
  std::error_code absent;
  fs::remove(record_of_use(), absent);
}

void Shelf::set_aside(std::int64_t step, std::string_view label) const {
  const fs::path aside = folder_ / fmt::format("{}-{}{}", label, kStep, step);
  std::error_code reported_by_rename;
  fs::remove_all(aside, reported_by_rename);
  rename_durably(path_of(step), aside);
}

void Shelf::withdraw(std::int64_t step) const {
  rename_durably(path_of(step), draft_of(step, fmt::format("{:08x}", std::random_device()())));
}

// On NFS a folder cannot go while any host has one of its files open.
void Shelf::remove_drafts() const {
  std::error_code ignored;
  for (const std::string& name : names_in(folder_, ignored)) {
    if (name.starts_with(kDraft)) fs::remove_all(folder_ / name, ignored);
  }
}

std::optional<fs::path> newest_checkpoint_in(const fs::path& folder) {
  for (const Shelf& shelf : {Shelf(folder), Shelf((folder / "..").lexically_normal())}) {
    std::error_code absent;
    if (!fs::equivalent(shelf.folder(), folder / "checkpoints", absent) &&
        !fs::equivalent(shelf.folder(), folder, absent))
      continue;
    if (const std::vector<std::int64_t> steps = shelf.steps(); !steps.empty())
      return shelf.path_of(steps.front());
  }
  return std::nullopt;
}

std::vector<std::int64_t> expendable(std::span<const std::int64_t> steps, const Retention& retention) {
  const auto proven =
      std::ranges::find_if(steps, [&](std::int64_t step) { return step < retention.proven_before; });
  std::vector<std::int64_t> unwanted;
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    const bool is_recent = retention.keep_last == 0 || step - steps.begin() < retention.keep_last;
    const bool is_milestone = retention.keep_every > 0 && *step > 0 && *step % retention.keep_every == 0;
    if (!is_recent && !is_milestone && step != proven) unwanted.push_back(*step);
  }
  return unwanted;
}

}  // namespace dstrain::checkpoint
