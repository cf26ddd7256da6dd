#include "params/layout.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace dstrain::params {

Layout::Layout(const ParamSet& set, int parts, std::optional<Holding> holding)
    : set_(&set), holding_(holding) {
  for (const Param& param : set.params) {
    // No pack may hold elements of two tensors.
    DS_ASSERT(param.tensors.size() == 1 || param.tensors.front().count() % kernels::kPack == 0);
    offsets_.push_back(size_);
    size_ += kernels::round_up(c10::multiply_integers(shape_of(param)), kAlignment);
  }
  size_ = kernels::round_up(size_, kAlignment * parts);
}

std::span<const TensorSpec> Layout::held(const Param& param) const {
  const std::span<const TensorSpec> all = param.tensors;
  return holding_ ? all.subspan(holding_->first, holding_->count) : all;
}

std::vector<std::int64_t> Layout::shape_of(const Param& param) const {
  std::vector<std::int64_t> shape = param.tensors.front().shape;
  if (holding_) {
    shape.insert(shape.begin(), holding_->count);
  } else {
    shape.front() = kernels::round_up(shape.front() * std::ssize(param.tensors), param.row_multiple);
  }
  return shape;
}

at::Tensor Layout::view(const at::Tensor& flat, std::size_t index) const {
  const std::vector<std::int64_t> shape = shape_of(set_->params[index]);
  return flat.narrow(0, offsets_[index], c10::multiply_integers(shape)).view(shape);
}

std::vector<Segment> Layout::segments_of_all_holdings() const {
  std::vector<Segment> all;
  for (std::size_t index = 0; index < offsets_.size(); ++index) {
    const Param& param = set_->params[index];
    const std::int64_t each = std::ssize(held(param));
    for (std::int64_t number = 0; number < std::ssize(param.tensors); ++number) {
      const TensorSpec& tensor = param.tensors[number];
      all.push_back({&tensor, 0, tensor.count(),
                     number / each * size_ + offsets_[index] + number % each * tensor.count(),
                     static_cast<std::int32_t>(all.size())});
    }
  }
  return all;
}

std::vector<Segment> Layout::segments_by_offset() const {
  std::vector<Segment> all = segments_of_all_holdings();
  std::ranges::sort(all, {}, &Segment::offset);
  return all;
}

std::vector<Segment> Layout::segments(std::int64_t first, std::int64_t count) const {
  const std::int64_t holdings_before = holding_ ? holding_->first / holding_->count : 0;
  return clip(segments_by_offset(), holdings_before * size_ + first, count);
}

std::vector<Segment> clip(std::span<const Segment> segments, std::int64_t first, std::int64_t count) {
  std::vector<Segment> inside;
  const auto start =
      std::ranges::partition_point(segments, [&](const Segment& s) { return s.offset + s.count <= first; });
  for (const Segment& segment : std::span(start, segments.end())) {
    if (segment.offset >= first + count) break;
    const std::int64_t begin = std::max(segment.offset, first);
    const std::int64_t end = std::min(segment.offset + segment.count, first + count);
    if (begin < end)
      inside.push_back({segment.tensor, segment.first_element + begin - segment.offset, end - begin,
                        begin - first, segment.number});
  }
  return inside;
}

bool is_matrix(const TensorSpec& tensor) {
  const auto says = [&](std::string_view part) { return tensor.name.find(part) != std::string::npos; };
  return tensor.shape.size() >= 2 &&
         std::ranges::none_of(std::array{"embed", "lm_head", "wte.", "wpe."}, says);
}

std::vector<kernels::Chunk> trainable_chunks(const std::vector<Segment>& segments) {
  constexpr std::int64_t kMaxCount = kernels::Chunk::kMaxCount;
  std::vector<kernels::Chunk> chunks;
  for (const Segment& segment : segments) {
    if (segment.tensor->frozen) continue;
    const bool in_matrix = is_matrix(*segment.tensor);
    for (std::int64_t done = 0; done < segment.count; done += kMaxCount) {
      const auto count = static_cast<std::int32_t>(std::min(kMaxCount, segment.count - done));
      chunks.push_back({segment.offset + done, count, segment.tensor->decays, in_matrix, segment.number});
    }
  }
  return chunks;
}

}  // namespace dstrain::params
