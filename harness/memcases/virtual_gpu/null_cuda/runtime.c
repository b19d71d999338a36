/* A CUDA runtime that does nothing, in place of libcudart. It keeps to the public API, and work finishes at once. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cards.h"

void *new_handle(void) {
  static atomic_size_t used;
  return (void *)(0x10000 + 0x100 * ++used);
}

/* The runtime and the driver number their attributes alike. */
int card_attribute(int attribute) {
  const struct Card card = card_model();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card.capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return card.capability % 10;
    case cudaDevAttrMultiProcessorCount: return card.multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.threads;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return card.blocks;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card.shared;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.shared_per_block;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrUnifiedAddressing: return 1;
    case cudaDevAttrL2CacheSize: return card.l2_cache;
    case cudaDevAttrClockRate: return card.core_khz;
    case cudaDevAttrMemoryClockRate: return card.memory_khz;
    case cudaDevAttrGlobalMemoryBusWidth: return card.bus_bits;
    default: return 0;
  }
}

static struct Allocation {
  void *address;
  size_t size;
  struct Allocation *next;
} *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

int cudaMalloc(void **address, size_t size) {
  if (!card_take(current_card(), size)) return cudaErrorMemoryAllocation;
  *address = (void *)card_addresses(current_card(), size);
  struct Allocation *added = malloc(sizeof *added);
  pthread_mutex_lock(&allocations_lock);
  *added = (struct Allocation){*address, size, allocations};
  allocations = added;
  pthread_mutex_unlock(&allocations_lock);
  return cudaSuccess;
}

int cudaFree(void *address) {
  pthread_mutex_lock(&allocations_lock);
  struct Allocation **link = &allocations;
  while (*link && (*link)->address != address) link = &(*link)->next;
  struct Allocation *found = *link;
  if (found) *link = found->next;
  pthread_mutex_unlock(&allocations_lock);
  if (found) card_give_back(card_holding(address), found->size);
  int status = found || !address ? cudaSuccess : cudaErrorInvalidValue;
  free(found);
  return status;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *available = card_free(current_card());
  *total = card_model().total;
  return cudaSuccess;
}

int cudaHostAlloc(void **address, size_t size) {
  return posix_memalign(address, 4096, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cudaFreeHost(void *address) {
  free(address);
  return cudaSuccess;
}

int cudaMemcpy(void *target, const void *source, size_t size) {
  if (card_holding(target) >= 0) return card_write(target, source, size);
  if (card_holding(source) >= 0) return card_read(target, source, size);
  return memmove(target, source, size), cudaSuccess;
}

int cudaMemcpy2D(char *target, size_t target_pitch, const char *source, size_t pitch, size_t width, size_t rows) {
  if (card_holding(target) >= 0 && card_holding(source) >= 0) return card_write(target, source, width);
  int status = cudaSuccess;
  for (size_t row = 0; row < rows && !status; row++)
    status = cudaMemcpy(target + row * target_pitch, source + row * pitch, width);
  return status;
}

int cudaMemcpyPeerAsync(void *target, int to, void *source, int from, size_t size) {
  return card_write(target, source, size);
}

int cudaMemcpyToSymbol(void *symbol, const void *source, size_t size) { return card_write(NULL, source, size); }

int cudaMemset(void *target, int value, size_t size) {
  return card_holding(target) >= 0 ? card_write(target, NULL, size) : (memset(target, value, size), cudaSuccess);
}

int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments) {
  return card_launch(kernel, arguments);
}

int cudaLaunchKernelExC(void *settings, const void *kernel, void **arguments) { return card_launch(kernel, arguments); }
int __cudaGetKernel(const void **handle, const void *kernel) { return *handle = kernel, 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, void *address) {
  int card = card_holding(address);
  *found = (struct cudaPointerAttributes){0};
  if (card >= 0)
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice, .device = card, .devicePointer = address};
  return cudaSuccess;
}

int cudaSetDevice(int card) {
  if (card < 0 || card >= card_count()) return cudaErrorInvalidDevice;
  choose_card(card);
  return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *found, int card) {
  memset(found, 0, sizeof *found);
  snprintf(found->name, sizeof found->name, "%s", card_model().name);
  found->totalGlobalMem = card_model().total;
  found->pciBusID = card;
  found->major = card_attribute(cudaDevAttrComputeCapabilityMajor);
  found->minor = card_attribute(cudaDevAttrComputeCapabilityMinor);
  found->multiProcessorCount = card_attribute(cudaDevAttrMultiProcessorCount);
  found->maxThreadsPerMultiProcessor = card_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  found->maxBlocksPerMultiProcessor = card_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  found->sharedMemPerMultiprocessor = card_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  found->sharedMemPerBlockOptin = card_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  found->sharedMemPerBlock = card_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  found->regsPerBlock = card_attribute(cudaDevAttrMaxRegistersPerBlock);
  found->regsPerMultiprocessor = card_attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  found->maxThreadsPerBlock = card_attribute(cudaDevAttrMaxThreadsPerBlock);
  found->l2CacheSize = card_attribute(cudaDevAttrL2CacheSize);
  found->memoryBusWidth = card_attribute(cudaDevAttrGlobalMemoryBusWidth);
  found->warpSize = card_attribute(cudaDevAttrWarpSize);
  found->unifiedAddressing = card_attribute(cudaDevAttrUnifiedAddressing);
  for (int axis = 0; axis < 3; axis++) {
    found->maxThreadsDim[axis] = card_attribute(cudaDevAttrMaxBlockDimX + axis);
    found->maxGridSize[axis] = card_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

/* CUB picks its tile sizes, and so its scratch space, by the architecture that a kernel was compiled for. */
int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  memset(found, 0, sizeof *found);
  found->ptxVersion = found->binaryVersion = card_model().capability;
  found->maxThreadsPerBlock = card_attribute(cudaDevAttrMaxThreadsPerBlock);
  found->maxDynamicSharedSizeBytes = card_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return cudaSuccess;
}

/* The true answer depends on the kernel's registers too, so scratch space that is sized by it is only a bound. */
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads) {
  int most = card_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  int fitting = card_attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads;
  *blocks = fitting < most ? fitting : most;
  return cudaSuccess;
}

static int unsupported(void) { return card_refuse("a function of the driver", __builtin_return_address(0)); }

/* torch looks up every driver function at once, so one that isn't here may fail only when it is called. */
static int find_in_driver(const char *name, void **function, int *status) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  *function = found ? found : (void *)unsupported;
  if (status) *status = 0;
  return cudaSuccess;
}

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *status) {
  return find_in_driver(name, function, RUNTIME_VERSION >= 12000 ? status : NULL);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
  return find_in_driver(name, function, status);
}

int cudaGetDevice(int *card) { return *card = current_card(), 0; }
int cudaDeviceGetAttribute(int *value, int attribute) { return *value = card_attribute(attribute), 0; }
int cudaDeviceCanAccessPeer(int *can) { return *can = 1, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = RUNTIME_VERSION, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamCreate(void **handle) { return *handle = new_handle(), 0; }
int cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0, 0; }
/* So slow that a benchmark runs as few times as it can. */
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 10000, 0; }

SAME_AS(cudaGetDeviceProperties, cudaGetDeviceProperties_v2)
SAME_AS(cudaHostAlloc, cudaMallocHost)
SAME_AS(cudaLaunchKernel, __cudaLaunchKernel)
SAME_AS(cudaLaunchKernel, cudaLaunchCooperativeKernel)
SAME_AS(cudaMalloc, cudaMallocAsync)
SAME_AS(cudaFree, cudaFreeAsync)
SAME_AS(cudaMemcpy, cudaMemcpyAsync)
SAME_AS(cudaMemcpy2D, cudaMemcpy2DAsync)
SAME_AS(cudaMemcpyToSymbol, cudaMemcpyToSymbolAsync)
SAME_AS(cudaMemset, cudaMemsetAsync)
SAME_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
SAME_AS(cudaRuntimeGetVersion, cudaDriverGetVersion)
SAME_AS(cudaStreamCreate, cudaEventCreate)
SAME_AS(cudaStreamCreate, cudaEventCreateWithFlags)
SAME_AS(cudaStreamCreate, cudaStreamCreateWithFlags)
SAME_AS(cudaStreamCreate, cudaStreamCreateWithPriority)

SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(cudaDeviceEnablePeerAccess)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaFuncSetCacheConfig)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)
SUCCEEDS(cudaKernelSetAttributeForDevice)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaProfilerStart)
SUCCEEDS(cudaProfilerStop)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
