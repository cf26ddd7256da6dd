#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

/// Tensors' names and shapes, and how messages print them.
namespace dstrain::checkpoint {

/// Row-major extents. A scalar has none.
using Shape = std::vector<std::int64_t>;

struct TensorEntry {
  std::string name;
  Shape shape;
  std::string ancestor;   ///< If not empty, the tensor to read where a file lacks `name`.
  std::string tied_name;  ///< If not empty, another name of this very tensor.
  bool is_new = false;    ///< If so, a file's tensor of that name is not to be read.
};

std::int64_t element_count(const Shape& shape);

/// "[30522, 384]".
std::string format_shape(const Shape& shape);

/// A name that came from a file, cut short and without control characters, for use in a message.
std::string printable_name(std::string_view name);

/// Whether a name that came from a file is printable, and stays inside its folder.
inline bool is_plain_file_name(const std::string& name) {
  return name.find('/') == std::string::npos && printable_name(name) == name;
}

/// Any number of tensor names in one short line. Names that differ only in a layer's index or in their last
/// part are folded, and what does not fit is counted: "layer.{0-11}.dense.{weight,bias}, cls.bias and 40
/// more".
std::string summarize_names(std::span<const std::string> names);

}  // namespace dstrain::checkpoint
