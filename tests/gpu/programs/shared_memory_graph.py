"""A captured kernel needs more shared memory than its function is allowed after the capture."""

import cupy
import steps
from steps import WIDTH

SHARED_BYTES = 64 * 1024
add_row = cupy.RawKernel(
    r"""
    extern "C" __global__ void add_row(float* sums, const float* matrix, int width) {
      extern __shared__ float staged[];
      const int column = blockIdx.x * blockDim.x + threadIdx.x;
      float* own = staged + 15 * 1024 + threadIdx.x;
      *own = sums[column] / 2;
      for (int row = 0; row < width; ++row) *own += matrix[row * width + column];
      sums[column] = *own;
    }""",
    "add_row",
)
matrices = [cupy.full((WIDTH, WIDTH), layer + 1, dtype=cupy.float32) for layer in range(24)]
sums = cupy.zeros(WIDTH, dtype=cupy.float32)
cupy.cuda.Device().synchronize()

add_row.max_dynamic_shared_size_bytes = SHARED_BYTES
with cupy.cuda.Stream(non_blocking=True) as stream:
    stream.begin_capture()
    for matrix in matrices:
        arguments = (sums, matrix, cupy.int32(WIDTH))
        add_row((WIDTH // 32,), (32,), arguments, shared_mem=SHARED_BYTES)
    graph = stream.end_capture()


def step(_index):
    add_row.max_dynamic_shared_size_bytes = 1024
    graph.launch(stream)
    stream.synchronize()
    return sums.get()


steps.run(step, cupy.get_default_memory_pool().total_bytes)
