#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "simulator/device/work.h"

/// Streams, events and graphs, with the rules of the CUDA Programming Guide's "Creating a Graph Using Stream
/// Capture". A call that breaks one fails. Any thread may call these.
namespace dstrain::simulator::streams {

cudaStream_t create(bool blocks_on_default);
/// Queues the work, or adds it to the stream's capture.
void enqueue(cudaStream_t stream, Work work);
void synchronize(cudaStream_t stream);
void synchronize_device();
/// The same wait, as freeing memory implies it. A capture that is open stays valid.
void finish_issued_work();

cudaEvent_t create_event(bool has_time);
void destroy(cudaEvent_t event);
void record(cudaEvent_t event, cudaStream_t stream);
void wait(cudaStream_t stream, cudaEvent_t event);
bool query(cudaEvent_t event);
void synchronize(cudaEvent_t event);
double elapsed_ms(cudaEvent_t start, cudaEvent_t end);

struct Graph;

void begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode);
std::shared_ptr<const Graph> end_capture(cudaStream_t stream);
/// The number of the capture that the stream is in.
std::optional<unsigned long long> capture_of(cudaStream_t stream);
cudaStreamCaptureMode exchange_capture_mode(cudaStreamCaptureMode mode);
/// For the calls that a capture forbids unless it or the thread is relaxed, such as cudaMalloc.
void check_unsafe_call(const char* call);

std::size_t node_count(const Graph& graph);
void launch(const Graph& graph, cudaStream_t stream);

}  // namespace dstrain::simulator::streams
