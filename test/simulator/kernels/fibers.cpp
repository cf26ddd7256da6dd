#include "simulator/kernels/fibers.h"

#include <array>

#include "simulator/device/failure.h"

/// Saves the running fiber's registers on its stack and its stack pointer in `from`, and resumes `to`.
/// swapcontext does the same with a system call, which would make a kernel ten times as slow.
extern "C" void dstrain_switch_fiber(void** from, void* to);
asm(R"(
  .text
  .type dstrain_switch_fiber, @function
dstrain_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace dstrain::simulator {

BuiltIns built_ins;

namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr int kSavedRegisters = 6;
/// Not a power of two, so that the stacks' tops do not compete for the same cache sets.
constexpr std::size_t kStackWords = (64 * 1024 + 320) / sizeof(void*);

constexpr int kNoThread = -1;

enum class Stop : std::uint8_t { kShuffle, kBarrier, kFinished };

struct Thread {
  void* stack_pointer;
  Dim position;
  unsigned shuffles;  ///< So far.
  /// To this shuffle and the last. A lane that has gone on to the next must not spoil what others have yet to
  /// take.
  std::array<std::uint64_t, 2> offered;
};

// Static, because the only host memory that a kernel may touch is this library's own.
alignas(16) std::array<std::array<void*, kStackWords>, kMostThreads> stacks;
std::array<Thread, kMostThreads> threads;

/// The block that is running.
struct {
  void (*body)(void* const*);
  void* const* arguments;
  int size;
  int started;  ///< Threads start in order.
  int running;
  int stacks_in_use;
  Stop stop_of_warp;   ///< Where this warp's first lane stopped,
  Stop stop_of_block;  ///< and where the first warp did.
  void* caller_stack_pointer;
} block;

/// Who runs after the running thread has come to `stop`: the warp's next lane, its first again after a
/// shuffle, or else the next warp.
int next_after(Stop stop) {
  const int lane = block.running % kWarp;
  if (lane == 0) block.stop_of_warp = stop;
  if (stop != block.stop_of_warp) fail("only some lanes of a warp reach a shuffle or a barrier");
  const int next = block.running + 1;
  if (lane + 1 < kWarp && next < block.size) return next;
  if (stop == Stop::kShuffle) return block.running - lane;
  if (block.running < kWarp) block.stop_of_block = stop;
  if (stop != block.stop_of_block) fail("only some warps of a block reach a barrier");
  if (next < block.size) return next;
  return stop == Stop::kBarrier ? 0 : kNoThread;
}

void make_current(int thread) {
  block.running = thread;
  built_ins.thread = threads[thread].position;
}

void run_new_threads();

// Lanes hand over to each other directly. They stop in the same calls, so the processor predicts the returns.
void switch_to(int thread, void** own_stack_pointer) {
  if (thread == block.started) {
    void** top = stacks[block.stacks_in_use++].data() + kStackWords;
    top[-1] = nullptr;  // Where a call would have left its return address.
    top[-2] = reinterpret_cast<void*>(run_new_threads);
    threads[thread].stack_pointer = static_cast<void*>(top - 2 - kSavedRegisters);
  }
  if (thread != kNoThread) make_current(thread);
  dstrain_switch_fiber(own_stack_pointer,
                       thread == kNoThread ? block.caller_stack_pointer : threads[thread].stack_pointer);
}

/// A thread that finishes leaves its stack to the next, so a kernel with no barrier needs only one.
void run_new_threads() {
  for (;;) {
    threads[block.started++].shuffles = 0;
    block.body(block.arguments);
    const int next = next_after(Stop::kFinished);
    if (next != block.started) switch_to(next, &threads[block.running].stack_pointer);
    make_current(next);
  }
}

void stop_at(Stop stop) {
  const int next = next_after(stop);
  if (next != block.running) switch_to(next, &threads[block.running].stack_pointer);
}

}  // namespace

void block_barrier() { stop_at(Stop::kBarrier); }

std::uint64_t shuffle_xor(std::uint64_t bits, int lane_mask) {
  const unsigned turn = threads[block.running].shuffles++ % 2;
  threads[block.running].offered[turn] = bits;
  stop_at(Stop::kShuffle);
  return threads[block.running ^ (lane_mask % kWarp)].offered[turn];
}

void set_block_size(Dim size) {
  built_ins.block_size = size;
  for (int thread = 0; thread < size.count(); ++thread) threads[thread].position = position_in(size, thread);
}

void run_threads(void (*body)(void* const* arguments), void* const* arguments) {
  block = {.body = body, .arguments = arguments, .size = static_cast<int>(built_ins.block_size.count())};
  switch_to(0, &block.caller_stack_pointer);
}

}  // namespace dstrain::simulator
