/* How each format stores a matrix. formats.py has the same table, and says what a weight is worth.
 *
 * A matrix is padded with zeros to multiples of 32, and stored as panels of 16 rows. A row is a
 * lane. A block is 32 columns. A superblock shares a scale: it is 8 blocks in a format with factors,
 * and else one. A panel holds:
 *
 *   a head, padded to 64 bytes
 *     each superblock  [16 rows] f16 scales, or E8M0 exponents in mxfp4; then any mins, likewise
 *     each block       [1 or 2][16 rows] bytes of factors; then any factors of the mins; then, in a
 *                      grid of over 256 entries, [16 rows] bytes with the top bits of each index
 *   a tile for each block
 *     f32              [32 columns][16 rows] f32
 *     a grid           [entries][16 rows] low bytes of the indices, then a plane of sign bits
 *     any other        a plane of the codes' low 2, 4 or 8 bits, then one of the bits that remain
 *
 * A step is four columns. A plane of n bits is [n][16 rows][4 columns] bytes, and each byte holds its
 * column for 8 / n consecutive steps, the first in the lowest bits.
 */
#pragma once
#include "kernels.h"
#include "scalar.h"

enum { STEPS = BLOCK / 4, SUPERBLOCK = 8 };

typedef enum { NO_FACTORS, BYTE, TWO_BYTES, TWO_NIBBLES, TWO_ODD_NIBBLES } factor_kind;

typedef struct {
    int bits; /* of a code */
    factor_kind factors;
    int has_mins;
    int entry_cols; /* of a codebook that the pack supplies; over 1 for a grid */
    int level_bits; /* that suffice for its levels */
    int divisor;
} traits;

/* The formats that hold a published model's own codes. kept_product.c multiplies them. */
#define KEPT_FORMATS(X)                            \
    X(INT2,       2,  NO_FACTORS,      0, 0, 2, 1) \
    X(INT3,       3,  NO_FACTORS,      0, 0, 3, 1) \
    X(INT4,       4,  NO_FACTORS,      0, 0, 4, 1) \
    X(INT5,       5,  NO_FACTORS,      0, 0, 5, 1) \
    X(MIN4,       4,  NO_FACTORS,      1, 0, 4, 1) \
    X(MIN5,       5,  NO_FACTORS,      1, 0, 5, 1) \
    X(K2,         2,  TWO_NIBBLES,     1, 0, 2, 1) \
    X(K3,         3,  TWO_BYTES,       0, 0, 3, 1) \
    X(K4,         4,  BYTE,            1, 0, 4, 1) \
    X(K5,         5,  BYTE,            1, 0, 5, 1) \
    X(K6,         6,  TWO_BYTES,       0, 0, 6, 1) \
    X(TABLE4,     4,  NO_FACTORS,      0, 1, 8, 1) \
    X(TABLE4K,    4,  BYTE,            0, 1, 8, 1) \
    X(GRID8X256,  8,  BYTE,            0, 8, 7, 8) \
    X(GRID8X1024, 10, TWO_ODD_NIBBLES, 0, 8, 7, 8) \
    X(GRID4X256,  8,  BYTE,            0, 4, 7, 4) \
    X(GRID4X512,  9,  BYTE,            0, 4, 5, 1)

INLINE traits traits_of(lk_format format) {
#define ROW(name, ...) [LK_##name] = {__VA_ARGS__},
    static const traits table[] = {
        [LK_F32] = {.bits = 32}, [LK_Q8] = {.bits = 8}, [LK_Q4] = {.bits = 4}, [LK_MXFP4] = {.bits = 4},
        KEPT_FORMATS(ROW)
    };
#undef ROW
    return table[format];
}

INLINE int is_kept(lk_format format) { return format > LK_MXFP4; }
INLINE int is_grid(traits t) { return t.entry_cols > 1; }
INLINE int blocks_per_scale(traits t) { return t.factors ? SUPERBLOCK : 1; }
INLINE int factor_bytes(traits t) { return LANES * (t.factors == TWO_BYTES ? 2 : t.factors != NO_FACTORS); }

/* What the head has for each superblock, and for each block. */
INLINE size_t scale_record_bytes(lk_format format) {
    return LANES * (format == LK_F32 ? 0 : format == LK_MXFP4 ? 1 : 2 << traits_of(format).has_mins);
}

INLINE size_t block_record_bytes(traits t) {
    return (factor_bytes(t) << t.has_mins) + (is_grid(t) && t.bits > 8 ? LANES : 0);
}

INLINE size_t scale_records_bytes(lk_format format, int blocks) {
    return ceil_div(blocks, blocks_per_scale(traits_of(format))) * scale_record_bytes(format);
}

INLINE size_t head_bytes(lk_format format, int blocks) {
    size_t used = scale_records_bytes(format, blocks) + blocks * block_record_bytes(traits_of(format));
    return (used + 63) / 64 * 64;
}

/* Each block's share of the head. */
INLINE size_t head_share_bytes(lk_format format) {
    traits t = traits_of(format);
    return scale_record_bytes(format) / blocks_per_scale(t) + block_record_bytes(t);
}

INLINE size_t tile_bytes(lk_format format) {
    traits t = traits_of(format);
    return LANES * (is_grid(t) ? BLOCK / t.entry_cols + BLOCK / 8 : BLOCK * t.bits / 8);
}

/* A strip is two panels: 32 outputs, and the unit of work. */
INLINE size_t strip_bytes(lk_format format, int blocks) {
    return 2 * (head_bytes(format, blocks) + (size_t)blocks * tile_bytes(format));
}
