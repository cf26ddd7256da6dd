#pragma once

#include <nccl.h>

#include "comm/group.h"
#include "comm/world.h"

namespace dstrain::comm {

/// A group over NCCL, on the current CUDA stream.
class NcclGroup final : public Group {
 public:
  /// All ranks. Collective.
  explicit NcclGroup(const World& world);
  NcclGroup(ncclComm_t communicator, int index, int size) : Group(index, size), communicator_(communicator) {}
  ~NcclGroup() override;

  void check_health() const override;

 private:
  [[nodiscard]] std::unique_ptr<Group> split(int colour, int index, int size) override;
  void run_all_to_all(std::span<const at::Tensor> outgoing, std::span<const at::Tensor> incoming) override;
  void run_all_reduce(const at::Tensor& flat) override;
  void run_reduce_scatter(const at::Tensor& flat) override;
  void run_all_gather(const at::Tensor& flat) override;
  void announce(Collective kind) override;
  void check(ncclResult_t result) const;

  ncclComm_t communicator_ = nullptr;
};

}  // namespace dstrain::comm
