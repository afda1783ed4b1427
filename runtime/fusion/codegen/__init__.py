"""From the plan of a kernel to its source, as LLVM IR or CUDA C."""
