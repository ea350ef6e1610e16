// Layers of a network, on row-major matrices.

constexpr int TILE = 16;

// c = a b, on a grid of TILE x TILE blocks. The compiler fuses each product into its addition.
extern "C" __global__ void tiled_matmul(const float* a, const float* b, int rows, int depth, int columns, float* c) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float total = 0.0f;
    for (int k = 0; k < depth; k += TILE) {
        a_tile[y][x] = row < rows && k + x < depth ? a[row * depth + k + x] : 0.0f;
        b_tile[y][x] = column < columns && k + y < depth ? b[(k + y) * columns + column] : 0.0f;
        __syncthreads();
        for (int i = 0; i < TILE; i++) total += a_tile[y][i] * b_tile[i][x];
        __syncthreads();
    }
    if (row < rows && column < columns) c[row * columns + column] = total;
}

__device__ float warp_max(float value) {
    for (int mask = 16; mask > 0; mask /= 2) value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, mask));
    return value;
}

__device__ float warp_total(float value) {
    for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(0xffffffffu, value, mask);
    return value;
}

// A warp for each row.
extern "C" __global__ void softmax(const float* x, int rows, int columns, float* y) {
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= rows) return;
    x += row * columns;
    y += row * columns;
    float largest = __int_as_float(0xff800000), total = 0.0f;
    for (int i = lane; i < columns; i += 32) largest = fmaxf(largest, x[i]);
    largest = warp_max(largest);
    for (int i = lane; i < columns; i += 32) total += expf(x[i] - largest);
    total = warp_total(total);
    for (int i = lane; i < columns; i += 32) y[i] = expf(x[i] - largest) / total;
}

// Every thread gets the total of its block, which is whole warps.
__device__ float block_total(float value) {
    __shared__ float of_warp[32];
    int lane = threadIdx.x % 32;
    value = warp_total(value);
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = warp_total(lane < blockDim.x / 32 ? of_warp[lane] : 0.0f);
    __syncthreads();
    return value;
}

// A block for each row, with one pass for the mean and another for the variance.
extern "C" __global__ void layer_norm(const float* x, const float* weight, const float* bias, int columns, float eps,
                                      float* y) {
    x += blockIdx.x * columns;
    y += blockIdx.x * columns;
    float total = 0.0f, squares = 0.0f;
    for (int i = threadIdx.x; i < columns; i += blockDim.x) total += x[i];
    float mean = block_total(total) / columns;
    for (int i = threadIdx.x; i < columns; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrtf(block_total(squares) / columns + eps);
    for (int i = threadIdx.x; i < columns; i += blockDim.x) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
}
