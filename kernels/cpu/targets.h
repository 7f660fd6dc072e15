// The instruction sets that Highway compiles for. Include it before any of Highway's headers.
#pragma once

// Older sets cannot round to fp16, and newer ones add nothing to a loop that waits for memory.
#undef HWY_DISABLED_TARGETS
#ifdef __arm__  // 32-bit NEON has no fp64, and flushes subnormals
#define HWY_DISABLED_TARGETS (~(HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#endif
