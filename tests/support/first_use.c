/* The calls that prime cuBLAS and cuDNN. Each is appended to the file FAKE_LOG, as in driver.c,
   with 1 if it was made in the main thread. FAKE_FIRST_USE names one that fails, and
   FAKE_FIRST_USE_MS is how long each takes. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int called(const char *name) {
    const char *failing = getenv("FAKE_FIRST_USE");
    if (getenv("FAKE_FIRST_USE_MS")) usleep(1000 * atoi(getenv("FAKE_FIRST_USE_MS")));
    FILE *file = fopen(getenv("FAKE_LOG"), "a");
    fprintf(file, "%d %s %d\n", (int)getpid(), name, gettid() == getpid());
    fclose(file);
    return failing && !strcmp(failing, name) ? 7 : 0;
}

/* A handle is the address of its kind, so that one of the wrong kind is refused. */
#define KIND(kind, create, destroy) \
    static char kind; \
    int create(void **handle) { return *handle = &kind, called(__func__); } \
    int destroy(void *handle) { return handle == &kind ? called(__func__) : 1; }

KIND(blas, cublasCreate_v2, cublasDestroy_v2)
KIND(dnn, cudnnCreate, cudnnDestroy)
KIND(tensor, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)
KIND(filter, cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)
KIND(convolution, cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor)

int cublasSetStream_v2(void *handle) { return handle == &blas ? called(__func__) : 1; }
int cublasSetMathMode(void *handle) { return handle == &blas ? called(__func__) : 1; }
int cublasSgemm_v2(void *handle) { return handle == &blas ? called(__func__) : 1; }
int cudnnSetTensor4dDescriptor(void *it) { return it == &tensor ? called(__func__) : 1; }
int cudnnSetFilter4dDescriptor(void *it) { return it == &filter ? called(__func__) : 1; }
int cudnnSetConvolution2dDescriptor(void *it) { return it == &convolution ? called(__func__) : 1; }

int cudnnGetConvolutionForwardAlgorithm_v7(void *handle, void *x, void *w, void *conv, void *y) {
    int sound = handle == &dnn && x == &tensor && w == &filter && conv == &convolution && y == &tensor;
    return sound ? called(__func__) : 1;
}
