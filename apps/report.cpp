#include "base/log.h"
#include "commands.h"
#include "report/page.h"

namespace dstrain::app {

void report(const comm::World& world, const Arguments& arguments) {
  world.on_leader([&] {
    const std::vector<fs::path> folders(arguments.folders.begin(), arguments.folders.end());
    dstrain::report::write_page(folders, arguments.output);
    log::info("wrote {}", arguments.output);
  });
}

}  // namespace dstrain::app
