#pragma once
#include "clock.h"
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

// The driver and NCCL both return 0 for success.
#define CHECK(call)                                                                   \
  do {                                                                                \
    int status = (int)(call);                                                         \
    if (status != 0) {                                                                \
      fprintf(stderr, "%s:%d: %s returned %d\n", __FILE__, __LINE__, #call, status);  \
      _Exit(1);                                                                       \
    }                                                                                 \
  } while (0)

// The context is current only inside a peer, so that the module finds the thread as a plain script would leave it.
void gpu_enter(void);
void gpu_leave(void);
