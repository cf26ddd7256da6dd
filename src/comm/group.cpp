#include "comm/group.h"

#include "base/error.h"
#include "comm/collective_log.h"
#include "comm/watchdog/activity.h"

namespace dstrain::comm {
namespace {

/// A group of one, on any device. It needs no communicator to talk to itself.
class SingleRankGroup final : public Group {
 public:
  SingleRankGroup() : Group(0, 1) {}

 private:
  [[nodiscard]] std::unique_ptr<Group> split(int /*colour*/, int /*index*/, int /*size*/) override {
    return std::make_unique<SingleRankGroup>();
  }
  void run_all_to_all(Runs outgoing, Runs incoming) override {
    for (std::size_t run = 0; run < outgoing.size(); ++run) incoming[run].copy_(outgoing[run]);
  }
  void run_all_reduce(const at::Tensor& /*flat*/) override {}
  void run_reduce_scatter(const at::Tensor& flat, const at::Tensor& out) override { out.copy_(flat); }
  void run_all_gather(const at::Tensor& /*flat*/) override {}
};

}  // namespace

void Group::all_reduce(const at::Tensor& flat) {
  issue(Collective::kAllReduce, bytes_of_passes(flat, 2), [&] { run_all_reduce(flat); });
}

void Group::reduce_scatter(const at::Tensor& flat, const at::Tensor& out) {
  DS_ASSERT(out.numel() * size_ == flat.numel() && out.dtype() == flat.dtype());
  issue(Collective::kReduceScatter, bytes_of_passes(flat, 1), [&] { run_reduce_scatter(flat, out); });
}

void Group::all_gather(const at::Tensor& flat) {
  issue(Collective::kAllGather, bytes_of_passes(flat, 1), [&] { run_all_gather(flat); });
}

void Group::all_to_all(Runs outgoing, Runs incoming) {
  DS_ASSERT(outgoing.size() == incoming.size() && std::ssize(outgoing) % size_ == 0);
  std::int64_t bytes = 0;
  for (int run = 0; run < std::ssize(outgoing); ++run) {
    if (run % size_ != index_) bytes += static_cast<std::int64_t>(outgoing[run].nbytes());
  }
  issue(Collective::kAllToAll, bytes, [&] { run_all_to_all(outgoing, incoming); });
}

void Group::notify_watchdog(Collective kind) { activity::note_collective(kind); }

void Group::issue(Collective kind, std::int64_t bytes, const std::function<void()>& run) {
  bytes_sent_ += bytes;
  if (size_ > 1) notify_watchdog(kind);
  if (log_ == nullptr) return run();
  is_on_host_ ? log_->record_on_host(kind, bytes, run) : log_->record(kind, bytes, run);
}

std::unique_ptr<Group> Group::subgroup(const RankGroup& ranks) {
  if (ranks.size() == 1) return std::make_unique<SingleRankGroup>();
  return split(static_cast<int>(ranks.complement().index_of(index_)),
               static_cast<int>(ranks.index_of(index_)), static_cast<int>(ranks.size()));
}

std::int64_t Group::bytes_of_passes(const at::Tensor& flat, int passes) const {
  return passes * flat.numel() * flat.element_size() * (size_ - 1) / size_;
}

Groups::Groups(std::unique_ptr<Group> world, const config::Config& config)
    : world_(world ? std::move(world) : std::make_unique<SingleRankGroup>()), mesh_(world_->size(), config) {
  for (const RankGroup& ranks : mesh_.subgroups()) {
    if (ranks.size() < world_->size() && !subgroups_.contains(ranks))
      subgroups_[ranks] = world_->subgroup(ranks);
  }
}

Group& Groups::over(const RankGroup& ranks) const {
  return ranks.size() == world_->size() ? *world_ : *subgroups_.at(ranks);
}

std::int64_t Groups::bytes_sent() const {
  std::int64_t bytes = world_->bytes_sent();
  for (const auto& [ranks, group] : subgroups_) bytes += group->bytes_sent();
  return bytes;
}

void Groups::check_health() const {
  world_->check_health();
  for (const auto& [ranks, group] : subgroups_) group->check_health();
}

void Groups::record_in(CollectiveLog& log) const {
  world_->record_in(log);
  for (const auto& [ranks, group] : subgroups_) {
    if (group->size() > 1) group->record_in(log);
  }
}

}  // namespace dstrain::comm
