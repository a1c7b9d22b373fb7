/* A stand-in for NVIDIA's management library. FAKE_FREE has a digit for each GPU of driver.c:
   its free memory in GiB, of 9. FAKE_OWN_MIB is what this process holds. */
#include <stdlib.h>
#include <unistd.h>

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, long *gpu) {
    *gpu = strtol(address + sizeof "0000", NULL, 16);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(long gpu, unsigned *count, unsigned long long *list) {
    *count = getenv("FAKE_OWN_MIB") != NULL;
    if (*count) list[0] = getpid(), list[1] = atoll(getenv("FAKE_OWN_MIB")) << 20;
    return 0;
}

int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *memory) {
    const char *digits = getenv("FAKE_FREE");
    memory[0] = 9ull << 30;
    memory[1] = (digits ? digits[gpu] - '0' : 9ull) << 30;
    return 0;
}
