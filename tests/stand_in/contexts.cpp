// The driver API: starting, devices and contexts. cuda.h documents each function.
#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "model.h"

static int visible_devices() {
  int installed = atoi(getenv("STAND_IN_DEVICES"));
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) return installed;
  // Only the devices before the first invalid index are visible.
  int count = 0;
  for (char* end; isdigit(*listed) && strtol(listed, &end, 10) < installed; count++)
    listed = end + (*end == ',');
  return count;
}

CUresult cuInit(unsigned) {
  if (model.forked) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard lock(model.mutex);
  if (model.started) return CUDA_SUCCESS;
  for (int device = 0; device < visible_devices(); device++) {
    CUcontext context = &model.contexts.emplace_back();
    context->device = device;
    context->legacy = new CUstream_st;
    context->legacy->context = context;
  }
  if (model.contexts.empty()) return CUDA_ERROR_NO_DEVICE;
  model.started = true;
  pthread_atfork(nullptr, nullptr, [] { model.forked = true; });  // CUDA is lost to a forked child
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(error) {error, #error}
  static const std::map<CUresult, const char*> names = {
      NAMED(CUDA_SUCCESS),
      NAMED(CUDA_ERROR_INVALID_VALUE),
      NAMED(CUDA_ERROR_NOT_INITIALIZED),
      NAMED(CUDA_ERROR_NO_DEVICE),
      NAMED(CUDA_ERROR_INVALID_DEVICE),
      NAMED(CUDA_ERROR_INVALID_CONTEXT),
      NAMED(CUDA_ERROR_INVALID_HANDLE),
      NAMED(CUDA_ERROR_NOT_READY),
      NAMED(CUDA_ERROR_ILLEGAL_ADDRESS),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
      NAMED(CUDA_ERROR_CAPTURED_EVENT),
  };
  *name = names.count(error) ? names.at(error) : "CUDA_ERROR_UNKNOWN";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

// NVIDIA's own libraries ask for undocumented functions this way. The stand-in has none.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuDeviceGetCount(int* count) {
  return api([&] { *count = model.contexts.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api([&] { *device = context_of(ordinal)->device; });
}

// The figures are an A100's. Whatever is not listed, the device lacks.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  static const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 108},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 * 1024},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
  };
  return api([&] {
    context_of(device);
    *value = values.count(attribute) ? values.at(attribute) : 0;
  });
}

// Creates the context if need be, but does not make it current.
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return api([&] {
    *context = context_of(device);
    if (!(*context)->active && model.context_gate) pass_gate(*model.context_gate);
    (*context)->active = true;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return api([&] { *flags = 0, *active = context_of(device)->active; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return api([&] { *context = this_thread.context; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return api([&] { this_thread.context = context; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api([&] {
    require(this_thread.context, CUDA_ERROR_INVALID_CONTEXT);
    *device = this_thread.context->device;
  });
}

CUresult cuCtxSynchronize() {
  return api([&] {
    CUcontext context = current_context();
    Clock all = context->legacy->clock;
    for (CUstream stream : context->streams) {
      if (stream->capture) stream->capture->invalidated = true;
      require(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
      merge(all, stream->clock);
    }
    wait_for(all, context);
  });
}
