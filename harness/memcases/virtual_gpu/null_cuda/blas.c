/* The matrix products of cuBLAS and cuBLASLt, doing nothing. The real ones have the CUDA runtime linked in. */
#include <string.h>

#include "cards.h"

int cublasCreate_v2(void **handle) { return *handle = new_handle(), 0; }
int cublasGetMathMode(void *handle, int *mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { return *mode = 0, 0; }

SAME_AS(cublasCreate_v2, cublasLtCreate)

/* It finds one algorithm, which needs no workspace. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithm, int *found) {
  enum { SIZE_OF_RESULT = 96 };
  memset(algorithm, 0, SIZE_OF_RESULT);
  return *found = 1, 0;
}

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

/* An attribute may be the address of a tensor that the product writes. */
#define DESCRIPTOR(name)                                                                  \
  SAME_AS(cublasCreate_v2, name##Create)                                                  \
  SUCCEEDS(name##Destroy)                                                                 \
  int name##SetAttribute(void *descriptor, int attribute, const void *value, size_t size) { \
    return card_write(NULL, value, size);                                                 \
  }

DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatmulPreference)
DESCRIPTOR(cublasLtMatrixLayout)

/* Each argument is an integer or a pointer, and no product has more than 24. The rest are the caller's own stack. */
#define EIGHT(type, x) type x##0, type x##1, type x##2, type x##3, type x##4, type x##5, type x##6, type x##7
#define PRODUCT(name)                                                     \
  int name(EIGHT(long, a), EIGHT(long, b), EIGHT(long, c)) {              \
    const long words[] = {EIGHT(, a), EIGHT(, b), EIGHT(, c)};            \
    return card_multiply(#name, words, sizeof words);                     \
  }
#define PRODUCTS(type)               \
  PRODUCT(cublas##type##gemm_v2)     \
  PRODUCT(cublas##type##gemv_v2)     \
  PRODUCT(cublas##type##gemmBatched) \
  PRODUCT(cublas##type##gemmStridedBatched)

PRODUCTS(S)
PRODUCTS(D)
PRODUCTS(C)
PRODUCTS(Z)
PRODUCT(cublasGemmBatchedEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasHgemm)
PRODUCT(cublasHgemmBatched)
PRODUCT(cublasHgemmStridedBatched)
PRODUCT(cublasLtMatmul)
PRODUCT(cublasSgemmEx)
