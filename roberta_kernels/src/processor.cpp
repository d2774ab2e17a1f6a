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

// Zen 3 and its successors have two adders beside their two multipliers, for floats and for integers.
bool is_zen_3_or_later() {
    unsigned vendor[4], version[4];
    __cpuid(0, vendor[EAX], vendor[EBX], vendor[ECX], vendor[EDX]);
    __cpuid(1, version[EAX], version[EBX], version[ECX], version[EDX]);
    const unsigned family = (version[EAX] >> 8 & 0xf) + (version[EAX] >> 20 & 0xff);
    return vendor[EBX] == signature_AMD_ebx && family >= 0x19;
}

constexpr unsigned YMM = 0x6, ZMM = 0xe6, TILES = 0x60000;

constexpr struct {
    const char* name;
    unsigned leaf, subleaf;
    Register where;
    int bit;
    unsigned registers;
} FEATURES[] = {
    {"fma", 1, 0, ECX, 12, YMM},        {"avx2", 7, 0, EBX, 5, YMM},         {"avx_vnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},   {"avx512_vnni", 7, 0, ECX, 11, ZMM}, {"avx512_bf16", 7, 1, EAX, 5, ZMM},
    {"amx_bf16", 7, 0, EDX, 22, TILES}, {"amx_tile", 7, 0, EDX, 24, TILES},  {"amx_int8", 7, 0, EDX, 25, TILES},
};

}  // namespace

EXPORTED bool has_feature(const char* name) {
    if (!std::strcmp(name, "spare_adders")) return is_zen_3_or_later();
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
