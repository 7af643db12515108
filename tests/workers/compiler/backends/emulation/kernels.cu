// Kernels for NVRTC to compile. test_cuda.py holds what each must give.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
#define ALL 0xffffffffu
#define I (blockIdx.x * blockDim.x + threadIdx.x)
// Writes each of several results to its own row of `out`, which has a column for each thread.
#define RESULTS(type, ...)                                        \
  type results[] = {__VA_ARGS__};                                 \
  for (int row = 0; row < sizeof(results) / sizeof(type); row++) \
    out[row * gridDim.x * blockDim.x + I] = results[row];

KERNEL saxpy(float a, const float *__restrict__ x, float *y, int n) {
  for (int i = I; i < n; i += gridDim.x * blockDim.x) y[i] = a * x[i] + y[i];
}

KERNEL wide_accesses(const float4 *x, const char4 *steps, double2 *out) {
  float4 v = x[I];
  char4 s = steps[I];
  out[I] = make_double2(v.x * s.x + v.y * s.y, v.z * s.z + v.w * s.w);
}

struct Line { short slope; double start; };
__constant__ int PRIMES[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ __noinline__ double along(Line line, int at) { return line.start + line.slope * at; }
KERNEL calls_and_tables(Line line, const int *picks, double *out) {
  int squares[16];
  for (int k = 0; k < 16; k++) squares[k] = k * k + I;
  out[I] = along(line, PRIMES[picks[I] & 7]) + squares[picks[I] & 15];
}

KERNEL branches(const int *x, int *out) {
  int steps = 0;
  for (long long n = x[I]; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
  switch (x[I] % 7) {
    case 0: steps += 1000; break;
    case 1: steps *= x[I]; break;
    case 2: return;
    case 3: steps = -steps; break;
    case 4: steps <<= 3; break;
    case 5: steps /= x[I] % 5 + 1; break;
  }
  out[I] = steps;
}

KERNEL shuffles(const int *x, int *out) {
  int v = x[I];
  RESULTS(int, __shfl_sync(ALL, v, 5), __shfl_sync(ALL, v, 11, 8), __shfl_up_sync(ALL, v, 3, 16),
          __shfl_down_sync(ALL, v, 3, 8), __shfl_xor_sync(ALL, v, 21))
}

KERNEL warp_scan(double *x) {
  double total = x[I];
  for (int step = 1; step < 32; step *= 2) {
    double earlier = __shfl_up_sync(ALL, total, step);
    if (threadIdx.x % 32 >= step) total += earlier;
  }
  x[I] = total;
}

KERNEL votes(const int *x, unsigned *out) {
  int v = x[I];
  RESULTS(unsigned, __ballot_sync(ALL, v % 2), (unsigned)__all_sync(ALL, v > 0), (unsigned)__any_sync(ALL, v == 7),
          __match_any_sync(ALL, v % 3), (unsigned)__reduce_add_sync(ALL, v), (unsigned)__reduce_max_sync(ALL, v))
}

KERNEL divergent_shuffles(int *x) {
  if (threadIdx.x % 2) x[I] = __shfl_xor_sync(0xaaaaaaaa, x[I], 2);
  else x[I] = -__shfl_sync(0x55555555, x[I], 4);
}

KERNEL block_sum(const float *x, float *out) {
  __shared__ float sums[32];
  float sum = x[I];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(ALL, sum, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = threadIdx.x < blockDim.x / 32 ? sums[threadIdx.x] : 0;
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(ALL, sum, step);
  if (threadIdx.x == 0) atomicAdd(out, sum);
}

KERNEL warp_reverse(int *x) {
  __shared__ int words[64];
  words[threadIdx.x] = x[I];
  __syncwarp();
  x[I] = words[threadIdx.x ^ 31];
}

KERNEL transpose(const short *x, short *out, int rows, int columns) {
  __shared__ short tile[16][17];
  int row = blockIdx.y * 16, column = blockIdx.x * 16, i = threadIdx.y, j = threadIdx.x;
  if (row + i < rows && column + j < columns) tile[i][j] = x[(row + i) * columns + column + j];
  __syncthreads();
  if (column + i < columns && row + j < rows) out[(column + i) * rows + row + j] = tile[j][i];
}

KERNEL matmul(const float *a, const float *b, float *out, int n) {
  __shared__ float left[8][8], right[8][8];
  int i = threadIdx.y, j = threadIdx.x, row = blockIdx.y * 8 + i, column = blockIdx.x * 8 + j;
  float sum = 0;
  for (int start = 0; start < n; start += 8) {
    left[i][j] = a[row * n + start + j];
    right[i][j] = b[(start + i) * n + column];
    __syncthreads();
    for (int k = 0; k < 8; k++) sum += left[i][k] * right[k][j];
    __syncthreads();
  }
  out[row * n + column] = sum;
}

KERNEL bitonic_sort(int *x) {
  extern __shared__ int keys[];
  unsigned t = threadIdx.x;
  keys[t] = x[I];
  __syncthreads();
  for (unsigned size = 2; size <= blockDim.x; size *= 2)
    for (unsigned step = size / 2; step; step /= 2) {
      int mine = keys[t], theirs = keys[t ^ step];
      __syncthreads();
      keys[t] = ((t & size) == 0) == ((t & step) == 0) ? min(mine, theirs) : max(mine, theirs);
      __syncthreads();
    }
  x[I] = keys[t];
}

KERNEL histogram(const unsigned char *x, unsigned *out) {
  __shared__ unsigned counts[16];
  if (threadIdx.x < 16) counts[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&counts[x[I] / 16], 1);
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(&out[threadIdx.x], counts[threadIdx.x]);
}

KERNEL integer_atomics(const int *x, int *out) {
  int v = x[I];
  atomicMin(out, v), atomicMax(out + 1, v), atomicSub(out + 2, v), atomicXor(out + 3, v), atomicOr(out + 4, v);
  atomicAnd(out + 5, v | 0x70), atomicInc((unsigned *)out + 6, 9), atomicDec((unsigned *)out + 7, 9);
  atomicAdd(out + 9, atomicExch(out + 8, v));
}

KERNEL atomic_product(const double *x, unsigned long long *out) {
  unsigned long long seen = *out, expected;
  do {
    expected = seen;
    seen = atomicCAS(out, expected, __double_as_longlong(__longlong_as_double(expected) * x[I]));
  } while (seen != expected);
}

KERNEL narrow_atomics(__half *one, __half2 *pair, __nv_bfloat16 *brain) {
  atomicAdd(one + I % 3, __float2half(0.5f));
  atomicAdd(pair, __floats2half2_rn(1, -2));
  atomicAdd(brain + I % 3, __float2bfloat16(1));
}

KERNEL half_arithmetic(const __half *x, const __half *y, __half *out) {
  __half a = x[I], b = y[I];
  RESULTS(__half, a + b, a - b, a * b, __hfma(a, b, a), __hmax(a, b), __habs(-a), __hadd_sat(a, b),
          a < b ? a : b, __int2half_rn(__half2int_rz(a) * 999), hrint(a))
}

KERNEL half_pairs(const __half2 *x, const __half2 *y, __half2 *out) {
  __half2 a = x[I], b = y[I];
  RESULTS(__half2, a + b, __hfma2(a, b, a), __hmin2(a, b), __hlt2(a, b), __lowhigh2highlow(a),
          __hfma2_relu(a, b, a), __floats2half2_rn(__high2float(b) / 3, __low2float(a) / 3))
}

KERNEL half_functions(const __half *x, __half *out) {
  __half a = x[I];
  RESULTS(__half, hexp(a), hlog(a), hsqrt(a), hrcp(a), hsin(a), a / __float2half(3))
}

KERNEL bfloat_arithmetic(const __nv_bfloat16 *x, const __nv_bfloat16 *y, __nv_bfloat16 *out) {
  __nv_bfloat16 a = x[I], b = y[I];
  __nv_bfloat162 squares = __hmul2(__halves2bfloat162(a, b), __halves2bfloat162(a, b));
  RESULTS(__nv_bfloat16, a + b, a * b, __hfma(a, b, a), __hmin(a, b), -a, squares.x, squares.y,
          __float2bfloat16(__bfloat162float(a) / 3))
}

#define FUNCTIONS(type, a)                                                                                     \
  RESULTS(type, exp(a), log(a), sin(a * a * a * a * a * a * a * a), cos(a), tan(a), tanh(a), erf(a), atan(a), \
          pow(a, a), cbrt(a), rsqrt(a), log1p(a), expm1(a), tgamma(a), fmod(a * 100, (type)0.75), hypot(a, a + 1))
KERNEL float_functions(const float *x, float *out) { FUNCTIONS(float, x[I]) }
KERNEL double_functions(const double *x, double *out) { FUNCTIONS(double, x[I]) }

KERNEL fast_functions(const float *x, float *out) {
  float a = x[I];
  RESULTS(float, __expf(a), __logf(a), __sinf(a), __cosf(a), __fdividef(3, a), __powf(a, 1.5f), __saturatef(a - 1))
}

KERNEL directed_rounding(const float *x, const float *y, float *out) {
  float a = x[I], b = y[I];
  RESULTS(float, __fadd_rd(a, b), __fadd_ru(a, b), __fmul_rz(a, b), __fdiv_ru(a, b), __fmaf_rd(a, b, a),
          __fsqrt_rz(fabsf(a)), __double2float_ru(a / 3.0), __uint2float_rd(__float_as_uint(a)))
}

KERNEL conversions(const float *x, long long *out) {
  float a = x[I];
  RESULTS(long long, __float2int_rn(a), __float2int_rz(a), __float2int_rd(a), __float2int_ru(a), __float2uint_rz(a),
          isnan(a), isinf(a) != 0, signbit(a) != 0)
}

KERNEL bit_operations(const unsigned *x, const unsigned *y, unsigned *out) {
  unsigned a = x[I], b = y[I];
  RESULTS(unsigned, (unsigned)__popc(a), (unsigned)__clz(a >> b % 32), (unsigned)__ffs(a), __brev(a),
          __byte_perm(a, b, 0x7250), __funnelshift_l(a, b, b), __funnelshift_rc(a, b, b % 64), __umulhi(a, b),
          (unsigned)__mulhi(a, b), __usad(a, b, 1), (a >> 7) & 0x1ff, (unsigned)((int)(a << 9) >> 20), __umul24(a, b))
}

KERNEL long_arithmetic(const long long *x, const long long *y, long long *out) {
  long long a = x[I], b = y[I] >> (y[I] & 63) | 1;
  __int128 wide = (__int128)a * y[I] + ((__int128)y[I] << 40) - a;
  RESULTS(long long, a / b, a % b, __mul64hi(a, b), (long long)wide, (long long)(wide >> 64), llabs(a),
          (signed char)a, (unsigned short)a)
}

KERNEL missing_barrier(int *x) {
  __shared__ int words[64];
  words[threadIdx.x] = x[I];
  __syncwarp();
  x[I] = words[threadIdx.x ^ 32];
}

KERNEL stale_read(int *x, int *out) {
  x[I] = 1;
  __syncthreads();
  out[I] = __ldg(x + (I ^ 1));
}

KERNEL traps(const int *x) {
  if (x[I] == 40) __trap();
}
