/* The lanes in one AVX-512 register, with VNNI's dot product of unsigned and signed bytes. */
#include <immintrin.h>

#define WIDE_REGISTERS 1

typedef __m512 floats;
typedef __m512i ints;
typedef __m512i quad;

INLINE floats splat(float x) { return _mm512_set1_ps(x); }
INLINE floats load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void store(float *to, floats x) { _mm512_storeu_ps(to, x); }
INLINE floats to_floats(ints x) { return _mm512_cvtepi32_ps(x); }
INLINE floats multiply(floats a, floats b) { return _mm512_mul_ps(a, b); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE floats load_halves(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE floats load_exponents(const uint8_t *from) {
    __m512i exponents = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(exponents, 23));
}

INLINE quad plus_128(__m512i bytes) { return _mm512_xor_si512(bytes, _mm512_set1_epi8(-128)); }
INLINE quad load_quad(const uint8_t *from) { return plus_128(_mm512_loadu_si512(from)); }

INLINE quad load_nibbles(const uint8_t *from, const int8_t levels[16], int high) {
    __m512i table = plus_128(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)levels)));
    __m512i bytes = _mm512_loadu_si512(from);
    if (high) bytes = _mm512_srli_epi16(bytes, 4);
    return _mm512_shuffle_epi8(table, _mm512_and_si512(bytes, _mm512_set1_epi8(15)));
}

INLINE ints dot_start(int32_t correction) { return _mm512_set1_epi32(correction); }

INLINE ints dot(ints sum, quad w, const int8_t x[4]) {
    int32_t four;
    memcpy(&four, x, 4);
    return _mm512_dpbusd_epi32(sum, w, _mm512_set1_epi32(four));
}

INLINE floats load_factors(const uint8_t *from, int shift, int mask) {
    __m512i factors = _mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
    return to_floats(_mm512_and_si512(_mm512_srli_epi32(factors, shift), _mm512_set1_epi32(mask)));
}

INLINE quad load_field(const uint8_t *from, int shift, int mask) {
    __m512i bytes = _mm512_loadu_si512(from);
    bytes = shift < 0 ? _mm512_slli_epi16(bytes, -shift) : _mm512_srli_epi16(bytes, shift);
    return _mm512_and_si512(bytes, _mm512_set1_epi8((char)mask));
}

INLINE quad merge(quad a, quad b) { return _mm512_or_si512(a, b); }

INLINE quad load_entries(const int8_t *codebook, int cols, const uint16_t indices[LANES], int step) {
    __m512i at = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)indices));
    return cols == 4 ? _mm512_i32gather_epi32(at, codebook, 4) : _mm512_i32gather_epi32(at, codebook + 4 * step, 8);
}

INLINE quad with_signs(quad sizes, const uint8_t *from, int bit, int offset) {
    __mmask64 negative = _mm512_test_epi8_mask(_mm512_loadu_si512(from), _mm512_set1_epi8((char)(1 << bit)));
    __m512i middle = _mm512_set1_epi8((char)offset);
    return _mm512_mask_sub_epi8(_mm512_add_epi8(middle, sizes), negative, middle, sizes);
}
