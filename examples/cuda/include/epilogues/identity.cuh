#pragma once

__device__ inline float epilogue(float sum) { return sum; }
