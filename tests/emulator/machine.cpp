// The memory and the streams of the emulated GPUs.
#include "machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

static const size_t page = sysconf(_SC_PAGESIZE);

Allocation::Allocation(size_t size, int device, bool pinned)
    : size(size), device(device), pinned(pinned) {
  mapped = (size + 16 + page - 1) / page * page;
  pages = (char *)mmap(0, mapped + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  start = pages + mapped - (size + 15) / 16 * 16;
  open(true);
  memset(pages, 0xFF, mapped);
  open(false);
}

Allocation::~Allocation() { munmap(pages, mapped + page); }

void Allocation::open(bool accessible) {
  auto changed = [](char byte) { return byte != '\xFF'; };
  if (!accessible && (std::any_of(std::max(pages, start - 256), start, changed) ||
                      std::any_of(start + size, pages + mapped, changed)))
    report("something wrote outside an allocation");
  mprotect(pages, mapped, accessible || pinned ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void with_memory(const std::vector<std::shared_ptr<Allocation>> &memory, std::function<void()> work) {
  for (auto &one : memory)
    if (one->freed) return report("memory was freed before the work that uses it had ended");
  for (auto &one : memory) one->open(true);
  work();
  for (auto &one : memory) one->open(false);
}

void Stream::submit(std::function<void()> work) {
  queued.push_back(std::move(work));
  submitted++;
}

void Stream::run_until(size_t count) {
  for (; ended < count; ended++) {
    auto work = std::move(queued.front());
    queued.pop_front();
    work();
  }
}

static const Launch *running;

bool is_global(const void *place) {
  auto holds = [&](auto &one) { return size_t((const char *)place - one->start) < one->size; };
  return std::any_of(running->memory.begin(), running->memory.end(), holds);
}

void Launch::run() const {
  running = this;
  if (function->module->unloaded) return report("a module was unloaded before its kernel had ended");
  std::vector<void *> pointers;
  for (auto &argument : arguments) pointers.push_back((void *)argument.data());
  with_memory(memory, [&] { run_grid(*function->kernel, pointers.data(), grid, block, shared); });
}
