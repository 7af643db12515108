"""CUDA C++ sources and projects for tests."""

SCALE = """\
template <typename T, int N>
__global__ void __launch_bounds__(256) scale(const T* x, T* y, float a, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * a * N;
}
"""


def storing(value, *before):
    """Return a kernel that stores an expression, after these lines."""
    return "\n".join([*before, f"__global__ void store(int* out) {{ *out = {value}; }}", ""])


def write_files(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
