#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "comm/world.h"
#include "config/settings.h"
#include "data/cache/cache.h"

/// The subcommands, and what they share.
namespace dstrain::app {

/// Runs a command once the command line is parsed. Every rank runs it, and the leader prints.
using Action = std::function<void(const comm::World& world)>;

// Each adds its own options to `parser`. Parsing fills `request` from --config, --set and --strict.
Action train_command(CLI::App& parser, config::Request& request);
Action check_command(CLI::App& parser, config::Request& request);
Action plan_command(CLI::App& parser, config::Request& request);
Action prepare_command(CLI::App& parser, config::Request& request);
Action eval_command(CLI::App& parser, config::Request& request);
Action predict_command(CLI::App& parser, config::Request& request);
Action matrix_command(CLI::App& parser, config::Request& request);
Action verify_command(CLI::App& parser, config::Request& request);
Action export_command(CLI::App& parser, config::Request& request);
Action report_command(CLI::App& parser, config::Request& request);
Action schema_command(CLI::App& parser, config::Request& request);
Action models_command(CLI::App& parser, config::Request& request);

/// Adds --ranks.
void add_ranks_option(CLI::App& parser, config::Request& request);

/// Tells `request` that the ranks of `world` will train, and on how many hosts. Collective.
void train_on(const comm::World& world, config::Request& request);

/// Throws InputError if the command line gives no config at all.
void require_config(const config::Request& request);

/// Reads and validates the config on every rank, and prints its warnings.
config::Settings load_settings(const comm::World& world, const config::Request& request);

/// With the `dstrain prepare` command line that would build the cache for `request`.
data::CacheRequest cache_request(const config::Request& request, data::CacheUse use);

/// Writes the command's result to standard output, on the leader.
void print(const comm::World& world, std::string_view text);

}  // namespace dstrain::app
