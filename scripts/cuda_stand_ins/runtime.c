// The functions of NVIDIA's libraries that must do more than succeed. Device memory is the host's.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Python sets these: what finds a function of the driver, and what replays a captured graph.
void *(*stand_in_find)(const char *name);
int (*stand_in_replay)(long graph);

// ---- The device

enum { CUDA_VERSION_13 = 13000, MULTIPROCESSORS = 132 };
static const size_t MEMORY = 80UL << 30;

// As with the real driver, a child cannot use CUDA if its parent did before the fork.
cudaError_t stand_in_start(void) {
  static pid_t user;
  user = user ? user : getpid();
  return user == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

cudaError_t cudaGetDeviceCount(int *count) { *count = 1; return stand_in_start(); }
cudaError_t cudaGetDevice(int *device) { *device = 0; return stand_in_start(); }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : stand_in_start(); }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION_13; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in for an H100", .major = 9, .multiProcessorCount = MULTIPROCESSORS,
      .totalGlobalMem = MEMORY, .l2CacheSize = 50 << 20, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10};
  return 0;
}

size_t cudnnGetVersion(void) { return 99900; }  // torch refuses one older than it was built with.
size_t cudnnGetCudartVersion(void) { return CUDA_VERSION_13; }
int cublasCreate_v2(void **handle) { *handle = malloc(1); return 0; }
int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

// ---- The driver

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = 1;
  return 0;
}

int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }

// cuda-bindings finds every function through this one.
int cuGetProcAddress_v2(const char *name, void **function, int version, size_t flags, int *status) {
  *function = strcmp(name, "cuGetProcAddress") ? stand_in_find(name) : cuGetProcAddress_v2;
  if (status) *status = 0;
  return 0;
}

static int succeed(void) { return 0; }

// And torch through this one.
cudaError_t cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags,
    enum cudaDriverEntryPointQueryResult *status) {
  void *own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

// ---- Errors. torch's own kernels cannot run, so to launch one must not pass in silence.

static __thread cudaError_t last_error;

cudaError_t cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **a, size_t n, cudaStream_t s) {
  return last_error = cudaErrorNoKernelImageForDevice;
}

cudaError_t __cudaLaunchKernel(void) { return last_error = cudaErrorNoKernelImageForDevice; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorNoKernelImageForDevice: return "torch_ops.py does not run this op on the CPU";
    case cudaErrorStreamCaptureUnsupported: return "nothing may wait during a capture";
    case cudaErrorInitializationError: return "CUDA was used before a fork";
    default: return "a stand-in refused the call";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

void **__cudaRegisterFatBinary(void *code) { static void *handle; return &handle; }

// ---- Streams, events and captures. All work is done at once, and takes a millisecond.

static cudaStream_t captured_stream;
static long graphs;
static __thread enum cudaStreamCaptureMode capture_mode;

// The graph that is being captured from this stream, or 0.
long stand_in_capture(cudaStream_t stream) { return stream && stream == captured_stream ? graphs : 0; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { *stream = malloc(64); return 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -1; return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = malloc(1); return 0; }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1;
  return 0;
}

cudaError_t cudaDeviceSynchronize(void) { return captured_stream ? cudaErrorStreamCaptureUnsupported : 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  int is_allowed = capture_mode == cudaStreamCaptureModeRelaxed && !stand_in_capture(stream);
  return is_allowed ? cudaSuccess : cudaDeviceSynchronize();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode wanted = *mode;
  *mode = capture_mode, capture_mode = wanted;
  return 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  captured_stream = stream, graphs++;
  return stream ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  captured_stream = NULL, *graph = (cudaGraph_t)graphs;
  return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = stand_in_capture(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *number,
    cudaGraph_t *graph, const cudaGraphNode_t **last, const cudaGraphEdgeData **edges, size_t *count) {
  if (number) *number = graphs;
  if (graph) *graph = (cudaGraph_t)graphs;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
  *ready = (cudaGraphExec_t)graph;
  return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(ready, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) { return stand_in_replay((long)ready); }

// ---- Memory

static struct Block { char *start; size_t size; struct Block *next; } *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

int stand_in_is_on_device(const char *start, size_t size) {
  for (struct Block *each = blocks; each; each = each->next)
    if (start >= each->start && start + size <= each->start + each->size) return 1;
  return 0;
}

// New memory holds NaNs, in every float type.
cudaError_t cudaMalloc(void **start, size_t size) {
  *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
  struct Block *block = malloc(sizeof *block);
  pthread_mutex_lock(&blocks_lock);
  *block = (struct Block){memset(*start, 0xff, size), size, blocks}, blocks = block;
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

cudaError_t cudaFree(void *start) {
  for (struct Block *each = blocks; each; each = each->next)
    if (each->start == start && each->size) munmap(start, each->size), each->size = 0;
  return 0;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = MEMORY; return 0; }
cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) { *start = malloc(size); return 0; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *start) {
  *attributes = (struct cudaPointerAttributes){
      stand_in_is_on_device(start, 1) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t s) {
  memmove(to, from, size);
  return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  memmove(to, from, size);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemsetAsync(void *start, int byte, size_t size, cudaStream_t stream) {
  memset(start, byte, size);
  return 0;
}
