/* Sixteen lanes, each an output of its own. Nothing here adds one lane to another, so the width
 * of a machine's registers cannot show in a result.
 *
 * Each instruction set supplies:
 *
 *   floats, ints      16 lanes of f32, and of i32
 *   splat, load, store, load_halves, load_exponents, to_floats, multiply, multiply_add
 *   quad              4 adjacent int8 weights for each lane, as its dot product wants them
 *   load_quad         from 64 bytes
 *   load_nibbles      two quads from 64 bytes: the levels of the low nibbles, then of the high
 *   dot_start, dot    an exact integer dot product, 4 columns at a time. A set that can only
 *                     multiply unsigned weights adds 128 to each, and starts from the
 *                     `correction` that cancels it.
 *   load_factors      16 signed bytes, shifted right and masked, as floats
 *   load_field, merge a quad of small codes: 64 bytes, shifted right (or left, if negative) and masked
 *   load_entries      a quad from one entry of a codebook for each lane
 *   with_signs        an offset, plus or minus a quad, as one bit in each of 64 bytes says
 *   WIDE_REGISTERS    whether 24 `floats` fit in the registers, or only 6
 */
#pragma once
#include "scalar.h"

#if defined(ISA_avx512vnni)
#include "lanes_avx512.h"
#elif defined(ISA_avx2) || defined(ISA_avxvnni)
#include "lanes_avx2.h"
#elif defined(ISA_neon) || defined(ISA_neondot)
#include "lanes_neon.h"
#else
#include "lanes_scalar.h"
#endif

/* A tally is a dot product with small codes, from 0 to 127. A set may keep its running sums in 16 bits,
 * so the caller asks for a carry at least every 128 >> n steps of n-bit codes, and at the last. */
#ifndef SHORT_TALLIES
typedef ints tally;
INLINE tally tally_start(void) { return dot_start(0); }
INLINE tally tally_dot(tally sum, quad w, const int8_t x[4], int carry) { (void)carry; return dot(sum, w, x); }
INLINE ints tally_total(tally sum) { return sum; }
#endif

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#endif

/* Register blocks are loops over constants, which must unroll for their arrays to vanish, and each
 * case of a product gets a copy of its own. Portable or emulated lanes stay in memory whatever is
 * done, and all that would take a compiler minutes, so their builds are COMPACT. */
#ifdef COMPACT
#undef UNROLLED
#define UNROLLED ROLLED
#endif
