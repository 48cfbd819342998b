"""IR to Triton kernels, for CUDA and ROCm."""
