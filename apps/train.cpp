#include <span>

#include "base/log.h"
#include "base/signals.h"
#include "commands.h"
#include "train/train.h"

namespace dstrain::app {
namespace {

/// Whether the command line names no other command.
bool asks_to_train(std::span<char* const> words) {
  bool is_value = true;  // The program's name.
  for (const std::string_view word : words) {
    if (!is_value && !word.starts_with('-')) return word == "train";
    is_value = !is_value && (word == "--config" || word == "--deepspeed_config" || word == "--set");
  }
  return true;
}

void catch_signals_if_training(int argc, char** argv, char** /*environment*/) {
  if (asks_to_train(std::span(argv, argc))) catch_stop_signals();
}

// The loader runs this before the constructors of LibTorch and CUDA, which take seconds from a cold network
// disk. A preemption then would otherwise kill the rank, and the job would fail rather than be run again.
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto kBeforeLibraries = catch_signals_if_training;

}  // namespace

Action train_command(CLI::App& /*parser*/, config::Request& request) {
  return [&request](const comm::World& world) {
    train_on(world, request);
    const config::Settings settings = load_settings(world, request);
    may_save(settings.config()) ? catch_stop_signals() : release_stop_signals();
    for (const std::string& note : settings.notes()) log::info("{}", note);
    train::train(world, job::open_run(world, settings, cache_request(request, data::CacheUse::kRun)));
  };
}

}  // namespace dstrain::app
