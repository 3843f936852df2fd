// Runs a kernel's grid on the host, one block at a time. Each thread is a fiber that runs until it has to wait.
//
// A launch ends with a message on a deadlock, a shuffle outside its mask, a misaligned access, or an access outside the
// kernel's arrays. Threads never run at once, so this finds no race between atomic and plain updates.

#include <csetjmp>
#include <cstdint>
#include <cstring>
#include <ucontext.h>

#define WARPS_CPP
#include "cuda.h"

Dimension threadIdx, blockIdx, blockDim;

struct Region { uintptr_t start, stop, is_writable; };

namespace {

constexpr unsigned MOST_THREADS = 1024, STACK_BYTES = 1 << 16;

struct Thread {
    jmp_buf place;
    unsigned mask;  // of the shuffle that it waits in, or 0
    int gap;
    double given, taken;
} threads[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];

jmp_buf host;
const char* fault;
void (*kernel)(void**);
void** arguments;
const Region *regions, *regions_end;
unsigned started, finished, at_barrier, in_shuffle[MOST_THREADS / 32];
unsigned ready[MOST_THREADS], ready_count;

[[noreturn]] void leave(const char* message) {
    fault = message;
    _longjmp(host, 1);
}

[[noreturn]] void run_next() {
    if (!ready_count) leave(finished == blockDim.x ? nullptr : "deadlock: threads wait for others that never come");
    threadIdx.x = ready[--ready_count];
    _longjmp(threads[threadIdx.x].place, 1);
}

// swapcontext would make a system call at every switch, so it only starts the fibers.
void wait() {
    if (!_setjmp(threads[threadIdx.x].place)) run_next();
}

void fiber() {
    if (!_setjmp(threads[started].place)) _longjmp(host, 1);
    for (;;) {
        kernel(arguments);
        ++finished;
        wait();
    }
}

void start_fibers(unsigned count) {
    for (; started < count; ++started) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {.ss_sp = stacks[started], .ss_size = STACK_BYTES};
        makecontext(&context, fiber, 0);
        if (!_setjmp(host)) setcontext(&context);
    }
}

// The last that is put in `ready` runs first. So thread 0 runs ahead, as it would have to for a barrier to be missed.
void release_all() {
    for (ready_count = 0; ready_count < blockDim.x; ++ready_count) ready[ready_count] = blockDim.x - 1 - ready_count;
}

inline void check(uintptr_t address, size_t bytes, bool is_write) {
    if (address - (uintptr_t)stacks < sizeof stacks) return;
    for (const Region* each = regions; each != regions_end; ++each)
        if (each->start <= address && address + bytes <= each->stop && (each->is_writable || !is_write)) return;
    leave(is_write ? "a write outside the kernel's arrays" : "a read outside the kernel's arrays");
}

}  // namespace

extern "C" {

void __syncthreads() {
    if (++at_barrier == blockDim.x) {
        at_barrier = 0;
        release_all();
    }
    wait();
}

double __shfl_xor_sync(unsigned mask, double number, int gap) {
    const unsigned lane = threadIdx.x % 32, first = threadIdx.x - lane;
    if (!(mask >> lane & mask >> (lane ^ gap) % 32 & 1)) leave("a shuffle with a lane outside its mask");
    Thread &self = threads[threadIdx.x], *warp = threads + first;
    self.mask = mask, self.gap = gap, self.given = number;
    unsigned& arrived = in_shuffle[first / 32];
    arrived |= 1u << lane;
    bool is_last = (arrived & mask) == mask;
    for (unsigned rest = mask; is_last && rest; rest &= rest - 1) is_last = warp[__builtin_ctz(rest)].mask == mask;
    if (!is_last) {
        wait();
        return self.taken;
    }
    arrived &= ~mask;
    for (unsigned rest = mask; rest; rest &= rest - 1) {
        const unsigned other = __builtin_ctz(rest);
        warp[other].taken = warp[(other ^ warp[other].gap) % 32].given;
        if (other != lane) ready[ready_count++] = first + other;
    }
    return self.taken;
}

// Returns what went wrong, or null. The first region is the shared memory, which a block finds full of NaN.
const char* launch(void (*entry)(void**), void** given, unsigned blocks, unsigned size, const Region* allowed, int count) {
    start_fibers(size);
    kernel = entry, arguments = given, regions = allowed, regions_end = allowed + count, blockDim.x = size;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        memset((void*)regions->start, 0xFF, regions->stop - regions->start);
        memset(in_shuffle, 0, sizeof in_shuffle);
        finished = at_barrier = 0;
        release_all();
        if (!_setjmp(host)) run_next();
        if (fault) {
            started = 0;  // The fibers stand in the middle of this kernel.
            return fault;
        }
    }
    return nullptr;
}

// The compiler's sanitizers call these at each access through a pointer.
#define HOOKS(bytes) \
    void __asan_load##bytes##_noabort(uintptr_t address) { check(address, bytes, false); } \
    void __asan_store##bytes##_noabort(uintptr_t address) { check(address, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t bytes) { check(address, bytes, false); }
void __asan_storeN_noabort(uintptr_t address, size_t bytes) { check(address, bytes, true); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { leave("a misaligned access"); }

}
