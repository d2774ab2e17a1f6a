// All that the kernels need of the operating system: memory and threads.
//
// Only the headers of the C++ library are used, since compiling the library itself would double the time of an install.
// So there are no exceptions, and the threads are POSIX's, which the compiler also provides on Windows.
#pragma once
#include <sched.h>

#include <cstdint>

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

using Index = int64_t;  // `long` has 32 bits on Windows.

// Memory that starts at a cache line. If there is none, it gives null and notes that for the calling thread.
void* allocate(Index bytes, Index alignment = 64);
EXPORTED void release(void* memory);

// Whether an allocation of this thread has failed. `had_memory` asks the opposite, and forgets the failure.
bool is_out_of_memory();
bool had_memory();

// Calls task(rank, context) with rank 0 on this thread, and with the ranks up to `threads` on others. A rank may start
// late or not at all, so no task may wait for a certain other one.
using Task = void (*)(int rank, void* context);
void run_on_threads(int threads, Task task, void* context);

// One turn of a loop that waits. A long wait lets other threads have the core, since there may be more than cores.
inline void wait_a_moment(int turn) {
    constexpr int BUSY_TURNS = 1000;
    if (turn >= BUSY_TURNS) return void(sched_yield());
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
}
