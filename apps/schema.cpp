#include "commands.h"
#include "config/reference.h"
#include "models/registry.h"

namespace dstrain::app {

void print_schema(const comm::World& world, const Arguments& arguments) {
  print(world, arguments.markdown ? config::reference_page(models::catalog())
                                  : config::json_schema(models::catalog()));
}

}  // namespace dstrain::app
