// What the parts of the emulated driver share.
#pragma once
#include <cuda.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device.h"

// Records a broken rule, which fails the test that is running.
void report(const std::string &finding);

// Runs all blocks of a launch, one thread at a time.
void run_grid(const Kernel &kernel, void *const *arguments, uint3 grid, uint3 block, unsigned shared);

constexpr int WARP = 32;

// Executes an instruction for which all threads of a warp have given their parts.
void execute(const Fragments *const *warp);

// The blocks of each launch that run while accesses are counted, or 0.
extern int counted_blocks;
void note_access(const void *instruction, const void *place, size_t size, bool is_load);
void note_warp_stopped();
void note_block_ended(const Kernel &kernel, double weight);
bool is_shared(const void *place);
bool is_global(const void *place);

// It starts as NaN and ends at a forbidden page. The host cannot touch that of a device.
struct Allocation {
  Allocation(size_t size, int device, bool pinned);
  ~Allocation();
  void open(bool accessible);
  char *start, *pages;
  size_t size, mapped;
  int device;
  bool pinned, freed = false;
};

// Work stays queued until something waits for it, so that a missing wait gives a wrong result.
struct Stream {
  int device;
  std::deque<std::function<void()>> queued;
  size_t submitted = 0, ended = 0;
  void submit(std::function<void()> work);
  void run_until(size_t count);
};

struct Point {
  std::shared_ptr<Stream> stream;
  size_t count = 0;
  bool reached() const { return !stream || stream->ended >= count; }
  void wait() const { if (stream) stream->run_until(count); }
};

struct Module {
  int device;
  void *library;
  bool unloaded = false;
};

struct Function {
  std::shared_ptr<Module> module;
  const Kernel *kernel;
  unsigned most_dynamic_shared;
};

// A kernel with a copy of its arguments, and all the memory that they point into.
struct Launch {
  std::shared_ptr<Function> function;
  uint3 grid, block;
  unsigned shared;
  std::vector<std::vector<char>> arguments;
  std::vector<std::shared_ptr<Allocation>> memory;
  void run() const;
};

// Opens that memory for the time of the work, if it is still there.
void with_memory(const std::vector<std::shared_ptr<Allocation>> &memory, std::function<void()> work);
