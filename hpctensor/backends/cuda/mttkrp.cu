// The sum of an integrand over a tile's entries, and its gradient in every mode, in one pass.
//
// A group of LANES threads takes a stretch of consecutive sorted entries, with the components spread over
// its lanes: row accesses coalesce, and skew cannot unbalance the work. The outer modes' rows and gradients
// stay in registers until their index changes, which leaves one atomic row update for each inner mode.
//
// source.py defines the types Real, Index, Datum and Weight, the constants, and the functions value and slope.

constexpr int INNER = ORDER - OUTER;
constexpr int SLOTS = (RANK + LANES - 1) / LANES;
constexpr int GROUPS_IN_A_WARP = 32 / LANES;

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// Modes come in sort order, outer ones first. Every field is 64 bits wide, as backend.py packs them.
struct Mode {
    const Real* factor;
    Real* gradient;  // null if it is not wanted
    long long copies, copy_size;  // a short mode's gradient has several copies, so that atomics seldom collide
};
struct Modes { Mode of[ORDER]; };

template <typename T> struct alignas(BATCH * sizeof(T) < 16 ? BATCH * sizeof(T) : 16) Batch { T at[BATCH]; };

// One lane's share of a factor row.
struct Row {
    Real slot[SLOTS];

    __device__ Row(Real number = 0) { EACH(s, SLOTS) slot[s] = number; }
    __device__ Row operator*(const Row& other) const { Row r; EACH(s, SLOTS) r.slot[s] = slot[s] * other.slot[s]; return r; }
    __device__ void operator+=(const Row& other) { EACH(s, SLOTS) slot[s] += other.slot[s]; }
    __device__ double total() const { double sum = 0; EACH(s, SLOTS) sum += slot[s]; return sum; }
};

__device__ bool holds(int lane, int s) { return (s + 1) * LANES <= RANK || s * LANES + lane < RANK; }

__device__ Row load(const Real* matrix, unsigned index, int lane) {
    const Real* first = matrix + (size_t)index * RANK + lane;
    Row row;
    EACH(s, SLOTS) if (holds(lane, s)) row.slot[s] = __ldg(first + s * LANES);
    return row;
}

__device__ void add_into(Real* matrix, unsigned index, int lane, const Row& row) {
    if (!matrix) return;
    Real* first = matrix + (size_t)index * RANK + lane;
    EACH(s, SLOTS) if (holds(lane, s)) atomicAdd(first + s * LANES, row.slot[s]);
}

template <int COUNT> __device__ Row product(Row start, const Row* rows, int without = -1) {
    EACH(n, COUNT) if (n != without) start = start * rows[n];
    return start;
}

__device__ double group_total(double part, unsigned group_mask) {
    _Pragma("unroll") for (int gap = LANES / 2; gap; gap /= 2) part += __shfl_xor_sync(group_mask, part, gap);
    return part;
}

__device__ void add_over_block(double* result, double part) {
    __shared__ double of_warp[THREADS / 32];
    _Pragma("unroll") for (int gap = 16; gap; gap /= 2) part += __shfl_xor_sync(~0u, part, gap);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = part;
    __syncthreads();
    if (threadIdx.x == 0) {
        double sum = 0;
        EACH(warp, THREADS / 32) sum += of_warp[warp];
        atomicAdd(result, sum);
    }
}

// `indices` holds ORDER rows of `padded` numbers. It, `data` and `weights` are padded to whole batches.
// `weights` is read only if WEIGHTED.
extern "C" __global__ void __launch_bounds__(THREADS) mttkrp(
    const Modes modes, const Index* __restrict__ indices, const Datum* __restrict__ data,
    const Weight* __restrict__ weights, long long count, long long padded, long long stretch, double scale,
    double* __restrict__ result
) {
    const int lane = threadIdx.x % 32 % LANES, group_in_warp = threadIdx.x % 32 / LANES;
    const unsigned group_mask = (~0u >> (32 - LANES)) << (group_in_warp * LANES);
    const long long group = ((long long)blockIdx.x * (THREADS / 32) + threadIdx.x / 32) * GROUPS_IN_A_WARP + group_in_warp;
    const long long start = group * stretch;
    const int length = group_in_warp < GROUPS_IN_A_WARP ? max(min(stretch, count - start), 0LL) : 0;

    Real* gradients[ORDER];
    EACH(n, ORDER) {
        const Mode& mode = modes.of[n];
        gradients[n] = mode.gradient + blockIdx.x % (unsigned)mode.copies * mode.copy_size;
    }

    // u is the product of the outer rows; t gathers the run's weighted inner rows.
    constexpr unsigned NONE = ~0u;
    unsigned current[OUTER + 1];
    Row outer[OUTER + 1], pending[OUTER + 1], u(1), t;
    EACH(n, OUTER) current[n] = NONE;
    double sum = 0;

    const auto end_run = [&] {
        EACH(n, OUTER) pending[n] += product<OUTER>(t, outer, n);
        if (LINEAR) sum += (t * u).total();
        t = Row();
    };
    const auto flush = [&](int n) {
        if (current[n] != NONE) add_into(gradients[n], current[n], lane, pending[n]);
        pending[n] = Row();
    };

    for (int done = 0; done < length; done += BATCH) {
        Batch<Index> index[ORDER];
        EACH(n, ORDER) index[n] = *(const Batch<Index>*)(indices + n * padded + start + done);
        const Batch<Datum> x = *(const Batch<Datum>*)(data + start + done);
        Batch<Weight> weight = {};
        if (WEIGHTED) weight = *(const Batch<Weight>*)(weights + start + done);
        // All of a batch's rows are asked for before any is used, to overlap their latencies.
        Row inner[BATCH][INNER];
        EACH(b, BATCH) EACH(n, INNER) inner[b][n] = load(modes.of[OUTER + n].factor, index[OUTER + n].at[b], lane);

        double own_x = 0, own_m = 0, own_weight = 0;
        EACH(b, BATCH) if (done + b < length) {
            bool new_run = false;
            EACH(n, OUTER) new_run |= index[n].at[b] != current[n];
            if (new_run) {
                end_run();
                EACH(n, OUTER) if (index[n].at[b] != current[n]) {
                    flush(n);
                    current[n] = index[n].at[b];
                    outer[n] = load(modes.of[n].factor, current[n], lane);
                }
                u = product<OUTER>(Row(1), outer);
            }
            const Row v = product<INNER>(Row(1), inner[b]);
            const double m = LINEAR ? 0 : group_total((u * v).total(), group_mask);
            if (lane == b) own_x = x.at[b], own_m = m, own_weight = weight.at[b];
            const Row w(scale * slope(x.at[b], m, weight.at[b]));
            t += w * v;
            EACH(n, INNER) add_into(gradients[OUTER + n], index[OUTER + n].at[b], lane, product<INNER>(w * u, inner[b], n));
        }
        // Each of the first lanes finishes one entry, so a logarithm is taken once a batch.
        if (!LINEAR && lane < BATCH && done + lane < length) sum += scale * value(own_x, own_m, own_weight);
    }
    end_run();
    EACH(n, OUTER) flush(n);
    add_over_block(result, sum);
}

// Adds a gradient's copies into it, and clears them for the next pass.
extern "C" __global__ void add_copies(Real* __restrict__ gradient, Real* __restrict__ copies, long long count, long long size) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= size) return;
    double sum = 0;
    for (long long copy = 0; copy < count; ++copy) sum += copies[copy * size + at];
    for (long long copy = 0; copy < count; ++copy) copies[copy * size + at] = 0;
    gradient[at] += sum;
}
