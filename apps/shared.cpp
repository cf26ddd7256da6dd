#include <cstdio>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "commands.h"
#include "models/registry.h"

namespace dstrain::app {

config::Settings load_settings(const comm::World& world, const config::Request& request) {
  std::unique_ptr<config::Settings> settings;
  world.together([&] { settings = std::make_unique<config::Settings>(request, models::catalog()); });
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
