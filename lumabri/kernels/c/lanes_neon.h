/* The lanes in four NEON registers, with or without the dot-product extension. */
#include <arm_neon.h>

#define WIDE_REGISTERS 0
#define QUARTERS(type, value)                        \
    type result;                                     \
    { enum { q = 0 }; result.val[q] = (value); }     \
    { enum { q = 1 }; result.val[q] = (value); }     \
    { enum { q = 2 }; result.val[q] = (value); }     \
    { enum { q = 3 }; result.val[q] = (value); }     \
    return result

typedef struct { float32x4_t val[4]; } floats;
typedef struct { int32x4_t val[4]; } ints;
typedef struct { int8x16_t val[4]; } quad;

INLINE floats splat(float x) { QUARTERS(floats, vdupq_n_f32(x)); }
INLINE floats load(const float *from) { QUARTERS(floats, vld1q_f32(from + 4 * q)); }
INLINE floats to_floats(ints x) { QUARTERS(floats, vcvtq_f32_s32(x.val[q])); }
INLINE floats multiply(floats a, floats b) { QUARTERS(floats, vmulq_f32(a.val[q], b.val[q])); }

INLINE void store(float *to, floats x) {
    for (int q = 0; q < 4; q++) vst1q_f32(to + 4 * q, x.val[q]);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    QUARTERS(floats, vfmaq_f32(c.val[q], a.val[q], b.val[q]));
}

INLINE floats load_halves(const uint16_t *from) {
    QUARTERS(floats, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + 4 * q))));
}

INLINE floats load_exponents(const uint8_t *from) {
    QUARTERS(floats, vreinterpretq_f32_u32(vshlq_n_u32(
                         ((uint32x4_t){from[4 * q], from[4 * q + 1], from[4 * q + 2], from[4 * q + 3]}), 23)));
}

INLINE quad load_quad(const uint8_t *from) {
    QUARTERS(quad, vreinterpretq_s8_u8(vld1q_u8(from + 16 * q)));
}

INLINE uint8x16_t nibbles(uint8x16_t bytes, int high) {
    return high ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15));
}

INLINE quad load_nibbles(const uint8_t *from, const int8_t levels[16], int high) {
    QUARTERS(quad, vqtbl1q_s8(vld1q_s8(levels), nibbles(vld1q_u8(from + 16 * q), high)));
}

INLINE int32x4_t dot_4(int32x4_t sum, int8x16_t w, int8x16_t x) {
#ifdef ISA_neondot
    return vdotq_s32(sum, w, x);
#else /* two products fit in 16 bits, because no input is -128 */
    int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(w, x)));
#endif
}

INLINE ints dot_start(int32_t correction) { (void)correction; QUARTERS(ints, vdupq_n_s32(0)); }

INLINE ints dot(ints sum, quad w, const int8_t x[4]) {
    int32_t four;
    memcpy(&four, x, 4);
    QUARTERS(ints, dot_4(sum.val[q], w.val[q], vreinterpretq_s8_s32(vdupq_n_s32(four))));
}

INLINE floats load_factors(const uint8_t *from, int shift, int mask) {
    int8x16_t bytes = vandq_s8(vshlq_s8(vld1q_s8((const int8_t *)from), vdupq_n_s8(-shift)), vdupq_n_s8(mask));
    int16x8_t wide[2] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
    QUARTERS(floats, vcvtq_f32_s32(q % 2 ? vmovl_high_s16(wide[q / 2]) : vmovl_s16(vget_low_s16(wide[q / 2]))));
}

INLINE quad load_field(const uint8_t *from, int shift, int mask) {
    QUARTERS(quad, vreinterpretq_s8_u8(vandq_u8(vshlq_u8(vld1q_u8(from + 16 * q), vdupq_n_s8(-shift)), vdupq_n_u8(mask))));
}

INLINE quad merge(quad a, quad b) { QUARTERS(quad, vorrq_s8(a.val[q], b.val[q])); }

INLINE int8x16_t four_entries(const int32_t *words, int cols, const uint16_t at[4], int step) {
    if (cols == 4) return vreinterpretq_s8_s32((int32x4_t){words[at[0]], words[at[1]], words[at[2]], words[at[3]]});
    int32x4_t a = vcombine_s32(vld1_s32(words + 2 * at[0]), vld1_s32(words + 2 * at[1]));
    int32x4_t b = vcombine_s32(vld1_s32(words + 2 * at[2]), vld1_s32(words + 2 * at[3]));
    return vreinterpretq_s8_s32(step ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b));
}

INLINE quad load_entries(const int8_t *codebook, int cols, const uint16_t indices[LANES], int step) {
    QUARTERS(quad, four_entries((const int32_t *)codebook, cols, indices + 4 * q, step));
}

INLINE quad with_signs(quad sizes, const uint8_t *from, int bit, int offset) {
    int8x16_t middle = vdupq_n_s8(offset);
    QUARTERS(quad, vbslq_s8(vtstq_u8(vld1q_u8(from + 16 * q), vdupq_n_u8(1 << bit)),
                            vsubq_s8(middle, sizes.val[q]), vaddq_s8(middle, sizes.val[q])));
}
