/* The lanes in two AVX2 registers, with or without AVX-VNNI's dot product. */
#include <immintrin.h>

#define WIDE_REGISTERS 0
#define HALVES(type, value)                             \
    type result;                                        \
    { enum { h = 0 }; result.half[h] = (value); }       \
    { enum { h = 1 }; result.half[h] = (value); }       \
    return result

typedef struct { __m256 half[2]; } floats;
typedef struct { __m256i half[2]; } ints;
typedef ints quad;

INLINE __m128i load_16_bytes(const void *from) { return _mm_loadu_si128(from); }
INLINE __m256i load_32_bytes(const void *from) { return _mm256_loadu_si256(from); }

INLINE floats splat(float x) { HALVES(floats, _mm256_set1_ps(x)); }
INLINE floats load(const float *from) { HALVES(floats, _mm256_loadu_ps(from + 8 * h)); }
INLINE floats to_floats(ints x) { HALVES(floats, _mm256_cvtepi32_ps(x.half[h])); }
INLINE floats multiply(floats a, floats b) { HALVES(floats, _mm256_mul_ps(a.half[h], b.half[h])); }

INLINE void store(float *to, floats x) {
    _mm256_storeu_ps(to, x.half[0]);
    _mm256_storeu_ps(to + 8, x.half[1]);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    HALVES(floats, _mm256_fmadd_ps(a.half[h], b.half[h], c.half[h]));
}

INLINE floats load_halves(const uint16_t *from) {
    HALVES(floats, _mm256_cvtph_ps(load_16_bytes(from + 8 * h)));
}

INLINE floats load_exponents(const uint8_t *from) {
    HALVES(floats, _mm256_castsi256_ps(_mm256_slli_epi32(
                       _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(from + 8 * h))), 23)));
}

#ifdef ISA_avxvnni

INLINE __m256i as_weights(__m256i bytes) { return _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)); }
INLINE ints dot_start(int32_t correction) { HALVES(ints, _mm256_set1_epi32(correction)); }
INLINE __m256i dot_8(__m256i sum, __m256i w, __m256i x) { return _mm256_dpbusd_avx_epi32(sum, w, x); }

#else

INLINE __m256i as_weights(__m256i bytes) { return bytes; }
INLINE ints dot_start(int32_t correction) { (void)correction; HALVES(ints, _mm256_setzero_si256()); }

/* The multiply wants one unsigned side, so the weight's sign moves to the input. Its 16-bit sums
 * of two products cannot saturate, because no input is -128. */
INLINE __m256i dot_8(__m256i sum, __m256i w, __m256i x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    __asm__("" : "+x"(sum)); /* or gcc regroups the additions, and runs out of registers */
    return sum;
}

#endif

INLINE quad load_quad(const uint8_t *from) { HALVES(quad, as_weights(load_32_bytes(from + 32 * h))); }

INLINE quad load_nibbles(const uint8_t *from, const int8_t levels[16], int high) {
    __m256i table = as_weights(_mm256_broadcastsi128_si256(load_16_bytes(levels)));
    HALVES(quad, _mm256_shuffle_epi8(
                     table, _mm256_and_si256(_mm256_srli_epi16(load_32_bytes(from + 32 * h), 4 * high),
                                             _mm256_set1_epi8(15))));
}

INLINE ints dot(ints sum, quad w, const int8_t x[4]) {
    int32_t four;
    memcpy(&four, x, 4);
    HALVES(ints, dot_8(sum.half[h], w.half[h], _mm256_set1_epi32(four)));
}

INLINE floats load_factors(const uint8_t *from, int shift, int mask) {
    HALVES(floats, _mm256_cvtepi32_ps(_mm256_and_si256(
                       _mm256_srli_epi32(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(from + 8 * h))), shift),
                       _mm256_set1_epi32(mask))));
}

INLINE __m256i shifted(const uint8_t *from, int shift) {
    __m256i bytes = load_32_bytes(from);
    return shift < 0 ? _mm256_slli_epi16(bytes, -shift) : _mm256_srli_epi16(bytes, shift);
}

INLINE quad load_field(const uint8_t *from, int shift, int mask) {
    HALVES(quad, _mm256_and_si256(shifted(from + 32 * h, shift), _mm256_set1_epi8((char)mask)));
}

INLINE quad merge(quad a, quad b) { HALVES(quad, _mm256_or_si256(a.half[h], b.half[h])); }

/* The gather instruction is slow on most of these processors. Broadcasts cost only their loads. */
INLINE __m256 entry_everywhere(const int8_t *codebook, int cols, size_t index) {
    if (cols == 4) return _mm256_broadcast_ss((const float *)codebook + index);
    return _mm256_castpd_ps(_mm256_broadcast_sd((const double *)codebook + index));
}

INLINE __m256i eight_entries(const int8_t *codebook, int cols, const uint16_t at[8], int step) {
#define TWO(first, second, lanes) \
    _mm256_blend_ps(entry_everywhere(codebook, cols, at[first]), entry_everywhere(codebook, cols, at[second]), lanes)
    if (cols == 4) {
        __m256 low = _mm256_blend_ps(TWO(0, 1, 0xaa), TWO(2, 3, 0xaa), 0xcc);
        return _mm256_castps_si256(_mm256_blend_ps(low, _mm256_blend_ps(TWO(4, 5, 0xaa), TWO(6, 7, 0xaa), 0xcc), 0xf0));
    }
    __m256 a = _mm256_blend_ps(TWO(0, 1, 0xcc), TWO(4, 5, 0xcc), 0xf0);
    __m256 b = _mm256_blend_ps(TWO(2, 3, 0xcc), TWO(6, 7, 0xcc), 0xf0);
    return _mm256_castps_si256(step ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88));
}

INLINE quad load_entries(const int8_t *codebook, int cols, const uint16_t indices[LANES], int step) {
    HALVES(quad, eight_entries(codebook, cols, indices + 8 * h, step));
}

INLINE quad with_signs(quad sizes, const uint8_t *from, int bit, int offset) {
    __m256i one = _mm256_set1_epi8(1); /* or a byte of zero would clear the weight */
    HALVES(quad, _mm256_add_epi8(_mm256_sign_epi8(sizes.half[h], _mm256_or_si256(shifted(from + 32 * h, bit - 7), one)),
                                 _mm256_set1_epi8((char)offset)));
}

#ifdef ISA_avx2
#define SHORT_TALLIES

typedef struct { ints total, recent; } tally; /* `recent` has two 16-bit sums in each lane */

INLINE tally tally_start(void) { return (tally){dot_start(0), dot_start(0)}; }
INLINE ints tally_total(tally sum) { return sum.total; }

INLINE tally tally_dot(tally sum, quad w, const int8_t x[4], int carry) {
    int32_t four;
    memcpy(&four, x, 4);
    for (int h = 0; h < 2; h++) {
        __m256i recent = _mm256_add_epi16(sum.recent.half[h], _mm256_maddubs_epi16(w.half[h], _mm256_set1_epi32(four)));
        __m256i kept = carry ? _mm256_add_epi32(sum.total.half[h], _mm256_madd_epi16(recent, _mm256_set1_epi16(1))) : recent;
        __asm__("" : "+x"(kept)); /* as in dot_8 */
        if (carry) sum.total.half[h] = kept, sum.recent.half[h] = _mm256_setzero_si256();
        else sum.recent.half[h] = kept;
    }
    return sum;
}
#endif
