#pragma once

#include <string>
#include <vector>

namespace dstrain::data {

inline std::vector<std::string> cifar10_classes() {
  return {"airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"};
}

}  // namespace dstrain::data
