// Counts the bank conflicts and the memory sectors of kernels that are built to report each access.
#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "machine.h"

namespace {
struct Access { size_t address, size; };

struct Request {
  Access lanes[WARP];
  bool in_main_loop;
};

struct Counts { double requests, conflicts, used, fetched; };

// A warp's request is what its threads access when each comes to an instruction for the nth time.
std::map<std::pair<const void *, int>, Request> requests;
std::map<const void *, int> visits[WARP];
std::unordered_map<size_t, unsigned> sectors;  // with a bit for each byte that the block has read
int main_loops[1024];
std::map<std::string, Counts> totals;
Counts block;
std::string text;

// Banks serve 128 bytes at a time, so a wide request goes in several parts. Threads that want the
// same word share it.
void count(const Request &request) {
  size_t widest = 4;
  for (auto &lane : request.lanes) widest = std::max(widest, lane.size);
  int together = WARP * 4 / std::min<size_t>(widest, 16);
  for (int first = 0; first < WARP; first += together) {
    std::set<size_t> banks[32];
    size_t rounds = 0;
    for (auto [address, size] : std::vector(request.lanes + first, request.lanes + first + together))
      for (size_t word = address / 4; size && word <= (address + std::min<size_t>(size, 16) - 1) / 4; word++)
        banks[word % 32].insert(word), rounds = std::max(rounds, banks[word % 32].size());
    if (rounds && request.in_main_loop) block.requests++, block.conflicts += rounds - 1;
  }
}
}  // namespace

int counted_blocks;

void note_access(const void *instruction, const void *place, size_t size, bool is_load) {
  if (!counted_blocks) return;
  size_t address = size_t(place);
  if (is_shared(place)) {
    int lane = threadIdx.x % WARP;
    Request &request = requests[{instruction, visits[lane][instruction]++}];
    request.lanes[lane] = {address, size}, request.in_main_loop = main_loops[threadIdx.x];
  } else if (is_load && is_global(place)) {
    for (size_t byte = address; byte < address + size; byte++) sectors[byte / 32] |= 1u << byte % 32;
  }
}

void note_warp_stopped() {
  if (requests.empty()) return;
  for (auto &entry : requests) count(entry.second);
  requests.clear();
  for (auto &lane : visits) lane.clear();
}

// A block's reads of one sector count once, as they meet in the cache.
void note_block_ended(const Kernel &kernel, double weight) {
  for (auto &entry : sectors) block.used += __builtin_popcount(entry.second), block.fetched += 32;
  Counts &total = totals[kernel.name];
  total.requests += weight * block.requests, total.conflicts += weight * block.conflicts;
  total.used += weight * block.used, total.fetched += weight * block.fetched;
  sectors.clear(), block = {};
}

void emulated_main_loop(int change) { main_loops[threadIdx.x] += change; }

#define HOOKS(size) \
  void __asan_load##size##_noabort(void *p) { note_access(__builtin_return_address(0), p, size, true); } \
  void __asan_store##size##_noabort(void *p) { note_access(__builtin_return_address(0), p, size, false); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(void *p, size_t size) { note_access(__builtin_return_address(0), p, size, true); }
void __asan_storeN_noabort(void *p, size_t size) { note_access(__builtin_return_address(0), p, size, false); }
void __asan_handle_no_return() {}

// From now on, each launch runs only so many of its blocks, and counts. With 0, all run again.
void emulated_count(int blocks) { counted_blocks = blocks, totals.clear(); }

const char *emulated_counts() {
  text.clear();
  for (auto &[name, x] : totals) {
    text += name;
    for (double figure : {x.requests, x.conflicts, x.used, x.fetched}) text += " " + std::to_string(figure);
    text += "\n";
  }
  return text.c_str();
}
}
