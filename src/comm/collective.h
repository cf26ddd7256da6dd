#pragma once

#include <cstdint>

namespace dstrain::comm {

/// The ways in which ranks wait for each other. The first four carry tensors.
enum class Collective : std::uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kMessage,  ///< One of `World`'s.
  kConnection,
};

}  // namespace dstrain::comm
