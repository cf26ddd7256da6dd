#include "job/export.h"

#include "base/log.h"
#include "commands.h"

namespace dstrain::app {

Action export_command(CLI::App& parser, config::Request& /*request*/) {
  struct Arguments {
    job::ExportRequest request;
    std::string dtype = "fp32";
  };
  const auto arguments = std::make_shared<Arguments>();
  job::ExportRequest& request = arguments->request;
  parser
      .add_option("CHECKPOINT", request.source,
                  "A checkpoint, a run for its newest, or a run's model/, adapter/ or best/")
      ->required();
  parser.add_option("DIR", request.folder, "The folder to write")->required();
  parser.add_option("--dtype", arguments->dtype, "The type of the weights")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}))
      ->capture_default_str();
  parser.add_option("--max-shard-size", request.format.shard_bytes, "Cut larger weights into shards")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::PositiveNumber.description(""))
      ->type_name("SIZE")
      ->default_str("5GB");
  parser.add_option("--base", request.base, "Where an adapter's base is, if not where the adapter says")
      ->type_name("DIR");
  return [arguments](const comm::World& world) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      if (name_of(dtype) == arguments->dtype) arguments->request.format.dtype = dtype;
    }
    world.on_leader([&] {
      if (arguments->request.folder.empty()) throw InputError("DIR is empty. Name a folder to export to");
      log::info("exported {} to {}", job::export_model(arguments->request).string(),
                arguments->request.folder);
    });
  };
}

}  // namespace dstrain::app
