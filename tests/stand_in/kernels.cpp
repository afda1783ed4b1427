// The driver API: modules and launches. A launch is checked and ordered, but executes nothing.
#include <elf.h>

#include <cstring>

#include "model.h"

// A cubin is an ELF file, with a section for each kernel's code and one for its shared memory.
static std::map<std::string, size_t> kernels_in(const char* image) {
  require(!memcmp(image, ELFMAG, SELFMAG), CUDA_ERROR_INVALID_IMAGE);
  auto header = (const Elf64_Ehdr*)image;
  auto sections = (const Elf64_Shdr*)(image + header->e_shoff);
  const char* names = image + sections[header->e_shstrndx].sh_offset;
  std::map<std::string, size_t> static_shared;
  for (int at = 0; at < header->e_shnum; at++) {
    std::string name = names + sections[at].sh_name;
    std::string kernel = name.substr(name.rfind('.') + 1);
    if (name.starts_with(".text.")) static_shared.try_emplace(kernel, 0);
    if (name.starts_with(".nv.shared.")) static_shared[kernel] = sections[at].sh_size;
  }
  return static_shared;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api([&] { *module = new CUmod_st{{current_context()}, kernels_in((const char*)image)}; });
}

CUresult cuModuleUnload(CUmodule module) {
  return api([&] { check_alive(module, "module"), module->destroyed = true; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return api([&] {
    check_alive(module, "module");
    require(module->static_shared.count(name), CUDA_ERROR_NOT_FOUND);
    *function = new CUfunc_st{{module->context}, module->static_shared[name]};
  });
}

// The limits are those of the Programming Guide's table of compute capabilities. The runtime's
// own kernels, which the stand-in never loads, come with a null function.
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream handle, void**, void**) {
  return api([&] {
    CUstream stream = resolve(handle);
    require(stream->context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    if (function) {
      require(function->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
      require(function->static_shared + shared <= 48 * 1024, CUDA_ERROR_INVALID_VALUE);
    }
    unsigned threads = block_x * block_y * block_z;
    require(grid_x && grid_y && grid_z && threads, CUDA_ERROR_INVALID_VALUE);
    require(grid_x < 1u << 31 && grid_y < 1 << 16 && grid_z < 1 << 16, CUDA_ERROR_INVALID_VALUE);
    require(threads <= 1024 && block_z <= 64, CUDA_ERROR_INVALID_VALUE);
    enqueue(stream);
    this_thread.last_kernel = stream;
  });
}
