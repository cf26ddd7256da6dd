#include "commands.h"

#include <set>

#include <cstdio>

#include "base/files.h"
#include "base/log.h"
#include "base/shipped.h"
#include "base/text.h"
#include "job/catalog.h"

namespace dstrain::app {

void add_ranks_option(CLI::App& parser, config::Request& request) {
  parser.add_option("--ranks", request.ranks, "The number of ranks that will train")
      ->check(CLI::Range(1, 1 << 20));
}

void train_on(const comm::World& world, config::Request& request) {
  const std::vector<std::string> hosts = world.all_gather(world.host());
  request.ranks = world.size();
  request.hosts = std::ssize(std::set(hosts.begin(), hosts.end()));
}

void require_config(const config::Request& request) {
  if (!request.files.empty() || !request.overrides.empty()) return;
  throw InputError("no config was given. Try dstrain --config {}, or see dstrain --help",
                   shipped("configs/quickstart.json"));
}

config::Settings load_settings(const comm::World& world, const config::Request& request) {
  std::unique_ptr<config::Settings> settings;
  world.together([&] { settings = std::make_unique<config::Settings>(request, job::catalog()); });
  world.limit_silence(settings->config().train.timeout_s);
  for (const std::string& warning : settings->warnings()) log::warn("{}", warning);
  return std::move(*settings);
}

data::CacheRequest cache_request(const config::Request& request, data::CacheUse use) {
  std::string command = "dstrain prepare";
  for (const std::string& file : request.files) command += " --config " + shell_quote(file);
  for (const std::string& setting : request.overrides) command += " --set " + shell_quote(setting);
  return {use, command};
}

void print(const comm::World& world, std::string_view text) {
  if (!world.leads()) return;
  log::status("");
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw SystemError("cannot write to standard output: {}", last_system_error());
  }
}

}  // namespace dstrain::app
