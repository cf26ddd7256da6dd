#include "plan/report.h"

#include <algorithm>
#include <array>

#include "base/units.h"
#include "plan/advice.h"
#include "plan/forecast_report.h"
#include "plan/output.h"

namespace dstrain::plan {
namespace {

using config::Config;
using config::Node;

std::string word_for(Fit fit) {
  constexpr std::array kWords = {"yes", "doubtful", "no"};
  return kWords.at(static_cast<std::size_t>(fit));
}

Node describe(const Config& layout, const Estimate& estimate) {
  Node node = Node::object();
  node.add_path("name", Node::of_text(name_of(layout)));
  node.add_path("stage", Node::of_whole(layout.zero.stage));
  node.add_path("offload_optimizer", Node::of_text(std::string(name_of(layout.zero.optimizer.device))));
  node.add_path("offload_param", Node::of_text(std::string(name_of(layout.zero.parameters.device))));
  node.add_path("recomputes", Node::of_flag(layout.recomputes));
  for (const auto& [key, value] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"micro_batch", layout.batch.micro},
           {"device_bytes", estimate.device()},
           {"host_bytes", estimate.host()},
           {"disk_bytes", estimate.disk()},
           {"checkpoint_bytes", estimate.checkpoint},
           {"output_bytes", estimate.output},
           {"comm_bytes", estimate.traffic},
           {"breakdown.weights", estimate.weights},
           {"breakdown.gradients", estimate.gradients},
           {"breakdown.optimizer", estimate.optimizer},
           {"breakdown.activations", estimate.activations},
           {"breakdown.buffers", estimate.buffers},
           {"breakdown.workspaces", estimate.workspaces},
           {"breakdown.offloaded", estimate.offloaded},
           {"breakdown.staging", estimate.staging},
           {"breakdown.process", estimate.process}}) {
    node.add_path(key, Node::of_whole(value));
  }
  return node;
}

}  // namespace

Report::Report(const Planner& planner, Config config, std::vector<std::string> assumptions,
               const Speeds& speeds)
    : planner_(&planner),
      given_(weigh(config)),
      assumptions_(std::move(assumptions)),
      forecast_(make_forecast(planner, config, speeds)) {
  std::vector<Config> layouts = Planner::layouts(config);
  if (knows_room()) pick_ = planner.pick(config);
  if (std::ranges::count(layouts, config) == 0) layouts.push_back(std::move(config));
  std::ranges::stable_sort(layouts, {}, &Config::recomputes);
  for (const Config& layout : layouts) options_.push_back(weigh(layout));
}

Report::Option Report::weigh(const Config& layout) const {
  const Estimate estimate = planner_->estimate(layout);
  const Fit fit = planner_->room().fit(estimate);
  return {layout, estimate, fit, fit == Fit::kYes ? std::nullopt : planner_->with_fitting_batch(layout)};
}

bool Report::knows_room() const {
  return planner_->room().has(planner_->workload().on_gpu() ? Pool::Kind::kGpu : Pool::Kind::kHost);
}

std::string Report::verdict_on(const Option& option) const {
  if (!knows_room() && option.fit == Fit::kYes) return "unknown";
  if (!option.with_smaller_batch) return word_for(option.fit);
  const Config& smaller = *option.with_smaller_batch;
  return fmt::format("{}; yes at {} {}", word_for(option.fit),
                     smaller.batch == option.layout.batch ? "eval_batch_size" : "micro-batch",
                     smaller.batch.micro);
}

std::string Report::table() const {
  constexpr std::ptrdiff_t kGpuColumn = 5;
  Table rows = {{"  GiB a rank", "weights", "gradients", "optimizer", "activations", "GPU", "host", "disk",
                 "sent a step", "fits"}};
  for (const auto& option : options_) {
    const Estimate& e = option.estimate;
    rows.push_back({(option.layout == given_.layout ? "* " : "  ") + name_of(option.layout)});
    for (const std::int64_t bytes :
         {e.weights, e.gradients, e.optimizer, e.activations, e.device(), e.host(), e.disk(), e.traffic}) {
      rows.back().push_back(bytes == 0 ? "-"
                                       : fmt::format("{:.2f}", static_cast<double>(bytes) / (1U << 30U)));
    }
    rows.back().push_back(verdict_on(option));
  }
  if (!given_.estimate.on_gpu) {
    for (std::vector<std::string>& row : rows) row.erase(row.begin() + kGpuColumn);
  }
  return align(rows, /*ends_in_words=*/true);
}

std::string Report::conclusion() const {
  if (!knows_room())
    return "To learn whether you need ZeRO, give the GPU's size, as in --device-memory 80GiB.";
  std::string text = answer(given_.layout, pick_);
  const Pool* pool = planner_->room().shortest(given_.estimate);
  if (pick_ || pool == nullptr) return text;
  return text + list_remedies(*planner_, given_.layout, *pool);
}

std::string Report::to_text() const {
  const Config& config = given_.layout;
  std::string text = fmt::format(
      "{}, {} parameters in {}, on {}; batch {} = micro-batch {} x accumulation {} x ranks {}\n\n{}\n",
      config.model.name, format_count(planner_->workload().model->parameter_count()),
      dstrain::name_of(config.precision.parameters), given_.estimate.on_gpu ? "GPUs" : "the CPU",
      config.batch.global, config.batch.micro, config.batch.accumulation, ranks_of(config), table());
  for (const Pool& pool : planner_->room().pools)
    text += fmt::format("As configured (*), {}.\n", describe_need(pool, given_.estimate));
  text += fmt::format("As configured (*), {}.\n", describe_output(given_.estimate));
  for (const std::string& assumption : assumptions_) text += fmt::format("Assumed: {}.\n", assumption);
  return fmt::format("{}\n{}\n{}", text, conclusion(), describe_forecast(forecast_));
}

std::string Report::to_json() const {
  const auto node_of = [&](const Option& option) {
    Node node = describe(option.layout, option.estimate);
    const bool is_known = knows_room() || option.fit != Fit::kYes;
    node.add_path("fits", Node::of_text(is_known ? word_for(option.fit) : "unknown"));
    if (option.with_smaller_batch)
      node.add_path("fits_at_micro_batch", Node::of_whole(option.with_smaller_batch->batch.micro));
    node.add_path("set", list_of(overrides_between(given_.layout, option.layout)));
    return node;
  };
  Node root = node_of(given_);
  std::erase_if(root.children, [](const Node& member) { return member.name == "set"; });
  root.add_path("device", Node::of_text(given_.estimate.on_gpu ? "cuda" : "cpu"));
  root.add_path("ranks", Node::of_whole(ranks_of(given_.layout)));
  root.add_path("parameters", Node::of_whole(planner_->workload().model->parameter_count()));
  std::vector<std::string> assumptions = assumptions_;
  assumptions.insert(assumptions.end(), forecast_.assumptions.begin(), forecast_.assumptions.end());
  root.add_path("assumptions", list_of(assumptions));
  root.add_path("answer", Node::of_text(conclusion()));
  root.add_path("pick", pick_ ? node_of(weigh(*pick_)) : Node());
  Node options{.kind = Node::Kind::kList};
  for (const Option& option : options_) options.children.push_back(node_of(option));
  root.add_path("options", std::move(options));
  add_forecast(forecast_, root);
  return config::to_lines(root) + "\n";
}

}  // namespace dstrain::plan
