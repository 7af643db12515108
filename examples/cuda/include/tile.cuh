#pragma once
#include "convert.cuh"

constexpr int kSide = 16, kThreads = kSide * kSide, kDepth = 8;

// A part of a matrix in shared memory, which a whole block loads. Whatever lies outside the matrix is zero.
template <int HEIGHT, int WIDTH>
struct Tile {
  float at[HEIGHT][WIDTH];

  template <typename T>
  __device__ void load(const T* matrix, int rows, int columns, int top, int start) {
    for (int index = threadIdx.x; index < HEIGHT * WIDTH; index += kThreads) {
      const int row = top + index / WIDTH, column = start + index % WIDTH;
      const bool is_inside = row < rows && column < columns;
      at[index / WIDTH][index % WIDTH] = is_inside ? to_float(matrix[size_t(row) * columns + column]) : 0.0f;
    }
  }
};
