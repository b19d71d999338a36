/* What the do-nothing runtime needs in order to run alone, with no virtual GPU beneath it. */
#pragma once

#include "cards.h"

/* As SUCCEEDS, but named on standard error when NULL_CUDA_LOG is set. */
#define LOGGED(name) \
  int name(void) {   \
    note(#name);     \
    return 0;        \
  }

void note(const char *call);
