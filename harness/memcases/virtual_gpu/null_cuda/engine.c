/* Joins the do-nothing runtime and driver to the virtual GPU, for which host_code.py answers. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unwind.h>

#include "ask.h"
#include "cards.h"

/* As in device/gpus.py. */
#define GPU_SHIFT 56
#define MOST_FRAMES 24

/* host_code.py fills these. The current GPU and stream are those of native/backend.cpp. */
struct Card memcases_card;
char memcases_refusal[1024];
int (*memcases_get_device)(void);
void (*memcases_set_device)(int);
int64_t (*memcases_stream_of)(int), (*memcases_new_stream)(void);
void (*memcases_set_stream)(int, int64_t);

struct Card card_model(void) { return memcases_card; }
int card_count(void) { return ask("count", 0, 0, 0, 0); }
int current_card(void) { return memcases_get_device ? memcases_get_device() : 0; }
void choose_card(int card) { memcases_set_device(card); }

size_t card_free(int card) { return ask("free_memory", card, 0, 0, 0); }
int card_take(int card, size_t size) { return !ask("take", card, size, 0, 0); }
void card_give_back(int card, size_t size) { ask("give_back", card, size, 0, 0); }
uintptr_t card_addresses(int card, size_t size) { return ask("addresses", card, size, 0, 0); }
int card_holding(const void *address) { return (int)((uintptr_t)address >> GPU_SHIFT) - 1; }

int card_write(void *to, const void *from, size_t size) { return ask("write", (long)to, (long)from, size, 0); }
int card_read(void *to, const void *from, size_t size) { return ask("read", (long)to, (long)from, size, 0); }
int card_multiply(const char *function, const long *words, size_t size) { return ask("multiply", (long)words, size, 0, 0); }
int card_refuse(const char *function, const void *caller) { return ask("refuse", (long)function, (long)caller, 0, 0); }

/* Where the innermost frames of the stack end. An argument that is a structure lies within one of them. */
struct Frames {
  long count;
  uintptr_t ends[MOST_FRAMES];
};

static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *noted) {
  struct Frames *frames = noted;
  frames->ends[frames->count++] = _Unwind_GetCFA(context);
  return frames->count < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

int card_launch(const void *kernel, void **arguments) {
  struct Frames frames = {0};
  _Unwind_Backtrace(note_frame, &frames);
  return ask("launch", (long)kernel, (long)arguments, (long)frames.ends, frames.count);
}

/* A runtime that is linked in statically finds the driver's functions by name, checks that the driver is no older than
   itself, and then asks for private tables. It must get that far, since only then can it be told from other callers. */
int cuGetProcAddress(const char *name, void **found) {
  *found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  return 0;
}

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
  cuGetProcAddress(name, found);
  if (status) *status = !*found;
  return 0;
}

int cuDriverGetVersion(int *version) { return *version = 99000, 0; }
int cuGetExportTable(void) { return card_refuse(__func__, __builtin_return_address(0)); }
SUCCEEDS(cuInit)

/* JAX, TensorFlow and Numba look for GPUs here. They would bring kernels and allocators of their own. */
int cuDeviceGetCount(int *count) { return *count = 0, 0; }

int cuptiGetResultString(int result, const char **text) { return *text = "a virtual GPU has no kernels to time", 0; }

SAME_AS(cuptiGetResultString, cuptiGetErrorMessage)

/* torch asks this even where it runs no host code. */
int cudaGetDeviceCount(int *count) { return *count = card_count(), 0; }

#ifdef RUNTIME_VERSION

const char *cudaGetErrorString(int error) {
  if (error == NOT_SUPPORTED) return memcases_refusal;
  if (error == OUT_OF_MEMORY) return "out of memory";
  return error == INVALID_DEVICE ? "invalid device ordinal" : error ? "invalid argument" : "no error";
}

SAME_AS(cudaGetErrorString, cudaGetErrorName)

/* Host code is never told of a CUDA graph's capture, which device/graph_pools.py follows. */
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }

SAME_AS(cudaStreamIsCapturing, cudaStreamGetCaptureInfo)
SAME_AS(cudaStreamIsCapturing, cudaStreamGetCaptureInfo_v2)
SAME_AS(cudaStreamIsCapturing, cuStreamIsCapturing)

/* The code that nvcc generates registers each kernel as its library loads. The name tells its parameters' types. */
static struct Kernel {
  const void *function;
  const char *name;
} *kernels;
static size_t kernel_count, kernel_room;
static pthread_mutex_t kernels_lock = PTHREAD_MUTEX_INITIALIZER;

void __cudaRegisterFunction(void *library, const void *function, char *on_device, const char *name) {
  pthread_mutex_lock(&kernels_lock);
  if (kernel_count == kernel_room) kernels = realloc(kernels, (kernel_room = 2 * kernel_room + 1024) * sizeof *kernels);
  kernels[kernel_count++] = (struct Kernel){function, name};
  pthread_mutex_unlock(&kernels_lock);
}

const char *memcases_kernel_name(const void *function) {
  pthread_mutex_lock(&kernels_lock);
  size_t after = kernel_count;
  while (after && kernels[after - 1].function != function) after--;
  const char *name = after ? kernels[after - 1].name : NULL;
  pthread_mutex_unlock(&kernels_lock);
  return name;
}

void *__cudaRegisterFatBinary(void) { return new_handle(); }

SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterManagedVar)
SUCCEEDS(__cudaRegisterSurface)
SUCCEEDS(__cudaRegisterTexture)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)

/* The functions of c10/cuda/CUDAStream.h, under their C++ names, since torch's would keep current streams of their own.
   A stream's handle is its number, as in cuda_api/streams.py. */
struct Stream {
  int8_t type, device;
  int64_t id;
};

static struct Stream stream_on(int8_t device, int64_t id) {
  enum { CUDA_TYPE = 1 };
  return (struct Stream){CUDA_TYPE, device < 0 ? current_card() : device, id};
}

struct Stream _ZN3c104cuda20getCurrentCUDAStreamEa(int8_t device) {
  return stream_on(device, memcases_stream_of(stream_on(device, 0).device));
}

void _ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE(struct Stream to) { memcases_set_stream(to.device, to.id); }
struct Stream _ZN3c104cuda20getDefaultCUDAStreamEa(int8_t device) { return stream_on(device, 0); }
struct Stream _ZN3c104cuda17getStreamFromPoolEia(int priority, int8_t on) { return stream_on(on, memcases_new_stream()); }
struct Stream _ZN3c104cuda21getStreamFromExternalEP11CUstream_sta(int64_t id, int8_t on) { return stream_on(on, id); }
int64_t _ZNK3c104cuda10CUDAStream6streamEv(const struct Stream *stream) { return stream->id; }

SAME_AS(_ZN3c104cuda17getStreamFromPoolEia, _ZN3c104cuda17getStreamFromPoolEba)

#endif
