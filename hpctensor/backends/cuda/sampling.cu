// Samplers that draw exactly what the reference back end draws. source.py defines hashing.py's constants.

using Bits = unsigned long long;

__device__ Bits scramble(Bits key, Bits counter) {
    Bits bits = key + (counter + 1) * STRIDE;
    bits = (bits ^ (bits >> 30)) * FIRST_MULTIPLIER;
    bits = (bits ^ (bits >> 27)) * SECOND_MULTIPLIER;
    return bits ^ (bits >> 31);
}

__device__ long long below(long long bound, Bits key, Bits counter) {
    return (long long)((scramble(key, counter) >> 11) * 0x1p-53 * bound);
}

extern "C" __global__ void draw_positions(long long bound, Bits key, long long count, long long* positions) {
    const long long draw = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (draw < count) positions[draw] = below(bound, key, draw);
}

extern "C" __global__ void draw_cells(
    const unsigned* rows, const double* odds, const long long* starts, const Bits* rejected, long long rejected_count,
    Bits key, long long order, long long count, unsigned* coords, double* weights
) {
    const long long draw = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (draw >= count) return;
    double weight = 1;
    Bits cell = 0;
    for (long long mode = 0; mode < order; ++mode) {
        const long long slot = starts[mode] + below(starts[mode + 1] - starts[mode], key, mode * count + draw);
        coords[mode * count + draw] = rows[slot];
        weight *= odds[slot];
        cell = scramble(cell, rows[slot]);
    }
    long long low = 0;
    for (long long length = rejected_count; length > 1; length -= length / 2)
        if (rejected[low + length / 2] <= cell) low += length / 2;
    weights[draw] = rejected_count && rejected[low] == cell ? 0 : weight;
}
