#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <typename T>
__device__ float to_float(T value) { return static_cast<float>(value); }

template <typename T>
__device__ T from_float(float value) { return static_cast<T>(value); }
