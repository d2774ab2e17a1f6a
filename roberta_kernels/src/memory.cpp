// Memory for the kernels.
#include <cstdlib>
#include <utility>
#ifdef _WIN32
#include <malloc.h>
#elif defined(__linux__)
#include <sys/mman.h>
#endif

#include "system.h"

static thread_local bool has_failed = false;

bool is_out_of_memory() { return has_failed; }
bool had_memory() { return !std::exchange(has_failed, false); }

void* allocate(Index bytes, Index alignment) {
    void* memory = nullptr;
#ifdef _WIN32
    memory = _aligned_malloc(bytes, alignment);
#else
    if (posix_memalign(&memory, alignment, bytes)) memory = nullptr;
#endif
    has_failed |= !memory;
    return memory;
}

EXPORTED void release(void* memory) {
#ifdef _WIN32
    _aligned_free(memory);
#else
    std::free(memory);
#endif
}

// One short text reads all the weights once, and on small pages it waits for their addresses too.
EXPORTED void* allocate_for_weights(Index bytes) {
#ifdef __linux__
    if (constexpr Index HUGE_PAGE = 2 << 20; bytes >= HUGE_PAGE) {
        void* memory = allocate(bytes, HUGE_PAGE);
        return had_memory() ? madvise(memory, bytes, MADV_HUGEPAGE), memory : nullptr;
    }
#endif
    void* memory = allocate(bytes);
    return had_memory() ? memory : nullptr;
}

// For `std::vector`, which holds only bookkeeping. Whatever can be large comes from `allocate`.
#ifndef __SANITIZE_ADDRESS__
void* operator new(size_t bytes) {
    void* memory = std::malloc(bytes ? bytes : 1);
    if (!memory) std::abort();
    return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
#endif
