// C = epilogue(A B) for row-major matrices. A block of 16 x 16 threads computes a tile, and each thread ROWS x COLUMNS of it.
#include "convert.cuh"
#include "tile.cuh"

#if RELU
#include "epilogues/relu.cuh"
#else
#include "epilogues/identity.cuh"
#endif

template <typename T, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(kThreads) matmul(const T* a, const T* b, T* c, int m, int n, int k) {
  __shared__ Tile<kSide * ROWS, kDepth> left;
  __shared__ Tile<kDepth, kSide * COLUMNS> right;
  const int top = blockIdx.y * kSide * ROWS, start = blockIdx.x * kSide * COLUMNS;
  const int row = threadIdx.x / kSide * ROWS, column = threadIdx.x % kSide * COLUMNS;
  float sums[ROWS][COLUMNS] = {};
  for (int depth = 0; depth < k; depth += kDepth) {
    left.load(a, m, k, top, depth);
    right.load(b, k, n, depth, start);
    __syncthreads();
    for (int step = 0; step < kDepth; step++)
      for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++) sums[i][j] += left.at[row + i][step] * right.at[step][column + j];
    __syncthreads();
  }
  for (int i = 0; i < ROWS; i++)
    for (int j = 0; j < COLUMNS; j++)
      if (top + row + i < m && start + column + j < n)
        c[size_t(top + row + i) * n + start + column + j] = from_float<T>(epilogue(sums[i][j]));
}
