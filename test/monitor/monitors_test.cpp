#include "monitor/monitors.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>

#include "monitor/cards.h"
#include "monitor/flops_profiler.h"
#include "monitor/metrics_file.h"
#include "support/support.h"

namespace dstrain::monitor {
namespace {

std::string text_of(const fs::path& file) { return read_file(file, 1 << 20); }

StepRecord step(std::int64_t number, float loss) {
  return {.step = number, .loss = loss, .samples = 8 * number};
}

/// Runs whose CSV files are all meant for one folder.
struct Runs {
  test::ScratchFolder scratch;
  fs::path logs = scratch.path() / "logs";

  [[nodiscard]] Monitors launch(const fs::path& run, const std::string& metrics = "") const {
    config::Config config;
    config.train.output_dir = scratch.path() / run;
    config.monitors.csv = logs;
    return {config, scratch.write(run / "metrics.jsonl", metrics)};
  }

  [[nodiscard]] std::string losses(const fs::path& folder = "") const {
    return text_of(logs / folder / "Train_Samples_train_loss.csv");
  }
};

TEST_CASE_FIXTURE(Runs, "a launch drops the steps that it runs again, and fills in those that are missing") {
  Monitors first = launch("a");
  for (int number = 1; number <= 3; ++number) first.record(step(number, 9));
  first.record(3, {1, {{"f1", 50}}});
  const std::string kept = to_json(step(1, 0.5)) + "\n" + to_json(step(2, INFINITY)) + "\n";
  launch("a", kept).record(step(3, 0.25));
  CHECK(losses() == "step,train_loss\n8,0.5\n16,nan\n24,0.25\n");
  CHECK_FALSE(fs::exists(logs / "Eval_Samples_f1.csv"));

  fs::remove_all(logs);
  launch("a", kept + to_json(2, {1, {{"f1", 60}}}) + "\n").record(2, {1, {{"f1", 60}}});
  CHECK(losses() == "step,train_loss\n8,0.5\n16,nan\n");
  CHECK(text_of(logs / "Eval_Samples_f1.csv") == "step,f1\n16,60\n");
}

TEST_CASE_FIXTURE(Runs, "a file that the user has added or edited is not replaced") {
  Monitors first = launch("a");
  first.record(step(1, 1));
  first.close();
  scratch.write("logs/Train_Samples_lr_annotated.csv", "added");
  scratch.write("logs/Train_Samples_train_loss.csv", "edited");
  launch("a").record(step(1, 2));
  CHECK(losses() == "step,train_loss\n8,2\n");
  CHECK(text_of(logs / "Train_Samples_lr_annotated.csv") == "added");
  CHECK(text_of(logs / "Train_Samples_train_loss.csv.~1~") == "edited");
  CHECK_FALSE(fs::exists(logs / "Train_Samples_lr.csv.~1~"));
}

TEST_CASE("a resume cuts the metrics after its step, whatever damage follows") {
  const test::ScratchFolder scratch;
  const std::string first = to_json(step(1, 1)) + "\n";
  const std::string evaluated = first + to_json(1, {1, {{"f1", 60}}}) + "\n";
  const fs::path file = scratch.write(
      "metrics.jsonl", evaluated + std::string(100'000, '[') + "\n" + to_json(step(2, 1)) + "\n{\"step\":1");
  CHECK(truncate_metrics(file, 1, /*keeps_evaluation=*/true));
  CHECK(text_of(file) == evaluated);
  CHECK_FALSE(truncate_metrics(file, 1, /*keeps_evaluation=*/false));
  CHECK(text_of(file) == first);
}

TEST_CASE("no step's line is too long to be read back") {
  StepRecord record = step(1, 1);
  record.sample_numbers.assign(200'000, 1'000'000);
  CHECK(std::ssize(to_json(record)) < kLongestMetricsLine);
}

TEST_CASE_FIXTURE(Runs, "no run takes the files of another") {
  launch("a").record(step(1, 1));
  launch("b").record(step(1, 2));
  launch("other/b").record(step(1, 3));
  fs::copy(scratch.path() / "a", scratch.path() / "copy");
  launch("copy").record(step(1, 4));
  fs::remove_all(scratch.path() / "a");
  launch("a").record(step(1, 5));
  launch("other/b").record(step(1, 6));
  for (const auto& [folder, loss] : {std::pair{"", 1}, {"b", 2}, {"copy", 4}, {"a", 5}, {"b-2", 6}})
    CHECK(losses(folder) == fmt::format("step,train_loss\n8,{}\n", loss));
}

TEST_CASE_FIXTURE(Runs, "a run that is moved together with its monitor's folder keeps it") {
  logs = scratch.path() / "a" / "logs";
  launch("a").record(step(1, 1));
  fs::rename(scratch.path() / "a", scratch.path() / "b");
  logs = scratch.path() / "b" / "logs";
  launch("b").record(step(1, 2));
  CHECK(losses() == "step,train_loss\n8,2\n");
}

TEST_CASE_FIXTURE(Runs, "a name in metrics.jsonl becomes no formula and no path") {
  const Monitors monitors = launch("a", to_json(1, {1, {{"=1+2,\"\n/../x", 7}}}) + "\n");
  CHECK(text_of(logs / "Eval_Samples__1_2_______x.csv") == "step,_1_2_______x\n0,7\n");
}

TEST_CASE_FIXTURE(Runs, "a monitor whose disk fills up is given up, and the next launch makes it whole") {
  Monitors monitors = launch("a");
  monitors.record(step(1, 1));
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{.rlim_cur = 0, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  monitors.record(step(2, 2));
  setrlimit(RLIMIT_FSIZE, &usual);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  monitors.record(step(3, 3));
  CHECK(losses() == "step,train_loss\n8,1\n");
  launch("a", to_json(step(1, 1)) + "\n" + to_json(step(2, 2)) + "\n").record(step(3, 3));
  CHECK(losses() == "step,train_loss\n8,1\n16,2\n24,3\n");
}

TEST_CASE(
    "a GPU's peak is not taken for that of one with a like name, a slice of it, or a type that it lacks") {
  CHECK(peak_flops("NVIDIA A100-SXM4-40GB", DType::kFloat16) == 312e12);
  CHECK(peak_flops("NVIDIA A100 80GB PCIe", DType::kFloat32) == 19.5e12);
  CHECK(peak_flops("NVIDIA A10", DType::kBFloat16) == 125e12);
  CHECK(peak_flops("NVIDIA L4", DType::kBFloat16) == 121e12);
  for (const char* name :
       {"CPU", "NVIDIA A10G", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"})
    CHECK_FALSE(peak_flops(name, DType::kFloat16));
  CHECK_FALSE(peak_flops("Tesla T4", DType::kBFloat16));
}

TEST_CASE("the profile gives one rank's rate as a share of the peak, and keeps what the file held") {
  const test::ScratchFolder scratch;
  config::Config config{.batch = {.global = 16, .micro = 2, .accumulation = 4}};
  config.precision.parameters = DType::kBFloat16;
  config.train.steps = 13;
  config.train.output_dir = "run";
  config.monitors.flops = {.enabled = true, .output_file = scratch.write("flops.txt", "earlier\n")};
  FlopsProfiler profiler(config, "NVIDIA A100-SXM4-80GB");
  const std::vector<BlockWork> blocks = {{"layer", 1000, 39e12, 78e12}, {"head", 24, 13e12, 26e12}};
  // As after a resume. Two ranks do 156 TFLOP in each step.
  for (const auto& [number, ms] : {std::pair{11, 9000.0}, {12, 500.0}, {13, 1500.0}})
    profiler.record({.step = number, .step_ms = ms}, blocks);
  const std::string text = text_of(*config.monitors.flops.output_file);
  CHECK(text.starts_with("earlier\nflops profile of step 12 of run\n  parameters  1,024\n"));
  CHECK_CONTAINS(text, "156 TFLOP/s per rank, 50.0% of the dense bf16 peak");
  CHECK_CONTAINS(text, "78 TFLOP          75.0%");
  CHECK_CONTAINS(text, "flops of steps 12 to 13 of run: 78 TFLOP/s per rank, 25.0% of");
}

}  // namespace
}  // namespace dstrain::monitor
