// What the processor can do. This library alone runs on every processor, so it is loaded first.
#include <cstring>

#include "system.h"

#ifdef __x86_64__
#include <cpuid.h>

namespace {

enum Register { EAX, EBX, ECX, EDX };

bool has_bit(unsigned leaf, unsigned subleaf, Register where, int bit) {
    unsigned found[4];
    return __get_cpuid_count(leaf, subleaf, found + EAX, found + EBX, found + ECX, found + EDX) &&
           found[where] >> bit & 1;
}

// An instruction is of use only if the system saves its registers when it switches threads.
bool system_saves(unsigned registers) {
    constexpr int HAS_XGETBV = 27;
    unsigned saved = 0, high = 0;
    if (has_bit(1, 0, ECX, HAS_XGETBV)) asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return (saved & registers) == registers;
}

constexpr unsigned YMM = 0x6, ZMM = 0xe6;

constexpr struct {
    const char* name;
    unsigned leaf, subleaf;
    Register where;
    int bit;
    unsigned registers;
} FEATURES[] = {
    {"fma", 1, 0, ECX, 12, YMM},      {"avx2", 7, 0, EBX, 5, YMM},         {"avx_vnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},  {"avx512dq", 7, 0, EBX, 17, ZMM},    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM}, {"avx512_vnni", 7, 0, ECX, 11, ZMM}, {"avx512_bf16", 7, 1, EAX, 5, ZMM},
};

}  // namespace

EXPORTED bool has_feature(const char* name) {
    for (const auto& each : FEATURES) {
        if (std::strcmp(name, each.name)) continue;
        return has_bit(each.leaf, each.subleaf, each.where, each.bit) && system_saves(each.registers);
    }
    return false;
}

#elif defined(__APPLE__)

// Every one of Apple's chips has the dot product.
EXPORTED bool has_feature(const char* name) { return !std::strcmp(name, "asimddp"); }

#else
#include <sys/auxv.h>

// A program may not read ARM's own registers of features, so Linux passes them on.
EXPORTED bool has_feature(const char* name) {
    constexpr int DOT_PRODUCT = 20;
    return !std::strcmp(name, "asimddp") && getauxval(AT_HWCAP) >> DOT_PRODUCT & 1;
}

#endif
