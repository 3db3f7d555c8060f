// A stand-in for the CUDA runtime. The card's memory is the host's, and kernels.py has its kernels.
//
// Copies from and to pinned memory finish as late as a real card may finish them, so code that
// forgets to wait reads wrong values here too. Kernels finish at once.

#include <driver_types.h>
#include <sys/mman.h>

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <vector>

extern "C" {
// The tests read and set these. All but `card_unordered` are in bytes.
long card_total = 8L << 30, card_used, card_pinned;
long card_sent, card_fetched, card_pageable;  // Over the bus, and the part that was not pinned.
long card_unordered;  // Uploads that could overtake an earlier kernel of another stream.
}

namespace {

struct Block { size_t size; cudaMemoryType kind; };
struct Event { long stream = 0, time = 0; };
struct Copy {
  long stream, time;
  void *to;
  const void *from;
  size_t size;
  std::vector<char> fetched;  // For a download: what the card held when the stream got there.
  bool is_upload() const { return fetched.empty(); }
};

std::recursive_mutex mutex;
#define LOCK std::lock_guard<std::recursive_mutex> lock(mutex)
// These are never destroyed, because torch frees memory while the process ends.
auto &blocks = *new std::map<const char *, Block>;
auto &pending = *new std::list<Copy>;
auto &waited_until = *new std::map<long, long>;  // For each stream, the latest event it waited for.
long now = 1, streams;
Event last_kernel;
thread_local int last_error;

cudaMemoryType kind_of(const void *pointer) {
  LOCK;
  auto after = blocks.upper_bound(static_cast<const char *>(pointer));
  if (after == blocks.begin()) return cudaMemoryTypeUnregistered;
  auto &[start, block] = *--after;
  return pointer < start + block.size ? block.kind : cudaMemoryTypeUnregistered;
}

long &counter_of(cudaMemoryType kind) { return kind == cudaMemoryTypeHost ? card_pinned : card_used; }

int allocate(void **pointer, size_t size, cudaMemoryType kind) {
  LOCK;
  if (kind == cudaMemoryTypeDevice && card_used + long(size) > card_total)
    return last_error = cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  blocks[static_cast<char *>(*pointer)] = {size, kind};
  counter_of(kind) += size;
  return 0;
}

// Finishes the copies that `is_due` selects, in their order.
template <typename Test> int finish(Test is_due) {
  LOCK;
  pending.remove_if([&](const Copy &copy) {
    if (!is_due(copy)) return false;
    std::memcpy(copy.to, copy.is_upload() ? copy.from : copy.fetched.data(), copy.size);
    return true;
  });
  return 0;
}

bool precedes(const Copy &copy, Event event) {
  return copy.stream == event.stream && copy.time <= event.time;
}
int wait_on_host(Event event) { return finish([&](auto &copy) { return precedes(copy, event); }); }
int wait_on_card(Event event) {
  return finish([&](auto &copy) { return copy.is_upload() && precedes(copy, event); });
}

}  // namespace

extern "C" {

// kernels.py calls this before each kernel.
void card_launch(long stream) { LOCK; wait_on_card(last_kernel = {stream, now++}); }

int cudaDeviceSynchronize() { return finish([](auto &) { return true; }); }
int cudaStreamSynchronize(long stream) { return wait_on_host({stream, now}); }
int cudaStreamCreateWithPriority(long *stream) { LOCK; *stream = streams += 64; return 0; }
int cudaStreamWaitEvent(long stream, Event *event) {
  LOCK;
  waited_until[stream] = std::max(waited_until[stream], event->time);
  return wait_on_card(*event);
}

int cudaEventCreateWithFlags(Event **event) { *event = new Event; return 0; }
int cudaEventDestroy(Event *event) { delete event; return 0; }
int cudaEventRecord(Event *event, long stream) { LOCK; *event = {stream, now++}; return 0; }
int cudaEventRecordWithFlags(Event *event, long stream) { return cudaEventRecord(event, stream); }
int cudaEventSynchronize(Event *event) { return wait_on_host(*event); }
int cudaEventQuery(Event *event) {
  LOCK;
  for (auto &copy : pending)
    if (precedes(copy, *event)) return cudaErrorNotReady;
  return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, long stream) {
  LOCK;
  bool is_upload = kind == cudaMemcpyHostToDevice, is_download = kind == cudaMemcpyDeviceToHost;
  bool is_pinned = kind_of(is_upload ? from : to) == cudaMemoryTypeHost;
  if (is_upload || is_download) {
    (is_upload ? card_sent : card_fetched) += size;
    card_pageable += is_pinned ? 0 : size;
  }
  if (is_upload && is_pinned) {
    card_unordered += last_kernel.stream != stream && last_kernel.time > waited_until[stream];
    pending.push_back({stream, now++, to, from, size, {}});
    return 0;
  }
  wait_on_card({stream, now});
  auto *bytes = static_cast<const char *>(from);
  if (is_download && is_pinned && size)
    pending.push_back({stream, now++, to, from, size, {bytes, bytes + size}});
  else
    std::memmove(to, from, size);
  return 0;
}

int cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeHost); }
int cudaFree(void *pointer) {
  LOCK;
  auto found = blocks.find(static_cast<char *>(pointer));
  if (found == blocks.end()) return 0;
  cudaDeviceSynchronize();
  counter_of(found->second.kind) -= found->second.size;
  munmap(pointer, found->second.size + 1);
  blocks.erase(found);
  return 0;
}
int cudaFreeHost(void *pointer) { return cudaFree(pointer); }
int cudaMemGetInfo(size_t *free, size_t *total) {
  *free = std::max(card_total - card_used, 0L), *total = card_total;
  return 0;
}
int cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = {};
  attributes->type = kind_of(pointer);
  return 0;
}

// What torch asks about the card.
int cudaGetDeviceProperties(cudaDeviceProp *card) {
  *card = {};
  std::strcpy(card->name, "Stand-in");
  card->major = 8, card->totalGlobalMem = card_total, card->multiProcessorCount = 108;
  card->warpSize = 32, card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 2048;
  return 0;
}
int cudaGetDeviceProperties_v2(cudaDeviceProp *card) { return cudaGetDeviceProperties(card); }
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *index) { return *index = 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *most = -3; return *least = 0; }
int cudaStreamIsCapturing(long, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(long, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v2(long, int *status) { return *status = 0; }
int cuDevicePrimaryCtxGetState(int, int *flags, int *is_active) { *is_active = 1; return *flags = 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() { int error = last_error; last_error = 0; return error; }
int cudaLaunchKernel() { return last_error = cudaErrorNoKernelImageForDevice; }

#define DOES_NOTHING(name) int name() { return 0; }
DOES_NOTHING(cudaSetDevice) DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

// torch's libraries do not load unless the driver has these.
#define UNSUPPORTED(name) int name() { return cudaErrorNotSupported; }
UNSUPPORTED(cuCtxCreate_v2) UNSUPPORTED(cuDeviceGet) UNSUPPORTED(cuDeviceGetAttribute)
UNSUPPORTED(cuDevicePrimaryCtxRetain) UNSUPPORTED(cuFuncGetAttribute) UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuFuncSetCacheConfig) UNSUPPORTED(cuGetErrorString) UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLaunchCooperativeKernel) UNSUPPORTED(cuLinkAddData_v2) UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2) UNSUPPORTED(cuModuleGetFunction) UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleLoadData) UNSUPPORTED(cuModuleLoadDataEx) UNSUPPORTED(cuModuleLoadFatBinary)
UNSUPPORTED(cuModuleUnload) UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuPointerGetAttribute) UNSUPPORTED(cuTensorMapEncodeTiled)
}
