#include "simulator/kernels/host_kernel.h"

#include <cxxabi.h>

#include <cctype>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <memory>

#include "simulator/device/failure.h"

namespace dstrain::simulator {
namespace {

struct Entry {
  HostKernel kernel;
  std::string type_name;  ///< Demangled, once it has been needed.
};

std::deque<Entry>& entries() {
  static auto* all = new std::deque<Entry>;
  return *all;
}

std::string demangle(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name + (*name == '*' ? 1 : 0), nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

std::string stem_of(const HostKernel& kernel) { return std::filesystem::path(kernel.file).stem().string(); }

/// Files may use one name in their anonymous namespaces. nvcc calls that of rows.cu
/// "_GLOBAL__N__..._7_rows_cu".
bool may_be_in_file_of(std::string_view mangled_name, const HostKernel& kernel) {
  const std::string file = stem_of(kernel) + "_cu";
  return mangled_name.find("_GLOBAL__N_") == std::string_view::npos ||
         mangled_name.find(fmt::format("_{}_{}", file.size(), file)) != std::string_view::npos;
}

/// A kernel whose first template argument is a number has that as its `__launch_bounds__`.
int most_threads_of(const std::string& signature) {
  const std::size_t open = signature.find('<');
  const bool has_bound = open != std::string::npos && std::isdigit(signature[open + 1]) != 0;
  return has_bound ? std::stoi(signature.substr(open + 1)) : MatchedKernel().most_threads;
}

/// "Forward<float>" for "void team_kernel<256, Forward<float> >(int, int, Forward<float>)".
std::string short_name(const std::string& signature) {
  std::string name = signature;
  for (const std::string_view noise :
       {"(anonymous namespace)::", "dstrain::", "kernels::", "comm::", "cuda_backend::", "void "}) {
    for (std::size_t at = 0; (at = name.find(noise, at)) != std::string::npos;)
      name.replace(at, noise.size(), "");
  }
  std::string_view rest = std::string_view(name).substr(0, name.find('('));
  if (const std::size_t body = rest.find(", "); body != std::string::npos)
    rest = rest.substr(body + 2, rest.size() - body - 3);
  return std::string(rest.substr(0, rest.find_last_not_of(' ') + 1));
}

}  // namespace

bool add_host_kernel(HostKernel kernel) {
  entries().push_back({std::move(kernel)});
  return true;
}

MatchedKernel match_kernel(const char* mangled_name) {
  const std::string signature = demangle(mangled_name);
  if (!std::string_view(mangled_name).starts_with("_ZN7dstrain")) return {.name = signature};
  for (Entry& entry : entries()) {
    if (!may_be_in_file_of(mangled_name, entry.kernel)) continue;
    if (entry.type_name.empty()) entry.type_name = demangle(entry.kernel.type_name);
    if (entry.type_name.find("<" + signature) == std::string::npos) continue;
    return {&entry.kernel, stem_of(entry.kernel) + ": " + short_name(signature), most_threads_of(signature)};
  }
  fail("the kernel {} was not compiled for the host. Launch it with cudaLaunchKernelEx, from src/kernels",
       signature);
}

}  // namespace dstrain::simulator
