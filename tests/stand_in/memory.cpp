// The driver API: memory, which is all the host's. cuda.h documents each function.
#include <cstring>

#include "model.h"

static CUdeviceptr allocate(size_t size, CUmemorytype type) {
  int device = current_context()->device;
  refuse_during_capture();
  require(size, CUDA_ERROR_INVALID_VALUE);
  void* block = aligned_alloc(512, (size + 511) / 512 * 512);
  require(block, CUDA_ERROR_OUT_OF_MEMORY);
  auto address = CUdeviceptr(memset(block, 0, size));  // what a kernel should write reads as zero
  model.memory[address] = {size, device, type};
  return address;
}

// Freeing waits for the work of the memory's device.
static void release(CUdeviceptr address) {
  refuse_during_capture();
  if (!model.memory.count(address)) model.mistakes.push_back("freed memory was freed again");
  require(model.memory.count(address), CUDA_ERROR_INVALID_VALUE);
  CUcontext context = context_of(model.memory[address].device);
  Clock all = context->legacy->clock;
  for (CUstream stream : context->streams) merge(all, stream->clock);
  wait_for(all, context);
  model.memory.erase(address);
  free((void*)address);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return api([&] { *address = allocate(size, CU_MEMORYTYPE_DEVICE); });
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
  return api([&] { *address = (void*)allocate(size, CU_MEMORYTYPE_HOST); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return api([&] { release(address); });
}

CUresult cuMemFreeHost(void* address) { return cuMemFree(CUdeviceptr(address)); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return api([&] { current_context(), *free = *total = size_t(8) << 30; });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return api([&] {
    auto found = allocation_at(address);
    require(found, CUDA_ERROR_INVALID_VALUE);
    bool wants_type = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    require(wants_type || attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUDA_ERROR_NOT_SUPPORTED);
    *(int*)value = wants_type ? found->second.type : found->second.device;
  });
}

// "API synchronization behavior": pageable memory is read before the call returns, and the call
// waits until such memory has been written. Any other copy is only queued.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  return api([&] {
    CUstream stream = resolve(handle);
    if (allocation_at(from)) {
      enqueue(stream, [=] { memmove((void*)to, (void*)from, size); });
    } else {
      std::string staged((char*)from, size);
      enqueue(stream, [=] { staged.copy((char*)to, size); });
    }
    if (!allocation_at(to)) wait_for(stream->clock, stream->context);
  });
}

// It is in the legacy stream, and the call waits unless both ends are on devices.
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  if (CUresult error = cuMemcpyAsync(to, from, size, CU_STREAM_LEGACY)) return error;
  return api([&] {
    for (auto end : {allocation_at(to), allocation_at(from)})
      if (!end || end->second.type == CU_MEMORYTYPE_HOST)
        return wait_for(current_context()->legacy->clock, current_context());
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return api([&] { enqueue(resolve(stream), [=] { memset((void*)to, value, size); }); });
}
