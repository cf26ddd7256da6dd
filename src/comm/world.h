#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

namespace dstrain::comm {

/// An error that all ranks throw alike, so that none is left waiting and they may clean up together.
class AgreedError : public Error {
 public:
  using Error::Error;
};

/// The ranks of the job, and the small messages that the hosts exchange to set it up and to end it. A process
/// that no launcher started is a world of one and does not start MPI at all. Unless noted, every rank must
/// make each call.
class World {
 public:
  /// A command that `needs_all_ranks` starts MPI under any launcher. Others only share their work or their
  /// output, and run alone where starting MPI might fail.
  explicit World(bool needs_all_ranks = true);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  /// A world of this rank alone, for work that it does while the others wait.
  static World alone() { return World(Alone{}); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// The rank that speaks and writes for the job.
  [[nodiscard]] bool leads() const { return rank_ == 0; }
  [[nodiscard]] const std::string& host() const { return host_; }

  /// From now on, a rank that sends no heartbeat for this long ends the job. Not collective.
  void limit_silence(double timeout_s) const;
  /// The same, and so does this long a time in which no rank makes progress. That has no limit in set-up,
  /// because ranks then wait for the leader to tokenise, which may take any time. Not collective.
  void limit_waits(double timeout_s) const;
  /// Back to set-up's rule. Not collective.
  void unlimit_waits() const;
  /// Says which step this rank is starting, for the message if the job stalls. Not collective.
  void note_step(std::int64_t step) const;

  [[nodiscard]] std::vector<std::string> all_gather(const std::string& bytes) const;
  /// The leader's `bytes`.
  [[nodiscard]] std::string broadcast(std::string bytes) const;

  /// Between two ranks, which must make the matching calls in the same order.
  void send(int to, std::span<const std::byte> bytes) const;
  [[nodiscard]] std::string receive(int from) const;

  /// Runs `action`. If it throws on any rank, all ranks throw the error of the first that did, as an
  /// AgreedError.
  void together(const std::function<void()>& action) const;
  /// `together`, with the action on the leader alone.
  void on_leader(const std::function<void()>& action) const;

  /// Whether all ranks make this call within a few seconds, and with the same `point`. It is for ranks that
  /// have failed, and do not know whether the others have. If it is false, the job must end by `fail`.
  [[nodiscard]] bool all_failed_at(std::int64_t point) const;
  /// Ends the whole job. Any number of ranks may call it, at any time, and one of them prints its error.
  [[noreturn]] void fail(const Error& error) const;

 private:
  struct Communicators;
  struct Alone {};

  explicit World(Alone /*tag*/);

  [[nodiscard]] bool wins_right_to_report() const;

  std::unique_ptr<Communicators> communicators_;  ///< Null without a launcher.
  int rank_ = 0;
  int size_ = 1;
  bool is_whole_job_ = false;  ///< Unlike `alone`, whose steps the watchdog must not see.
  std::string host_;
};

/// The exception being handled, as a message for the user: LibTorch's come without their stack trace.
Error current_error();

}  // namespace dstrain::comm
