// cuDNN's backend API, as a store of attributes with one engine that needs no workspace. That is enough for
// LibTorch's host code to run. The ATen operator that executes a plan supplies its values.

#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

#include "simulator/aten/operators.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace {

constexpr cudnnStatus_t kOk = CUDNN_STATUS_SUCCESS;

struct Attribute {
  std::int64_t count = 0;
  std::string bytes;
};
using Descriptor = std::map<cudnnBackendAttributeName_t, Attribute>;

Descriptor& descriptor_of(cudnnBackendDescriptor_t handle) { return *reinterpret_cast<Descriptor*>(handle); }

std::size_t bytes_of(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR:
      return 1;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
      return sizeof(std::int64_t);
    case CUDNN_TYPE_FRACTION:
      return sizeof(cudnnFraction_t);
    default:
      return sizeof(std::int32_t);
  }
}

/// The caller makes the descriptors that it asks for, so only their count is answered.
Attribute answer(const Descriptor& descriptor, cudnnBackendAttributeName_t name,
                 cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const bool is_of_the_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS ||
                                  name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                                  name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
    return {.count = is_of_the_engine ? 1 : 0};
  }
  if (const auto stored = descriptor.find(name); stored != descriptor.end()) return stored->second;
  if (type != CUDNN_TYPE_INT64 && type != CUDNN_TYPE_INT32) return {};
  const std::int64_t number = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
  return {1, {reinterpret_cast<const char*>(&number), bytes_of(type)}};
}

}  // namespace

extern "C" {

std::size_t cudnnGetVersion() { return CUDNN_VERSION; }
std::size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return kOk;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return kOk;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return kOk;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t /*type*/,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = reinterpret_cast<cudnnBackendDescriptor_t>(new Descriptor);
  return kOk;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete &descriptor_of(descriptor);
  return kOk;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t /*descriptor*/) { return kOk; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t count,
                                       const void* values) {
  descriptor_of(descriptor)[name] = {count, {static_cast<const char*>(values), count * bytes_of(type)}};
  return kOk;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t room,
                                       std::int64_t* count, void* values) {
  const Attribute attribute = answer(descriptor_of(descriptor), name, type);
  if (count != nullptr) *count = attribute.count;
  if (values != nullptr) attribute.bytes.copy(static_cast<char*>(values), room * bytes_of(type));
  return kOk;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t /*plan*/,
                                  cudnnBackendDescriptor_t /*buffers*/) {
  dstrain::simulator::aten::note_launch("a plan of cuDNN", handle->stream);
  return kOk;
}
}
