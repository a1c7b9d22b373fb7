
/* The stand-in driver's memory, streams and graphs, which follow driver.c in one library.

   The GPU's memory is the host's, with a table of what has been handed out. Each GPU has 8 GiB, of
   which FAKE_FREE_MIB are free at first. A graph holds only copies, as no kernel computes anything.
   stub_cuda.c sends the runtime's allocations and copies here. */
enum { HOST = 1, DEVICE = 2, MAX_BLOCKS = 4096, MAX_COPIES = 64, MEMCPY_NODE = 1 };

static struct block { char *start; size_t size; int type; } blocks[MAX_BLOCKS];
static size_t in_use;
static int table_lock;

struct end { size_t offsets[4]; int type; void *host, *device, *array[2]; size_t pitch[2]; };
struct copy { struct end source, target; size_t width, height, depth; };
struct graph { size_t count; struct copy copies[MAX_COPIES]; };
struct stream { struct graph *capture; int callbacks; };

static size_t free_bytes(void) { return ((size_t)setting("FAKE_FREE_MIB", 3072) << 20) - in_use; }

/* Finds the block that holds an address, or an unused entry if the address is null. */
static struct block *block_of(char *address) {
    for (struct block *each = blocks; each < blocks + MAX_BLOCKS; each++)
        if (address ? address >= each->start && address < each->start + each->size : !each->start)
            return each;
    return NULL;
}

int stand_in_allocate(void **memory, size_t size, int type) {
    *memory = NULL;
    if (type == DEVICE && size > free_bytes()) return 2;
    while (__sync_lock_test_and_set(&table_lock, 1)) {}
    char *start = calloc(1, size + 512);
    *block_of(NULL) = (struct block){start, size + 512, type};
    if (type == DEVICE) in_use += size;
    __sync_lock_release(&table_lock);
    *memory = start + 256 - (size_t)start % 256;
    return 0;
}

/* Freeing memory and unloading a module both wait for the work that is queued on the GPU. */
static void wait_for_the_gpu(void) { usleep(1000 * setting("FAKE_BUSY_MS", 0)); }

/* A module is the id of its context, and must not be used once that has been reset. */
int cuCtxGetId(void *context, unsigned long long *id) { return *id = setting("FAKE_CONTEXT_ID", 1), 0; }
int cuModuleLoadData(size_t *module, void *image) { return *module = setting("FAKE_CONTEXT_ID", 1), 0; }

int cuModuleUnload(size_t module) {
    if (module != setting("FAKE_CONTEXT_ID", 1)) abort();
    return wait_for_the_gpu(), 0;
}

int stand_in_free(void *memory) {
    if (memory) wait_for_the_gpu();
    while (__sync_lock_test_and_set(&table_lock, 1)) {}
    struct block *block = memory ? block_of(memory) : NULL;
    if (block && block->type == DEVICE) in_use -= block->size - 512;
    if (block) free(block->start), *block = (struct block){0};
    __sync_lock_release(&table_lock);
    return 0;
}

static struct graph *capture_on(struct stream *stream) {
    return block_of((char *)stream) && stream ? stream->capture : NULL;
}

int cuMemcpyAsync(void *target, void *source, size_t size, struct stream *stream) {
    struct graph *graph = capture_on(stream);
    struct copy copy = {{.type = DEVICE, .device = source}, {.type = DEVICE, .device = target}, size, 1, 1};
    if (graph) graph->copies[graph->count++] = copy;
    else memmove(target, source, size);
    return 0;
}

int cuMemAlloc_v2(void **memory, size_t size) {
    return record("take", 0), ready() ? ready() : stand_in_allocate(memory, size, DEVICE);
}

int cuMemFree_v2(void *memory) { return record("free", gettid() == getpid()), stand_in_free(memory); }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *available = free_bytes();
    *total = (size_t)8 << 30;
    return ready();
}

/* The attribute is the memory's type, or else its GPU. */
int cuPointerGetAttribute(int *value, int attribute, char *address) {
    struct block *block = address ? block_of(address) : NULL;
    if (block) *value = attribute == 2 ? block->type : setting("FAKE_POINTER_GPU", 0);
    return !block;
}

int cuStreamCreate(void **stream, unsigned flags) {
    return record("take", 0), ready() ? ready() : stand_in_allocate(stream, sizeof(struct stream), HOST);
}

int cuStreamDestroy_v2(void *stream) { return record("free", gettid() == getpid()), stand_in_free(stream); }

int cuStreamSynchronize(struct stream *stream) {
    int is_ours = stream && block_of((char *)stream);
    if (is_ours) stream->callbacks = 0;
    return record("wait", is_ours ? -1 : (size_t)stream), setting("FAKE_FAULT", 0);
}

/* Counts the callbacks that nothing has waited for. */
int stand_in_callbacks(struct stream *stream, int more) { return stream->callbacks += more; }

int cuStreamBeginCapture_v2(struct stream *stream, int mode) {
    stream->capture = calloc(1, sizeof(struct graph));
    return record("begin-capture", 0), 0;
}

int cuStreamEndCapture(struct stream *stream, struct graph **graph) {
    int status = setting("FAKE_CAPTURE", 0);
    *graph = status ? NULL : stream->capture;
    stream->capture = NULL;
    return record("end-capture", 0), status;
}

int cuGraphGetNodes(struct graph *graph, struct copy **nodes, size_t *count) {
    for (size_t at = 0; nodes && at < graph->count; at++) nodes[at] = &graph->copies[at];
    return *count = graph->count, 0;
}

int cuGraphNodeGetType(struct copy *node, int *type) { return *type = setting("FAKE_NODE_TYPE", MEMCPY_NODE), 0; }
int cuGraphMemcpyNodeGetParams(struct copy *node, struct copy *copy) { return *copy = *node, 0; }
int cuGraphMemcpyNodeSetParams(struct copy *node, struct copy *copy) {
    return record("copy-from", block_of(copy->source.device)->type), *node = *copy, 0;
}
int cuGraphDestroy(struct graph *graph) { return free(graph), 0; }
int cuGraphExecDestroy(struct graph *graph) { return record("drop-graph", 0), free(graph), 0; }

int cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph) {
    *executable = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
    return 0;
}

int cuGraphLaunch(struct graph *graph, void *stream) {
    enum { WRITES_NOTHING = 1, WRITES_ZEROS };
    int fault = setting("FAKE_LAUNCH", 0);
    record("launch", 0);
    usleep(1000 * setting("FAKE_LAUNCH_MS", 0));
    for (struct copy *each = graph->copies; each < graph->copies + graph->count; each++) {
        if (!fault) memmove(each->target.device, each->source.device, each->width);
        if (fault == WRITES_ZEROS) memset(each->target.device, 0, each->width);
    }
    return 0;
}
