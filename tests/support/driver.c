/* A stand-in for NVIDIA's driver. Variables named FAKE_* describe the machine, and each call
   that changes something is appended to the file FAKE_LOG. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef _WIN32
#define gettid getpid
#endif

static int started_in, has_seen_init, has_context[8];

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

static void record(const char *call, int argument) {
    FILE *file = getenv("FAKE_LOG") ? fopen(getenv("FAKE_LOG"), "a") : NULL;
    if (!file) return;
    fprintf(file, "%d %s %d\n", (int)getpid(), call, argument);
    fclose(file);
}

static int ready(void) { return started_in == getpid() ? 0 : 3; }

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    record("cuInit", flags);
    has_seen_init = 1;
    usleep(1000 * setting("FAKE_DELAY_MS", 0));
    if (started_in) return ready();
    if (setting("FAKE_INIT", 0)) return setting("FAKE_INIT", 0);
    if (!setting("FAKE_GPUS", 2) || (visible && (!*visible || *visible == '-'))) return 100;
    started_in = getpid();
    return 0;
}

int cuDriverGetVersion(int *version) {
    *version = setting("FAKE_VERSION", 13000);
    return setting("FAKE_INIT", 0) == 34 ? 34 : 0;
}

int cuDeviceGetCount(int *count) {
    *count = setting("FAKE_GPUS", 2);
    return ready();
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return index < setting("FAKE_GPUS", 2) ? ready() : 101;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Stand-in %d", device);
    return ready();
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int arch = setting("FAKE_ARCH", 86);
    if (device == 0) arch = setting("FAKE_ARCH_0", arch);
    *value = attribute == 75 ? arch / 10 : attribute == 76 ? arch % 10 : 0;
    if (attribute == 20) *value = setting("FAKE_COMPUTE_MODE", 0);
    return ready();
}

/* GPU-a0a1a2a3-...-aeaf for the first, GPU-b0b1... for the second. */
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    for (int at = 0; at < 16; at++) uuid[at] = 0xa0 + 0x10 * device + at;
    return ready();
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    return cuDeviceGetUuid(uuid, device + setting("FAKE_MIG", 0));
}

int cuDeviceGetPCIBusId(char *address, int size, int device) {
    snprintf(address, size, "0000:0%d:00.0", device);
    return ready();
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    int owner = setting("FAKE_EXCLUSIVE_TO", 0);
    record("context", device);
    usleep(1000 * setting("FAKE_CONTEXT_DELAY_MS", 0));
    *context = &started_in;
    has_context[device] = 1;
    return owner && owner != getpid() ? 46 : setting("FAKE_CONTEXT", ready());
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *active = !ready() && has_context[device];
    return ready();
}

/* After a kernel's fault the real driver still pushes a context, but answers no question on it. */
int cuCtxGetLimit(size_t *value, int limit) { return setting("FAKE_FAULT", ready()); }

/* The real one, too, is refused until cuInit has been called, and works after a fork. */
int cuThreadExchangeStreamCaptureMode(int *mode) {
    if (started_in == getpid()) record("capture-mode", *mode);
    return has_seen_init ? 0 : 3;
}

static __thread void *current;
int cuCtxSetCurrent(void *context) { return current = context, ready(); }
int cuCtxGetCurrent(void **context) { return *context = current, ready(); }
int cuCtxPushCurrent_v2(void *context) { return ready(); }
int cuCtxPopCurrent_v2(void **context) { return ready(); }

int cuGetErrorName(int status, const char **name) {
    *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_STAND_IN";
    return 0;
}
