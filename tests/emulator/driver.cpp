// A libcuda for tests. It has the calls that onnxjit makes, typed by NVIDIA's header, and holds each
// to the rules of the Driver API manual. Where the manual leaves a choice, it takes the worst.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "machine.h"

using std::make_shared;
using std::shared_ptr;

namespace {
constexpr size_t CAPACITY = 4ul << 30;
constexpr unsigned USUAL_SHARED = 48 << 10;

// Later GPUs have more, but this is all that each of them has.
unsigned most_shared(int capability) { return (capability < 80 ? 64 : 99) << 10; }

struct Event {
  int device;
  bool timed, asked = false;
  Point point;
  shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct Node {
  Launch launch;
  std::vector<size_t> follows;
  int device;
  const void *graph;
  size_t position;
};

struct Graph {
  int device;
  std::vector<CUgraphNode> nodes;
};

struct Runnable {
  int device;
  const void *graph;
  std::vector<Node> nodes;
  Point last;
};

// A handle is never given out twice, so a stale one is always found out.
template <class T> struct Handles : std::map<const void *, shared_ptr<T>> {
  template <class Handle> CUresult add(Handle *handle, T made) {
    static size_t count = 0x1000;
    (*this)[*handle = (Handle)(count += 16)] = make_shared<T>(std::move(made));
    return CUDA_SUCCESS;
  }
};

struct Broken { CUresult status; std::string rule; };

// It is never destroyed, since Python's threads may outlive the statics.
struct State {
  std::mutex lock;
  pid_t process = 0;
  int version;
  std::vector<int> capabilities;
  std::set<int> retained;
  CUresult (*build)(const void *cubin, int capability, char *path, size_t room);
  std::string findings, handed;
  std::map<std::string, long> calls;
  std::map<std::string, CUresult> failing;
  std::map<char *, shared_ptr<Allocation>> memory;
  size_t allocated = 0;
  Handles<Stream> streams;
  std::vector<shared_ptr<Stream>> destroyed;
  Handles<Event> events;
  Handles<Module> modules;
  Handles<Function> functions;
  Handles<Graph> graphs;
  Handles<Node> nodes;
  Handles<Runnable> runnables;
} &s = *new State;

thread_local std::vector<int> contexts;

void require(bool holds, const char *rule, CUresult status = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) throw Broken{status, rule};
}

int device() {
  require(!contexts.empty(), "the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
  return contexts.back();
}

template <class T> shared_ptr<T> find(Handles<T> &handles, const void *handle) {
  require(handles.count(handle), "the handle is not valid", CUDA_ERROR_INVALID_HANDLE);
  return handles[handle];
}

template <class T> shared_ptr<T> own(Handles<T> &handles, const void *handle) {
  auto found = find(handles, handle);
  require(found->device == device(), "the handle is another context's", CUDA_ERROR_INVALID_HANDLE);
  return found;
}

template <class T> CUresult destroy(Handles<T> &handles, const void *handle) {
  own(handles, handle), handles.erase(handle);
  return CUDA_SUCCESS;
}

template <class Body> CUresult checked(const char *name, Body body) {
  if (s.process && s.process != getpid()) abort();  // a fork cannot use the driver at all
  std::lock_guard held(s.lock);
  s.calls[name]++;
  if (auto planned = s.failing.extract(name)) return planned.mapped();
  try {
    require(s.process, "cuInit was not called", CUDA_ERROR_NOT_INITIALIZED);
    if constexpr (std::is_void_v<decltype(body())>) return body(), CUDA_SUCCESS;
    else return body();
  } catch (const Broken &broken) {
    return report(name + (": " + broken.rule)), broken.status;
  } catch (const std::bad_alloc &) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

int capability(CUdevice ordinal) {
  require(size_t(ordinal) < s.capabilities.size(), "no such device", CUDA_ERROR_INVALID_DEVICE);
  return s.capabilities[ordinal];
}

shared_ptr<Allocation> allocation_at(size_t address) {
  auto after = s.memory.upper_bound((char *)address);
  if (after == s.memory.begin()) return nullptr;
  auto found = std::prev(after)->second;
  return (char *)address <= found->start + found->size ? found : nullptr;
}

shared_ptr<Allocation> range(size_t address, size_t size, bool on_host) {
  auto found = allocation_at(address);
  require(found ? found->pinned == on_host : on_host, "the address is not where the call says");
  require(!found || (char *)address + size <= found->start + found->size, "it passes the end");
  return found;
}

char *allocate(size_t size, bool pinned) {
  require(size, "the size is 0");
  if (size > CAPACITY - s.allocated) throw std::bad_alloc();
  auto made = make_shared<Allocation>(size, device(), pinned);
  s.allocated += size, s.memory[made->start] = made;
  return made->start;
}

// The manual does not promise that it waits for queued work.
void release(char *start, bool pinned) {
  require(s.memory.count(start) && s.memory[start]->pinned == pinned, "it is no allocation");
  require(s.memory[start]->device == device(), "the memory is another context's");
  s.allocated -= s.memory[start]->size, s.memory[start]->freed = true;
  s.memory.erase(start);
}

void copy(size_t target, bool to_host, size_t source, bool from_host, size_t size, CUstream stream) {
  std::vector<shared_ptr<Allocation>> memory;
  for (auto one : {range(target, size, to_host), range(source, size, from_host)})
    if (one && (memory.empty() || one != memory[0])) memory.push_back(one);
  require(target + size <= source || source + size <= target, "the ranges overlap");
  own(s.streams, stream)->submit(
      [=] { with_memory(memory, [=] { memcpy((void *)target, (void *)source, size); }); });
}

Launch prepare(CUfunction handle, uint3 grid, uint3 block, unsigned shared, void **passed, void **extra) {
  Launch made{find(s.functions, handle), grid, block, shared};
  const Kernel &kernel = *made.function->kernel;
  require(!made.function->module->unloaded, "its module was unloaded", CUDA_ERROR_INVALID_HANDLE);
  require(made.function->module->device == device(), "the function is another context's");
  require(grid.x - 1 < 0x7FFFFFFF && grid.y - 1 < 65535 && grid.z - 1 < 65535, "a bad grid");
  require(block.x - 1 < 1024 && block.y - 1 < 1024 && block.z - 1 < 64, "a bad block");
  require(int(block.x * block.y * block.z) <= kernel.most_threads, "too many threads");
  require(shared <= made.function->most_dynamic_shared, "too much dynamic shared memory");
  require(!extra && (passed || !kernel.parameters), "the arguments are missing");
  std::set<shared_ptr<Allocation>> memory;
  for (int i = 0; i < kernel.parameters; i++) {
    auto &bytes = made.arguments.emplace_back((char *)passed[i], (char *)passed[i] + kernel.sizes[i]);
    for (size_t word = 0; word < bytes.size() / 8; word++)
      if (auto found = allocation_at(((size_t *)bytes.data())[word])) memory.insert(found);
  }
  for (auto &one : memory) require(one->device == device(), "the memory is another device's");
  made.memory.assign(memory.begin(), memory.end());
  return made;
}

Launch prepare(const CUDA_KERNEL_NODE_PARAMS *p) {
  require(!p->kern && !p->ctx, "fields that the manual leaves unused are set");
  return prepare(p->func, {p->gridDimX, p->gridDimY, p->gridDimZ},
                 {p->blockDimX, p->blockDimY, p->blockDimZ}, p->sharedMemBytes, p->kernelParams, p->extra);
}

// The last node goes first, as far as its edges allow, so that a missing edge gives a wrong result.
void run_graph(const std::vector<Node> &nodes) {
  std::vector<bool> ran(nodes.size());
  std::function<void(size_t)> run = [&](size_t i) {
    if (ran[i]) return;
    std::for_each(nodes[i].follows.rbegin(), nodes[i].follows.rend(), run);
    nodes[i].launch.run(), ran[i] = true;
  };
  for (size_t i = nodes.size(); i--;) run(i);
}
}  // namespace

void report(const std::string &finding) { s.findings += finding + "\n"; }

#define CHECKED(...) { return checked(__func__, [&] { __VA_ARGS__ }); }

CUresult cuDriverGetVersion(int *version) { return *version = s.version, CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
  if (s.capabilities.empty()) return CUDA_ERROR_NO_DEVICE;
  if (!s.process) s.process = getpid();
  CHECKED(require(!flags, "the flags must be 0");)
}

CUresult cuDeviceGetCount(int *count) CHECKED(*count = s.capabilities.size();)

CUresult cuDeviceGet(CUdevice *found, int ordinal) CHECKED(capability(*found = ordinal);)

CUresult cuDeviceGetName(char *name, int room, CUdevice of) CHECKED(
  capability(of), snprintf(name, room, "Emulated GPU");)

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute asked, CUdevice of) CHECKED(
  switch (int number = capability(of); asked) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = number / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = number % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 4; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = most_shared(number); break;
    default: require(false, "this attribute is not emulated");
  })

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice of) CHECKED(
  capability(of), s.retained.insert(of), *context = CUcontext(size_t(of) + 1);)

CUresult cuCtxPushCurrent(CUcontext context) CHECKED(
  require(s.retained.count(size_t(context) - 1), "no such context", CUDA_ERROR_INVALID_CONTEXT);
  contexts.push_back(size_t(context) - 1);)

CUresult cuCtxPopCurrent(CUcontext *context) CHECKED(
  *context = CUcontext(size_t(device()) + 1), contexts.pop_back();)

CUresult cuCtxGetCurrent(CUcontext *context) CHECKED(
  *context = CUcontext(contexts.empty() ? 0 : size_t(device()) + 1);)

CUresult cuCtxSynchronize() CHECKED(
  auto all = s.destroyed;
  for (auto &entry : s.streams) all.push_back(entry.second);
  std::erase_if(all, [mine = device()](auto &stream) { return stream->device != mine; });
  for (auto &stream : all) stream->run_until(stream->submitted);
  std::erase_if(s.destroyed, [](auto &stream) { return stream->queued.empty(); });)

CUresult cuMemAlloc(CUdeviceptr *start, size_t size) CHECKED(*start = size_t(allocate(size, false));)

CUresult cuMemFree(CUdeviceptr start) CHECKED(release((char *)start, false);)

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) CHECKED(
  require(!flags, "these flags are not emulated"), *start = allocate(size, true);)

CUresult cuMemFreeHost(void *start) CHECKED(release((char *)start, true);)

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream)
  CHECKED(copy(target, false, size_t(source), true, size, stream);)

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream)
  CHECKED(copy(size_t(target), true, source, false, size, stream);)

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream)
  CHECKED(copy(target, false, source, false, size, stream);)

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t size, CUstream stream) CHECKED(
  auto memory = range(target, size, false);
  own(s.streams, stream)->submit(
      [=] { with_memory({memory}, [=] { memset((void *)target, byte, size); }); });)

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute asked, CUdeviceptr address) CHECKED(
  auto found = allocation_at(address);
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  switch (asked) {
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = found->device; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(char **)value = found->start; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = found->size; break;
    default: require(false, "this attribute is not emulated");
  }
  return CUDA_SUCCESS;)

// The default streams are no valid handles here, since they would order our work with everyone's.
CUresult cuStreamCreate(CUstream *stream, unsigned flags) CHECKED(
  require(flags == CU_STREAM_NON_BLOCKING, "the stream would wait for the default one");
  return s.streams.add(stream, {device()});)

CUresult cuStreamDestroy(CUstream stream) CHECKED(
  if (auto found = own(s.streams, stream); !found->queued.empty()) s.destroyed.push_back(found);
  return destroy(s.streams, stream);)

CUresult cuStreamSynchronize(CUstream stream) CHECKED(
  auto found = own(s.streams, stream);
  found->run_until(found->submitted);)

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) CHECKED(
  require(!flags, "these flags are not emulated");
  own(s.streams, stream)->submit([point = find(s.events, event)->point] { point.wait(); });)

CUresult cuEventCreate(CUevent *event, unsigned flags) CHECKED(
  require(!(flags & ~(CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC)), "unknown flags");
  return s.events.add(event, {device(), !(flags & CU_EVENT_DISABLE_TIMING)});)

CUresult cuEventRecord(CUevent event, CUstream stream) CHECKED(
  auto found = own(s.events, event);
  auto on = own(s.streams, stream);
  auto time = found->time = make_shared<std::chrono::steady_clock::time_point>();
  on->submit([time] { *time = std::chrono::steady_clock::now(); });
  found->point = {on, on->submitted}, found->asked = false;)

// Work is never done when it is first asked about, and always the second time.
CUresult cuEventQuery(CUevent event) CHECKED(
  auto found = find(s.events, event);
  if (std::exchange(found->asked, true)) found->point.wait();
  return found->point.reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;)

CUresult cuEventSynchronize(CUevent event) CHECKED(find(s.events, event)->point.wait();)

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) CHECKED(
  for (auto &one : {own(s.events, start), own(s.events, end)}) {
    require(one->timed && one->time, "the event has no time", CUDA_ERROR_INVALID_HANDLE);
    require(one->point.reached(), "the event is still to come", CUDA_ERROR_NOT_READY);
  }
  auto passed = *s.events[end]->time - *s.events[start]->time;
  *milliseconds = std::chrono::duration<float, std::milli>(passed).count();)

CUresult cuEventDestroy(CUevent event) CHECKED(return destroy(s.events, event);)

CUresult cuModuleLoadData(CUmodule *module, const void *cubin) {
  char path[4096];  // it is built without the lock, since Python may free something meanwhile
  CUresult built = contexts.empty() ? CUDA_SUCCESS : s.build(cubin, capability(device()), path, sizeof path);
  CHECKED(
    device(), require(!built, "the cubin does not load on this device", built);
    void *library = dlopen(path, RTLD_NOW);
    require(library, library ? "" : dlerror(), CUDA_ERROR_INVALID_IMAGE);
    return s.modules.add(module, {device(), library});)
}

CUresult cuModuleUnload(CUmodule module) CHECKED(
  own(s.modules, module)->unloaded = true;
  std::erase_if(s.functions, [](auto &entry) { return entry.second->module->unloaded; });
  return destroy(s.modules, module);)

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *symbol) CHECKED(
  auto found = own(s.modules, module);
  auto kernel = (const Kernel *)dlsym(found->library, (std::string("described_") + symbol).c_str());
  require(kernel, "the cubin has no such kernel", CUDA_ERROR_NOT_FOUND);
  return s.functions.add(function, {found, kernel, USUAL_SHARED - kernel->shared_bytes});)

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute asked, CUfunction function) CHECKED(
  switch (auto kernel = find(s.functions, function)->kernel; device(), asked) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = kernel->most_threads; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = kernel->shared_bytes; break;
    default: require(false, "this attribute is not emulated");
  })

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute asked, int value) CHECKED(
  auto found = (device(), find(s.functions, function));
  require(asked == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "this attribute is not emulated");
  require(unsigned(value + found->kernel->shared_bytes) <= most_shared(capability(device())), "too much shared memory");
  found->most_dynamic_shared = value;)

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned width,
                        unsigned height, unsigned depth, unsigned shared, CUstream stream,
                        void **passed, void **extra) CHECKED(
  auto launch = prepare(function, {x, y, z}, {width, height, depth}, shared, passed, extra);
  own(s.streams, stream)->submit([launch] { launch.run(); });)

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) CHECKED(
  require(!flags, "the flags must be 0");
  return s.graphs.add(graph, {device()});)

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *earlier,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *described) CHECKED(
  auto found = own(s.graphs, graph);
  Node made{prepare(described), {}, device(), graph, found->nodes.size()};
  require(std::set(earlier, earlier + count).size() == count, "a dependency is there twice");
  for (size_t i = 0; i < count; i++) {
    require(own(s.nodes, earlier[i])->graph == graph, "a dependency is another graph's");
    made.follows.push_back(s.nodes[earlier[i]]->position);
  }
  s.nodes.add(node, made), found->nodes.push_back(*node);)

CUresult cuGraphDestroy(CUgraph graph) CHECKED(
  for (auto node : own(s.graphs, graph)->nodes) s.nodes.erase(node);
  return destroy(s.graphs, graph);)

CUresult cuGraphInstantiateWithFlags(CUgraphExec *runnable, CUgraph graph, unsigned long long flags) CHECKED(
  require(!flags, "these flags are not emulated");
  Runnable made{device(), graph};
  for (auto node : own(s.graphs, graph)->nodes) made.nodes.push_back(*s.nodes[node]);
  return s.runnables.add(runnable, made);)

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec runnable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *described) CHECKED(
  auto found = own(s.runnables, runnable);
  require(own(s.nodes, node)->graph == found->graph, "the node is another graph's");
  found->nodes.at(s.nodes[node]->position).launch = prepare(described);)

// It follows its own last launch, and later changes do not reach it.
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) CHECKED(
  auto found = own(s.runnables, runnable);
  auto on = own(s.streams, stream);
  for (auto &node : found->nodes)
    for (auto &one : node.launch.memory) require(!one->freed, "a node's memory has been freed");
  on->submit([nodes = found->nodes, last = found->last] { last.wait(), run_graph(nodes); });
  found->last = {on, on->submitted};)

CUresult cuGraphExecDestroy(CUgraphExec runnable) CHECKED(return destroy(s.runnables, runnable);)

// Each call is exported under the name that the header gives its current version.
CUresult cuGetProcAddress(const char *name, void **found, int, cuuint64_t, CUdriverProcAddressQueryResult *) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *found = dlsym(self, (name + std::string("_v2")).c_str()) ?: dlsym(self, name);
  return CUDA_SUCCESS;
}

extern "C" {
void emulated_start(int version, const int *capabilities, int count, decltype(s.build) build) {
  s.version = version, s.capabilities.assign(capabilities, capabilities + count), s.build = build;
}

const char *emulated_findings() {
  std::lock_guard held(s.lock);
  return (s.handed = std::exchange(s.findings, "")).c_str();
}

long emulated_calls(const char *name) {
  std::lock_guard held(s.lock);
  return s.calls[name] + s.calls[name + std::string("_v2")];
}

void emulated_fail_once(const char *name, CUresult status) {
  std::lock_guard held(s.lock);
  s.failing.clear();
  std::string current = name + std::string("_v2");
  if (status) s.failing[dlsym(RTLD_DEFAULT, current.c_str()) ? current : name] = status;
}
}
