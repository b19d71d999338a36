/* Stands in for cuBLAS and cuBLASLt. */

#include "alone.h"

int cublasCreate_v2(void **handle) { return *handle = new_handle(), 0; }
int cublasLtCreate(void **handle) { return *handle = new_handle(), 0; }
int cublasGetMathMode(void *handle, int *mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { return *mode = 0, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
  return *found = 1, 0;
}

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

#define DESCRIPTOR(name)                                                \
  int name##Create(void **handle) { return *handle = new_handle(), 0; } \
  SUCCEEDS(name##SetAttribute)                                          \
  SUCCEEDS(name##Destroy)

DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatmulPreference)
DESCRIPTOR(cublasLtMatrixLayout)

LOGGED(cublasDotEx)
LOGGED(cublasGemmEx)
LOGGED(cublasGemmStridedBatchedEx)
LOGGED(cublasLtMatmul)
LOGGED(cublasSgemmEx)
LOGGED(cublasSdot_v2)
LOGGED(cublasDdot_v2)
LOGGED(cublasSgemm_v2)
LOGGED(cublasSgemmStridedBatched)
LOGGED(cublasSgemv_v2)
LOGGED(cublasDgemm_v2)
LOGGED(cublasDgemmStridedBatched)
LOGGED(cublasDgemv_v2)
LOGGED(cublasCgemm_v2)
LOGGED(cublasCgemmStridedBatched)
LOGGED(cublasCgemv_v2)
LOGGED(cublasZgemm_v2)
LOGGED(cublasZgemmStridedBatched)
LOGGED(cublasZgemv_v2)
