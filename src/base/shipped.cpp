#include "base/shipped.h"

#include "base/files.h"
#include "base/text.h"

namespace dstrain {

std::string shipped(std::string_view path) {
  std::error_code ignored;
  const fs::path above = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  for (const fs::path& file : {above / "share" / "dstrain" / path, above / path}) {
    if (!fs::exists(file, ignored)) continue;
    return fs::equivalent(file, path, ignored) ? std::string(path) : shell_quote(file.string());
  }
  return std::string(path);
}

}  // namespace dstrain
