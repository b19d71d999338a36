/* A CUDA driver that does nothing, in place of libcuda, for the few calls that go around the runtime. */
#include <stdlib.h>

#include "cards.h"

struct Page {
  int card;
  size_t size;
};

int cuMemCreate(struct Page **page, size_t size) {
  if (!card_take(current_card(), size)) return OUT_OF_MEMORY;
  *page = malloc(sizeof **page);
  **page = (struct Page){current_card(), size};
  return 0;
}

int cuMemRelease(struct Page *page) {
  card_give_back(page->card, page->size);
  free(page);
  return 0;
}

int cuMemAddressReserve(uintptr_t *address, size_t size) { return *address = card_addresses(current_card(), size), 0; }
int cuMemGetAllocationGranularity(size_t *size) { return *size = 2 << 20, 0; }
int cuCtxGetCurrent(void **context) { return *context = (void *)(1L + current_card()), 0; }
int cuDeviceGet(int *device, int card) { return *device = card, 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = card_attribute(attribute), 0; }
int cuDevicePrimaryCtxGetState(int card, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "refused by the null driver", 0; }
int cuModuleLoadData(void **module) { return *module = new_handle(), 0; }
int cuModuleGetFunction(void **function) { return *function = new_handle(), 0; }

/* With these, Triton loads and launches the kernels that it builds. Each has 32 registers, and spills none. */
enum { MOST_THREADS = 0, REGISTERS = 4 };
int cuFuncGetAttribute(int *value, int attribute) {
  return *value = attribute == MOST_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0, 0;
}
int cuPointerGetAttribute(void **found, int attribute, void *address) { return *found = address, 0; }
int cuModuleLoad(void **module) { return *module = new_handle(), 0; }
int cuCtxGetDevice(int *card) { return *card = current_card(), 0; }
int cuLaunchKernel(void) { return card_launch(NULL, NULL); }
/* A kernel that gets this map can reach the tensor. */
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *tensor) { return card_write(tensor, NULL, 0); }

SAME_AS(cuLaunchKernel, cuLaunchKernelEx)
SAME_AS(cuModuleLoadData, cuModuleLoadDataEx)

SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRelease)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemUnmap)
