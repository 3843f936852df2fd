// What NVRTC gives a kernel, for a host compiler. It includes nothing, so that a kernel compiles in a moment.

struct Dimension { unsigned x; };
using size_t = decltype(sizeof 0);

extern "C" {
extern Dimension threadIdx, blockIdx, blockDim;
void __syncthreads();
double __shfl_xor_sync(unsigned mask, double number, int gap);
}

#ifndef WARPS_CPP
#define __device__ inline
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("shared")))

extern "C" {
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));
double sqrt(double), exp(double), expm1(double), log(double), log1p(double), tanh(double), fabs(double);
double pow(double, double), fmax(double, double), fmin(double, double);
}

template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <typename T> T __ldg(const T* address) { return *address; }
// Only one thread runs at a time.
template <typename T> void atomicAdd(T* address, T number) { *address += number; }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
#endif
