"""A CUDA runtime, driver and NVML that do nothing, on which the host code of CUDA kernels runs unchanged.

Host code is the C++ around a kernel: it checks arguments, allocates, and launches. Its allocations reach the virtual
GPU, and its launches only make values unknown. environments/null_cuda_build.py compiles the C files here.
"""
