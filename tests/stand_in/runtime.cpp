// A stand-in for the CUDA runtime, on top of the driver API. cuda_runtime_api.h documents it.
//
// NVIDIA's runtime cannot be used, since it needs undocumented parts of the driver. CuPy and torch
// each have a runtime of their own, so each gets a copy of this one. A function that is missing
// here reaches NVIDIA's, which then fails.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

static thread_local cudaError_t last_error;
// Which device a thread has after its context was unbound is not documented. With
// STAND_IN_REMEMBER=1 it is the last one that this runtime selected, and otherwise device 0.
static thread_local int remembered_device;

// The two APIs give an error the same number.
static cudaError_t noted(CUresult status) {
  if (status && status != CUDA_ERROR_NOT_READY) last_error = cudaError_t(status);
  return cudaError_t(status);
}

static CUresult bind(int device) {
  CUcontext context;
  CUresult error = cuDevicePrimaryCtxRetain(&context, device);
  return error ? error : cuCtxSetCurrent(context);
}

template <class Body>
static cudaError_t started(Body body) {
  CUresult error = cuInit(0);
  return noted(error ? error : body());
}

// "Interactions with the CUDA Driver API": a call that needs a context uses the thread's current
// one. If there is none, it creates and binds a primary one.
template <class Body>
static cudaError_t in_context(Body body) {
  return started([&] {
    CUdevice device;
    CUresult error = cuCtxGetDevice(&device) ? bind(remembered_device) : CUDA_SUCCESS;
    return error ? error : body();
  });
}

#define FORWARD(call) return in_context([&] { return call; })

// Errors and versions.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return noted(cuDriverGetVersion(version)); }

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}
#endif

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  return started([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  return started([&] {
    if (cuCtxGetDevice(device)) *device = remembered_device;
    return CUDA_SUCCESS;
  });
}

// Since CUDA 12 this creates the context at once.
cudaError_t cudaSetDevice(int device) {
  return started([&] {
    CUresult error = bind(device);
    if (!error && atoi(getenv("STAND_IN_REMEMBER"))) remembered_device = device;
    return error;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return started([&] { return cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* all, int device) {
  *all = {.name = "stand-in",
          .totalGlobalMem = size_t(8) << 30,
          .sharedMemPerBlock = 48 * 1024,
          .warpSize = 32,
          .maxThreadsPerBlock = 1024,
          .maxThreadsDim = {1024, 1024, 64},
          .maxGridSize = {2147483647, 65535, 65535},
          .multiProcessorCount = 108,
          .maxThreadsPerMultiProcessor = 2048};
  return cudaDeviceGetAttribute(&all->major, cudaDevAttrComputeCapabilityMajor, device);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { FORWARD(cuCtxSynchronize()); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  FORWARD((*least = 0, *greatest = -5, CUDA_SUCCESS));
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { FORWARD(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void** made, size_t size) { FORWARD(cuMemAlloc((CUdeviceptr*)made, size)); }
cudaError_t cudaFree(void* block) { FORWARD(block ? cuMemFree(CUdeviceptr(block)) : CUDA_SUCCESS); }
cudaError_t cudaFreeHost(void* block) { FORWARD(cuMemFreeHost(block)); }

cudaError_t cudaHostAlloc(void** made, size_t size, unsigned flags) {
  FORWARD(cuMemHostAlloc(made, size, flags));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  FORWARD(cuMemcpy(CUdeviceptr(to), CUdeviceptr(from), size));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  FORWARD(cuMemcpyAsync(CUdeviceptr(to), CUdeviceptr(from), size, stream));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  FORWARD(cuMemsetD8Async(CUdeviceptr(to), value, size, stream));
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

// Since CUDA 11, memory that CUDA does not know is no error.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* all, const void* address) {
  return started([&] {
    *all = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    cuPointerGetAttribute(&all->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CUdeviceptr(address));
    cuPointerGetAttribute(&all->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUdeviceptr(address));
    return CUDA_SUCCESS;
  });
}

// Streams and events.

cudaError_t cudaStreamCreate(cudaStream_t* made) { FORWARD(cuStreamCreate(made, 0)); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) {
  FORWARD(cuStreamCreate(made, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned flags, int) {
  FORWARD(cuStreamCreate(made, flags));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { FORWARD(cuStreamDestroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { FORWARD(cuStreamSynchronize(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { FORWARD(cuStreamQuery(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  FORWARD(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  FORWARD(cuStreamIsCapturing(stream, (CUstreamCaptureStatus*)status));
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
#endif

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return started([&] { return cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned flags) {
  FORWARD(cuEventCreate(made, flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { FORWARD(cuEventDestroy(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { FORWARD(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { FORWARD(cuEventSynchronize(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  FORWARD(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// Kernels. nvcc turns `<<<...>>>` into the last two functions, or before CUDA 13 into the first.

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  FORWARD(cuLaunchKernel(nullptr, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream,
                         arguments, nullptr));
}

extern "C" cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

extern "C" cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block,
                                          void** arguments, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
