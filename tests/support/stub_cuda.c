/* Enough of CUDA, cuBLAS and cuDNN for ONNX Runtime's real provider to create and run sessions.
   Nothing is computed. stub_cuda.py adds every other function, with only STATUS as its body.

   STUB_FAIL="NAME STATUS [TIMES]"  makes a function fail, always or only its first few calls.
   STUB_RESULT=FILE                 is what a copy from the GPU delivers, if it has the smoke model's size. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STATUS status_of(__func__)
/* Memory and copies are left to driver_memory.c, which counts the one and captures the other. */
#define DRIVER(function) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #function))

enum { GPUS = 2, DEVICE_TO_HOST = 2, HANDLE_SIZE = 64, ON_HOST = 1, ON_DEVICE = 2, RESULT_BYTES = 2048 };

static __thread int last_error, current_device;

static int status_of(const char *function) {
    static int failures;
    char name[128];
    int status, times = INT32_MAX;
    const char *fault = getenv("STUB_FAIL");
    if (!fault || sscanf(fault, "%127s %d %d", name, &status, &times) < 2) return 0;
    /* CUDA 13 puts two underscores before the name that launches kernels. */
    if (strcmp(name, function + strspn(function, "_")) || failures++ >= times) return 0;
    return last_error = status;
}

static int allocate(void **result, size_t size, int status) {
    *result = status ? NULL : calloc(1, size);
    return status;
}

static int take(void **result, size_t size, int type, int status) {
    return status ? (*result = NULL, status) : DRIVER(stand_in_allocate)(result, size, type);
}

static int copy(void *to, const void *from, size_t size, int direction, void *stream, int status) {
    const char *path = getenv("STUB_RESULT");
    FILE *result = path && direction == DEVICE_TO_HOST && size == RESULT_BYTES ? fopen(path, "rb") : NULL;
    if (!result || fread(to, 1, size, result) != size) DRIVER(cuMemcpyAsync)(to, from, size, stream);
    if (result) fclose(result);
    return status;
}

/* The start of cudaDeviceProp. CUDA 13 dropped clock_rate, but padding keeps the offsets. */
struct properties {
    char name[256], uuid[16], luid[8];
    unsigned luid_mask;
    size_t memory, shared_memory;
    int registers, warp_size;
    size_t pitch;
    int threads_per_block, block_size[3], grid_size[3], clock_rate;
    size_t constant_memory;
    int major, minor;
};

static int describe(struct properties *gpu, int status) {
    *gpu = (struct properties){
        .name = "Stub", .memory = 1ul << 33, .shared_memory = 1 << 16, .warp_size = 32,
        .threads_per_block = 1024, .block_size = {1024, 1024, 64},
        .grid_size = {INT32_MAX, 65535, 65535}, .major = 8, .minor = 6,
    };
    return status;
}

int cudaGetDeviceCount(int *count) { return *count = GPUS, STATUS; }
int cudaGetDevice(int *device) { return *device = current_device, STATUS; }
int cudaSetDevice(int device) { return current_device = device, STATUS; }
int cudaGetDeviceProperties(struct properties *gpu) { return describe(gpu, STATUS); }
int cudaGetDeviceProperties_v2(struct properties *gpu) { return describe(gpu, STATUS); }
int cudaMemGetInfo(size_t *available, size_t *total) { return *available = *total = 1ul << 33, STATUS; }
int cudaMalloc(void **memory, size_t size) { return take(memory, size, ON_DEVICE, STATUS); }
int cudaFree(void *memory) { return DRIVER(stand_in_free)(memory); }
int cudaMallocHost(void **memory, size_t size) { return take(memory, size, ON_HOST, STATUS); }
int cudaHostAlloc(void **memory, size_t size) { return take(memory, size, ON_HOST, STATUS); }
int cudaMemcpy(void *to, void *from, size_t size, int way) { return copy(to, from, size, way, NULL, STATUS); }
int cudaMemcpyAsync(void *to, void *from, size_t size, int way, void *on) { return copy(to, from, size, way, on, STATUS); }
int cudaStreamCreateWithFlags(void **stream) { return allocate(stream, HANDLE_SIZE, STATUS); }
int cudaEventCreateWithFlags(void **event) { return allocate(event, HANDLE_SIZE, STATUS); }
int cudaStreamEndCapture(void *stream, void **graph) { return allocate(graph, HANDLE_SIZE, STATUS); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    return DRIVER(stand_in_callbacks)(stream, 1), function(data), STATUS;
}

int cudaStreamIsCapturing(void *stream, int *capturing) { return *capturing = 0, STATUS; }
void *__cudaRegisterFatBinary(void) { return calloc(1, HANDLE_SIZE); }

int cudaGetLastError(void) {
    int status = last_error;
    last_error = 0;
    return status;
}

/* The names and texts are those of the real libraries. */
const char *cudaGetErrorName(int status) {
    return status == 209 ? "cudaErrorNoKernelImageForDevice"
         : status == 222 ? "cudaErrorUnsupportedPtxVersion"
                         : "cudaErrorUnknown";
}

const char *cudaGetErrorString(int status) {
    return status == 2   ? "out of memory"
         : status == 209 ? "no kernel image is available for execution on the device"
                         : "unknown error";
}

const char *cudnnGetErrorString(int status) {
    return status == 1002 ? "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH" : "CUDNN_STATUS_EXECUTION_FAILED";
}

int cublasCreate_v2(void **handle) { return allocate(handle, HANDLE_SIZE, STATUS); }
int cublasLtCreate(void **handle) { return allocate(handle, HANDLE_SIZE, STATUS); }

size_t cudnnGetVersion(void) { return 91900; }
size_t cudnnGetCudartVersion(void) { return 12000; }
void cudnnGetLastErrorString(char *text) { *text = 0; }
int cudnnCreate(void **handle) { return allocate(handle, HANDLE_SIZE, STATUS); }
int cudnnBackendCreateDescriptor(int kind, void **result) { return allocate(result, HANDLE_SIZE, STATUS); }

/* Every question gets one answer, so that cuDNN's heuristics seem to offer one engine. */
int cudnnBackendGetAttribute(void *of, int name, int type, int64_t room, int64_t *count, void *values) {
    enum { CUDNN_TYPE_INT64 = 3, CUDNN_TYPE_INT32 = 23 };
    if (count) *count = 1;
    if (values && room && type == CUDNN_TYPE_INT64) *(int64_t *)values = 0;
    if (values && room && type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
    return STATUS;
}

/* cuDNN 8's heuristics, in which zeros name the first algorithm and its success. */
int cudnnGetConvolutionForwardAlgorithm_v7(
    void *handle, void *x, void *w, void *conv, void *y, int room, int *count, void *results
) {
    enum { RESULT_SIZE = 48 };
    memset(results, 0, RESULT_SIZE);
    return *count = 1, STATUS;
}

int cudnnGetConvolutionForwardWorkspaceSize(
    void *handle, void *x, void *w, void *conv, void *y, int algorithm, size_t *size
) {
    return *size = 0, STATUS;
}
