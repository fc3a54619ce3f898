/* What NVRTC lacks, having no system headers, and an instruction that has no intrinsic. */
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INLINE __device__ __forceinline__

/* Brings an address into the L2 cache. Nothing waits for it. Only the A100's and H100's kind have
 * so much bandwidth that they need it, and NVRTC 12.9 crashes on it for sm_120. */
INLINE void prefetch(const void *address) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
#endif
}
