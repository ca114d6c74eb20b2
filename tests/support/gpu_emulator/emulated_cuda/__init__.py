"""Two GPUs for the real CuPy, made of the host's memory and processor.

CuPy's checks, dtypes, views and kernels are its own: g++ compiles the CUDA source that it writes.
numpy stands in for cuBLAS and Thrust, and nothing for cuSOLVER and cuFFT. Work is done at once, so
this shows nothing about streams, races, speed or a GPU's last digit.
"""
