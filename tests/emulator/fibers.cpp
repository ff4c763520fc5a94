// Runs a block's threads as fibers, each as far as it can go before the next one starts.
// The order turns with each block, so that a missing barrier gives a wrong result.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>

#include "machine.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr size_t STACK = 1 << 20, SHARED = 1 << 18, GUARD = 1 << 16;
constexpr int ARRAYS = 64;

enum class State { ready, at_barrier, at_collective, ended };

struct Copy { void *target; const void *source; int group; };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  int line;
  const Fragments *fragments;
  std::deque<Copy> copies;
  int commits;
  Products products;
  bool unfenced, unfenced_at_barrier;  // whether a copy has landed that wgmma may not see yet
} fibers[1024], *current;

struct { char *end, *origin; long poisoned_in; } arrays[ARRAYS + 1], *described;

jmp_buf scheduler;
const Kernel *kernel;
void *const *arguments;
unsigned dynamic_shared;
long blocks;

char *guarded(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = (char *)mmap(0, size + 2 * GUARD, PROT_NONE, flags, -1, 0) + GUARD;
  mprotect(start, size, PROT_READ | PROT_WRITE);
  return start;
}

void pause(State state, int line) {
  current->state = state, current->line = line;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void live() {
  for (;; pause(State::ended, 0)) {
    current->copies.clear(), current->products = Products::none, current->unfenced = false;
    kernel->call(arguments);
    if (!current->copies.empty()) report("a thread ended with a copy in flight");
  }
}

// Only a fiber's start takes a ucontext, since each switch of those is a system call.
__attribute__((noinline)) void resume(unsigned thread) {
  current = &fibers[thread];
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->resume, 1);
  current->started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {guarded(STACK), 0, STACK};
  makecontext(&context, live, 0);
  setcontext(&context);
}

int turned(int i, int count) { return blocks % 2 ? count - 1 - i : i; }

// Until each of its threads is at a barrier or has ended.
bool run_warp(int first, int count) {
  for (Fiber *warp = fibers + first;;) {
    for (int i = 0; i < count; i++)
      if (warp[turned(i, count)].state == State::ready) resume(first + turned(i, count));
    note_warp_stopped();
    int waiting = 0, together = 0;
    for (int i = 0; i < count; i++) {
      waiting += warp[i].state == State::at_collective;
      together += warp[i].state == State::at_collective && warp[i].line == warp->line;
    }
    if (!waiting) return true;
    if (together != WARP) return report("only part of a warp came to an instruction for all of it"), false;
    const Fragments *parts[WARP];
    for (int i = 0; i < WARP; i++) parts[i] = warp[i].fragments, warp[i].state = State::ready;
    execute(parts);
  }
}

bool run_block(int threads) {
  blocks++;
  for (int warps = (threads + WARP - 1) / WARP;;) {
    for (int i = 0; i < threads; i++) fibers[i].state = State::ready;
    for (int i = 0; i < warps; i++) {
      int first = WARP * turned(i, warps);
      if (!run_warp(first, std::min(WARP, threads - first))) return false;
    }
    for (int i = 0; i < threads; i++)
      if (fibers[i].line != fibers->line) return report("only part of a block came to a barrier"), false;
    if (fibers->state == State::ended) return true;
  }
}
}  // namespace

void run_grid(const Kernel &launched, void *const *passed, uint3 grid, uint3 block, unsigned shared) {
  kernel = &launched, arguments = passed, gridDim = grid, blockDim = block, dynamic_shared = shared;
  unsigned sample = counted_blocks ? std::min<unsigned>(counted_blocks, grid.x) : grid.x;
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
      for (unsigned turn = sample; turn--;) {
        blockIdx.x = (2ul * turn + 1) * grid.x / (2 * sample);
        if (!run_block(block.x * block.y * block.z)) {
          for (Fiber &fiber : fibers) fiber.started &= fiber.state == State::ended;
          return;
        }
        if (counted_blocks) note_block_ended(launched, double(grid.x) / sample);
      }
}

bool is_shared(const void *place) {
  for (auto &array : arrays)
    if (array.end && size_t(array.end - (const char *)place - 1) < SHARED) return true;
  return false;
}

void emulated_barrier(int line) {
  if (current->products != Products::none) report("a thread came to a barrier with a wgmma in flight");
  current->unfenced_at_barrier = current->unfenced;
  pause(State::at_barrier, line);
}

void emulated_collective(int line, const Fragments &mine) {
  if (mine.kind == Collective::ldmatrix || mine.kind == Collective::transposed_ldmatrix)
    note_access(__builtin_return_address(0), mine.a[0], 16, true);
  current->fragments = &mine;
  pause(State::at_collective, line);
}

void emulated_copy(void *target, const void *source, bool zeros) {
  if (size_t(target) % 16 || (!zeros && size_t(source) % 16)) return report("a cp.async is not aligned");
  note_access(__builtin_return_address(0), target, 16, false);
  if (!zeros) note_access(nullptr, source, 16, true);
  memset(target, 0xFF, 16);
  current->copies.push_back({target, zeros ? nullptr : source, current->commits});
}

void emulated_commit() { current->commits++; }

void emulated_wait(int pending) {
  auto &copies = current->copies;
  for (; !copies.empty() && copies.front().group < current->commits - pending; copies.pop_front()) {
    auto [target, source, _] = copies.front();
    source ? memcpy(target, source, 16) : memset(target, 0, 16);
    current->unfenced = true;
  }
}

void emulated_proxy_fence() { current->unfenced = false; }

void emulated_products(Products from, Products to) {
  bool begins_again = to == Products::begun && current->products == to;
  if (current->products != from && !begins_again) report("a wgmma lacks its fence, its commit or its wait");
  current->products = to;
}

unsigned emulated_matrix_address(const void *place) {
  for (auto &array : arrays)
    if (array.end && size_t(array.end - (const char *)place - 1) < SHARED) described = &array;
  return ((const char *)place - described->origin) >> 4;
}

// Only swizzled matrices that are one line wide, of "Shared Memory Matrix Layout".
void emulated_read_matrix(unsigned *words, unsigned long descriptor, int fragment, bool transposed) {
  if (current->products != Products::begun) report("a wgmma lacks its fence, its commit or its wait");
  if (current->unfenced_at_barrier) report("a wgmma reads a copy without a proxy fence");
  unsigned start = (descriptor & 0x3FFF) << 4, apart = (descriptor >> 32 & 0x3FFF) << 4;
  unsigned pitch = 256 >> (descriptor >> 62), lane = (current - fibers) % WARP;
  for (int i = 0; i < 4; i++) {
    unsigned line = 8 * fragment + lane / 4, along = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (transposed) std::swap(line, along);
    unsigned address = start + line / 8 * apart + line % 8 * pitch + 2 * along;
    memcpy((char *)words + 2 * i, described->origin + (address ^ (address >> 7) % (pitch / 16) << 4), 2);
  }
}

void *emulated_shared(int number, unsigned long bytes, int alignment) {
  auto &array = arrays[number];
  if (number > ARRAYS || bytes > SHARED) abort();
  if (!array.end) array.end = guarded(SHARED) + SHARED;
  char *start = array.end - (bytes + 15) / 16 * 16;
  if (array.poisoned_in != blocks) memset(start, 0xFF, bytes), array.poisoned_in = blocks;
  array.origin = start - alignment;
  return start;
}

void *emulated_dynamic_shared(int alignment) { return emulated_shared(ARRAYS, dynamic_shared, alignment); }
