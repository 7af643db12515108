#pragma once

__device__ inline float epilogue(float sum) { return fmaxf(sum, 0.0f); }
