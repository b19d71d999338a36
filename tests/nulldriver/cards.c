/* Cards that hold no data: a count of bytes in use, and addresses that nothing may read. */
#include "alone.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Card N hands out addresses downwards from (N + 1) << 56, where no host memory lies. */
#define CARD_SHIFT 56
#define MAX_CARDS 16
#define ADDRESS_STEP ((size_t)2 << 20)

static __thread int current;
static atomic_size_t in_use[MAX_CARDS], addresses_used[MAX_CARDS];

static long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

void note(const char *call) {
  if (getenv("NULL_CUDA_LOG")) fprintf(stderr, "null cuda: %s\n", call);
}

int card_count(void) {
  long count = setting("NULL_CUDA_CARDS", 1);
  return count < MAX_CARDS ? count : MAX_CARDS;
}

int current_card(void) { return current; }
void choose_card(int card) { current = card; }

static size_t card_total(void) { return setting("NULL_CUDA_TOTAL", 80L << 30); }

size_t card_free(int card) { return card_total() - setting("NULL_CUDA_CONTEXT", 0) - in_use[card]; }

/* torch holds a lock for each card around its calls, so the check and the addition needn't be one step. */
int card_take(int card, size_t size) {
  if (size > card_free(card)) return 0;
  in_use[card] += size;
  return 1;
}

void card_give_back(int card, size_t size) { in_use[card] -= size; }

uintptr_t card_addresses(int card, size_t size) {
  size_t below = addresses_used[card] += (size + ADDRESS_STEP - 1) / ADDRESS_STEP * ADDRESS_STEP;
  return ((uintptr_t)(card + 1) << CARD_SHIFT) - below;
}

int card_holding(const void *address) {
  return (uintptr_t)address >> (CARD_SHIFT - 1) ? (int)((uintptr_t)address >> CARD_SHIFT) : -1;
}

/* Per multiprocessor, from the table of compute capabilities in NVIDIA's CUDA C++ Programming Guide. The numbers of
   multiprocessors are those of a V100, T4, A100, A10, L4, H100 SXM, B200 and RTX 5090. */
static const struct Limits {
  int capability, multiprocessors, threads, blocks, shared_kib, shared_per_block_kib;
} LIMITS[] = {
    {70, 80, 2048, 32, 96, 96},   {75, 40, 1024, 16, 64, 64},  {80, 108, 2048, 32, 164, 163},
    {86, 72, 1536, 16, 100, 99}, {89, 58, 1536, 24, 100, 99}, {90, 132, 2048, 32, 228, 227},
    {100, 148, 2048, 32, 228, 227}, {120, 170, 1536, 24, 100, 99},
};

struct Card card_model(void) {
  const long capability = setting("NULL_CUDA_CAPABILITY", 80);
  const struct Limits *limits = LIMITS;
  for (size_t row = 0; row < sizeof LIMITS / sizeof *LIMITS; row++)
    if (LIMITS[row].capability <= capability) limits = &LIMITS[row];
  return (struct Card){
      card_total(), capability, setting("NULL_CUDA_MULTIPROCESSORS", limits->multiprocessors), limits->threads,
      limits->blocks, limits->shared_kib << 10, limits->shared_per_block_kib << 10,
      /* These four are an A100-80GB's on every card. */
      40 << 20, 1410000, 1593000, 5120, "Null GPU"};
}

/* Work finishes at once, and whatever is copied from a card reads as zeros. */
int card_read(void *target, const void *source, size_t size) { return memset(target, 0, size), 0; }
int card_write(void *target, const void *source, size_t size) { return 0; }
int card_launch(const void *kernel, void **arguments) { return 0; }
int card_multiply(const char *function, const long *arguments, size_t size) { return note(function), 0; }
int card_refuse(const char *function, const void *caller) { return NOT_SUPPORTED; }

LOGGED(cublasDotEx)
LOGGED(cublasSdot_v2)
LOGGED(cublasDdot_v2)

int cudaGetDeviceCount(int *count) { return *count = card_count(), 0; }
int cuDriverGetVersion(int *version) { return *version = RUNTIME_VERSION, 0; }

SUCCEEDS(cuInit)

/* Some releases refuse to start unless these exist. They are for memory that processes share. */
#define REFUSES(name) \
  int name(void) { return NOT_SUPPORTED; }

REFUSES(cuMemExportToShareableHandle)
REFUSES(cuMemImportFromShareableHandle)
REFUSES(cuMemsetD32Async)
REFUSES(cuMulticastAddDevice)
REFUSES(cuMulticastBindMem)
REFUSES(cuMulticastCreate)
REFUSES(cuStreamWriteValue32)

/* NVML, which the out-of-memory message asks. The first two fields of nvmlProcessInfo_t, in all its versions. */
struct Process {
  unsigned pid;
  unsigned long long memory;
};

int nvmlDeviceGetComputeRunningProcesses(void *card, unsigned *count, struct Process *processes) {
  *count = 1;
  *processes = (struct Process){getpid(), card_total() - card_free(current)};
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = card_count(), 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **card) { return *card = new_handle(), 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = RUNTIME_VERSION, 0; }

SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
