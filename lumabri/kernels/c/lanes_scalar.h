/* The lanes in portable C. This file is the meaning of the others. */

#define COMPACT
#define WIDE_REGISTERS 0
#define LANEWISE(type, value)                               \
    type result;                                            \
    for (int i = 0; i < LANES; i++) result.at[i] = (value); \
    return result

typedef struct { float at[LANES]; } floats;
typedef struct { int32_t at[LANES]; } ints;
typedef struct { int16_t column[4][LANES]; } quad;

INLINE floats splat(float x) { LANEWISE(floats, x); }
INLINE floats load(const float *from) { LANEWISE(floats, from[i]); }
INLINE void store(float *to, floats x) { memcpy(to, &x, sizeof x); }
INLINE floats load_halves(const uint16_t *from) { LANEWISE(floats, from_half(from[i])); }
INLINE floats load_exponents(const uint8_t *from) { LANEWISE(floats, float_of((uint32_t)from[i] << 23)); }
INLINE floats to_floats(ints x) { LANEWISE(floats, (float)x.at[i]); }
INLINE floats multiply(floats a, floats b) { LANEWISE(floats, a.at[i] * b.at[i]); }

static floats __attribute__((unused)) multiply_add(floats a, floats b, floats c) {
    LANEWISE(floats, fmaf(a.at[i], b.at[i], c.at[i]));
}

INLINE quad load_quad(const uint8_t *from) {
    quad weights;
    for (int i = 0; i < LANES; i++)
        for (int c = 0; c < 4; c++) weights.column[c][i] = (int8_t)from[4 * i + c];
    return weights;
}

INLINE quad load_nibbles(const uint8_t *from, const int8_t levels[16], int high) {
    uint8_t weights[4 * LANES];
    for (int i = 0; i < 4 * LANES; i++) weights[i] = (uint8_t)levels[from[i] >> 4 * high & 15];
    return load_quad(weights);
}

INLINE ints dot_start(int32_t correction) { (void)correction; LANEWISE(ints, 0); }

/* Two products fit in 16 bits, because no input is -128. */
INLINE ints dot(ints sum, quad w, const int8_t x[4]) {
    LANEWISE(ints, sum.at[i] + (int16_t)(w.column[0][i] * x[0] + w.column[1][i] * x[1]) +
                       (int16_t)(w.column[2][i] * x[2] + w.column[3][i] * x[3]));
}

#define QUADWISE(value)                                                       \
    quad result;                                                              \
    for (int c = 0; c < 4; c++)                                               \
        for (int i = 0; i < LANES; i++) result.column[c][i] = (int16_t)(value); \
    return result

INLINE floats load_factors(const uint8_t *from, int shift, int mask) {
    LANEWISE(floats, (float)((int8_t)from[i] >> shift & mask));
}

INLINE quad load_field(const uint8_t *from, int shift, int mask) {
    QUADWISE(from[4 * i + c] << 8 >> (8 + shift) & mask);
}

INLINE quad merge(quad a, quad b) { QUADWISE(a.column[c][i] | b.column[c][i]); }

INLINE quad load_entries(const int8_t *codebook, int cols, const uint16_t indices[LANES], int step) {
    QUADWISE(codebook[indices[i] * cols + 4 * step + c]);
}

INLINE quad with_signs(quad sizes, const uint8_t *from, int bit, int offset) {
    QUADWISE(from[4 * i + c] >> bit & 1 ? offset - sizes.column[c][i] : offset + sizes.column[c][i]);
}
