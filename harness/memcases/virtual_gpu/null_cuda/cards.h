/* What the do-nothing runtime and driver ask of the GPUs beneath them.

   engine.c answers from the virtual GPU. tests/nulldriver answers alone, beneath torch's real allocator. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A call that succeeds and does nothing. C lets it be called with any arguments. */
#define SUCCEEDS(name) \
  int name(void) { return 0; }

#define SAME_AS(original, name) int name() __attribute__((alias(#original)));

/* The values of cudaError_t and CUresult, which agree. */
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };

/* All the GPUs are of one model. host_code.py fills these fields in this order. */
struct Card {
  long total, capability, multiprocessors, threads, blocks, shared, shared_per_block, l2_cache, core_khz, memory_khz,
      bus_bits;
  char name[64];
};

struct Card card_model(void);
int card_count(void);
int current_card(void);
void choose_card(int card);

size_t card_free(int card);
int card_take(int card, size_t size);
void card_give_back(int card, size_t size);
uintptr_t card_addresses(int card, size_t size);
/* -1 for the host's memory. */
int card_holding(const void *address);

/* These return an error code. `source` is null where no data is copied, and `kernel` where the driver launches. */
int card_write(void *target, const void *source, size_t size);
int card_read(void *target, const void *source, size_t size);
int card_launch(const void *kernel, void **arguments);
int card_multiply(const char *function, const long *arguments, size_t size);
int card_refuse(const char *function, const void *caller);

/* The runtime and the driver share these. */
void *new_handle(void);
int card_attribute(int attribute);
