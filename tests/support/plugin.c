/* A plugin provider for real ONNX Runtime. It offers two devices under the name that it is
   registered with, and computes the smoke model's three operators itself, on the CPU.

   FAKE_PLUGIN=idle   takes no node.      FAKE_PLUGIN=wrong  computes wrong results.
   FAKE_PLUGIN=blind  finds no device.    FAKE_PLUGIN=refuse fails to register.
   Each provider that it makes appends "<pid> plugin <device>" to the file FAKE_LOG. */
#include <math.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TRY(call) do { OrtStatus *failed = (call); if (failed) return failed; } while (0)

enum { API_VERSION = 23, DEVICES = 2, MOST_NODES = 64, SIDE = 8, RANK = 4 };

static const OrtApi *api;
static char name[128];

static int is_fault(const char *fault) {
    return getenv("FAKE_PLUGIN") && !strcmp(getenv("FAKE_PLUGIN"), fault);
}

/* The kernels. Every tensor but the weights has the shape 1 x 8 x 8 x 8. */

typedef float (*Kernel)(const float *x, const float *weights, int plane, int row, int column);

static float at(const float *x, int plane, int row, int column) {
    int is_inside = row >= 0 && row < SIDE && column >= 0 && column < SIDE;
    return is_inside ? x[(plane * SIDE + row) * SIDE + column] : 0;
}

static float conv(const float *x, const float *weights, int plane, int row, int column) {
    float sum = 0;
    for (int from = 0; from < SIDE; from++)
        for (int tap = 0; tap < 9; tap++)
            sum += at(x, from, row + tap / 3 - 1, column + tap % 3 - 1)
                   * weights[(plane * SIDE + from) * 9 + tap];
    return sum;
}

static float matmul(const float *x, const float *weights, int plane, int row, int column) {
    float sum = 0;
    for (int k = 0; k < SIDE; k++) sum += at(x, plane, row, k) * weights[k * SIDE + column];
    return sum;
}

static float absolute(const float *x, const float *weights, int plane, int row, int column) {
    return fabsf(at(x, plane, row, column)) * (is_fault("wrong") ? 2 : 1);
}

static Kernel kernel_of(const OrtNode *node) {
    const char *type;
    if (api->Node_GetOperatorType(node, &type) || is_fault("idle")) return NULL;
    if (!strcmp(type, "Conv")) return conv;
    if (!strcmp(type, "MatMul")) return matmul;
    return strcmp(type, "Abs") ? NULL : absolute;
}

typedef struct { OrtNodeComputeInfo base; Kernel kernel; } Computation;

static OrtStatus *create_state(OrtNodeComputeInfo *self, OrtNodeComputeContext *context,
                               void **state) {
    *state = self;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *self, void *state) {}

static OrtStatus *compute(OrtNodeComputeInfo *self, void *state, OrtKernelContext *context) {
    const int64_t shape[RANK] = {1, SIDE, SIDE, SIDE};
    const float *inputs[2] = {NULL, NULL};
    const OrtValue *input;
    OrtValue *output;
    float *y;
    size_t count;
    TRY(api->KernelContext_GetInputCount(context, &count));
    for (size_t index = 0; index < count; index++) {
        TRY(api->KernelContext_GetInput(context, index, &input));
        TRY(api->GetTensorData(input, (const void **)&inputs[index]));
    }
    TRY(api->KernelContext_GetOutput(context, 0, shape, RANK, &output));
    TRY(api->GetTensorMutableData(output, (void **)&y));
    for (int cell = 0; cell < SIDE * SIDE * SIDE; cell++)
        y[cell] = ((Computation *)self)->kernel(
            inputs[0], inputs[1], cell / SIDE / SIDE, cell / SIDE % SIDE, cell % SIDE);
    return NULL;
}

/* The provider. */

static const char *provider_name(const OrtEp *self) { return name; }

static OrtStatus *take_nodes(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    const OrtNode *nodes[MOST_NODES];
    size_t count;
    TRY(api->Graph_GetNumNodes(graph, &count));
    TRY(api->Graph_GetNodes(graph, nodes, MOST_NODES));
    for (size_t index = 0; index < count; index++)
        if (kernel_of(nodes[index]))
            TRY(api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, &nodes[index], 1, NULL));
    return NULL;
}

static OrtStatus *compile(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **results, OrtNode **context_nodes) {
    for (size_t index = 0; index < count; index++) {
        const OrtNode *node;
        TRY(api->Graph_GetNodes(graphs[index], &node, 1));
        Computation *computation = malloc(sizeof *computation);
        *computation = (Computation){
            {.ort_version_supported = API_VERSION, .CreateState = create_state,
             .Compute = compute, .ReleaseState = release_state},
            kernel_of(node),
        };
        results[index] = &computation->base;
    }
    return NULL;
}

static void release_computations(OrtEp *self, OrtNodeComputeInfo **computations, size_t count) {
    while (count--) free(computations[count]);
}

/* Its factory. */

static const char *factory_name(const OrtEpFactory *self) { return name; }
static const char *vendor(const OrtEpFactory *self) { return "ortboot's tests"; }
static uint32_t vendor_id(const OrtEpFactory *self) { return 1; }
static const char *version(const OrtEpFactory *self) { return "0.1.0"; }
static bool is_stream_aware(const OrtEpFactory *self) { return false; }
static void release_provider(OrtEpFactory *self, OrtEp *provider) { free(provider); }

/* The last comes first, so that no test passes by taking whichever is listed first. */
static OrtStatus *list_devices(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                               size_t hardware_count, OrtEpDevice **devices, size_t room,
                               size_t *count) {
    *count = is_fault("blind") ? 0 : DEVICES;
    for (size_t index = 0; index < *count; index++) {
        char number[] = {'0' + DEVICES - 1 - index, 0};
        OrtKeyValuePairs *pairs;
        api->CreateKeyValuePairs(&pairs);
        api->AddKeyValuePair(pairs, "device_id", number);
        TRY(api->GetEpApi()->CreateEpDevice(self, hardware[0], pairs, pairs, &devices[index]));
        api->ReleaseKeyValuePairs(pairs);
    }
    return NULL;
}

/* Log an option, if it has arrived under the name that the real plugin reads. */
static void log_option(FILE *log, const OrtSessionOptions *options, const char *key) {
    char value[32];
    size_t size = sizeof value;
    OrtStatus *absent = api->GetSessionConfigEntry(options, key, value, &size);
    if (absent) api->ReleaseStatus(absent);
    else fprintf(log, "%d %s %s\n", getpid(), key, value);
}

static OrtStatus *create_provider(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **provider) {
    FILE *log = getenv("FAKE_LOG") ? fopen(getenv("FAKE_LOG"), "a") : NULL;
    if (log) {
        fprintf(log, "%d plugin %s\n", getpid(), api->GetKeyValue(metadata[0], "device_id"));
        log_option(log, options, "ep.cuda.arena.max_mem");
        log_option(log, options, "ep.cuda.enable_gemm_auto_tune");
        fclose(log);
    }
    *provider = malloc(sizeof **provider);
    **provider = (OrtEp){
        .ort_version_supported = API_VERSION, .GetName = provider_name, .GetCapability = take_nodes,
        .Compile = compile, .ReleaseNodeComputeInfos = release_computations,
    };
    return NULL;
}

static OrtStatus *no_allocator(OrtEpFactory *self, const OrtMemoryInfo *memory,
                               const OrtKeyValuePairs *options, OrtAllocator **allocator) {
    *allocator = NULL;
    return NULL;
}

static OrtStatus *no_transfer(OrtEpFactory *self, OrtDataTransferImpl **transfer) {
    *transfer = NULL;
    return NULL;
}

OrtStatus *CreateEpFactories(const char *registered_as, const OrtApiBase *base,
                             const OrtLogger *logger, OrtEpFactory **factories, size_t room,
                             size_t *count) {
    static OrtEpFactory factory = {
        .ort_version_supported = API_VERSION, .GetName = factory_name, .GetVendor = vendor,
        .GetVendorId = vendor_id, .GetVersion = version, .GetSupportedDevices = list_devices,
        .CreateEp = create_provider, .ReleaseEp = release_provider, .CreateAllocator = no_allocator,
        .CreateDataTransfer = no_transfer, .IsStreamAware = is_stream_aware,
    };
    api = base->GetApi(API_VERSION);
    if (is_fault("refuse")) return api->CreateStatus(ORT_FAIL, "the stand-in's reason");
    snprintf(name, sizeof name, "%s", registered_as);
    factories[0] = &factory;
    *count = 1;
    return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) { return NULL; }
