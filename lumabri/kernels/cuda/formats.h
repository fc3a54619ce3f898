/* Reading the panels that c/formats.h describes, for every format but f32.
 *
 * A part is the columns of a block that share a scale: all 32, or 16. A thread reads a quad, which
 * is four rows of one part, because that is what one 16-byte load brings.
 */
#pragma once
#include "device.h"
#include "expert_math.h"
#include "model.h"

/* program.py writes model.h, which gives these traits for each of a program's formats. A format's
 * table or grid is in `codebooks`, from word CODEBOOK_ on. */
template <int BITS_, int FACTORS_, bool HAS_MINS_, int ENTRY_COLS_, int OFFSET_, int DIVISOR_,
          bool HAS_EXPONENTS_, int CODEBOOK_>
struct format {
    static constexpr int BITS = BITS_, FACTORS = FACTORS_, ENTRY_COLS = ENTRY_COLS_, DIVISOR = DIVISOR_;
    static constexpr int OFFSET = OFFSET_; /* by which `levels` are too large */
    static constexpr int CODEBOOK = CODEBOOK_;
    static constexpr bool HAS_MINS = HAS_MINS_, HAS_EXPONENTS = HAS_EXPONENTS_;
    static constexpr bool IS_TABLE = ENTRY_COLS == 1, IS_GRID = ENTRY_COLS > 1;

    static constexpr int PARTS = FACTORS >= TWO_BYTES ? 2 : 1; /* of a block */
    static constexpr int STEPS = BLOCK / 4 / PARTS;            /* of a part */
    static constexpr int ENTRIES = IS_GRID ? 4 * STEPS / ENTRY_COLS : 0; /* likewise */
    /* A grid's only plane has its signs. */
    static constexpr int LOW_BITS = IS_GRID ? 1 : BITS == 8 ? 8 : BITS < 4 ? 2 : 4;
    static constexpr int HIGH_BITS = IS_GRID ? 0 : BITS - LOW_BITS;

    static constexpr int BLOCKS_PER_SCALE = FACTORS == NONE ? 1 : 8;
    static constexpr int SCALE_RECORD_BYTES = LANES * (HAS_EXPONENTS ? 1 : HAS_MINS ? 4 : 2);
    static constexpr int FACTOR_BYTES = LANES * (FACTORS == TWO_BYTES ? 2 : FACTORS != NONE);
    static constexpr int BLOCK_RECORD_BYTES = FACTOR_BYTES * (1 + HAS_MINS) + LANES * (BITS > 8);
    static constexpr int INDEX_BYTES = LANES * PARTS * ENTRIES;
    static constexpr int TILE_BYTES = INDEX_BYTES + 64 * (LOW_BITS + HIGH_BITS);
};

template <typename F> INLINE int scale_records_bytes(int blocks) {
    return ceil_div(blocks, F::BLOCKS_PER_SCALE) * F::SCALE_RECORD_BYTES;
}

template <typename F> INLINE int head_bytes(int blocks) {
    return ceil_div(scale_records_bytes<F>(blocks) + blocks * F::BLOCK_RECORD_BYTES, 64) * 64;
}

template <typename F> INLINE size_t panel_bytes(int blocks) {
    return head_bytes<F>(blocks) + (size_t)blocks * F::TILE_BYTES;
}

template <typename F> INLINE size_t strip_bytes(int blocks) { return 2 * panel_bytes<F>(blocks); }

/* A quad's share of a plane of BITS. Each line has a word for each row. */
template <int BITS, int STEPS> struct plane {
    static constexpr int LINES = (STEPS * BITS + 7) / 8;
    uint4 lines[LINES ? LINES : 1];
};

/* What a format lacks is never loaded, and takes no register. */
template <typename F> struct quad {
    plane<F::LOW_BITS, F::STEPS> low;
    plane<F::HIGH_BITS, F::STEPS> high;
    uint32_t indices[F::IS_GRID ? F::ENTRIES : 1], index_tops;
    uint2 scales, mins;
    uint32_t factors, min_factors;
};

template <typename T> INLINE T load(const uint8_t *items, int index) {
    return __ldg((const T *)items + index);
}

template <int BITS, int STEPS>
INLINE void load_plane(const uint8_t *stored, int half, int number, plane<BITS, STEPS> *into) {
#pragma unroll
    for (int line = 0; line < plane<BITS, STEPS>::LINES; line++)
        into->lines[line] = load<uint4>(stored, 4 * (half * STEPS * BITS / 8 + line) + number);
}

/* Quad `number`, from 0 to 3, of a panel's `part`. Nothing here waits for what it loads, so the
 * caller's next steps hide the latency. */
template <typename F>
INLINE void load_quad(const uint8_t *panel, int blocks, int part, int number, quad<F> *into) {
    int block = part / F::PARTS, half = part % F::PARTS;
    const uint8_t *tile = panel + head_bytes<F>(blocks) + block * F::TILE_BYTES;
    load_plane(tile + F::INDEX_BYTES, half, number, &into->low);
    load_plane(tile + 64 * F::LOW_BITS, half, number, &into->high);
#pragma unroll
    for (int entry = 0; entry < F::ENTRIES; entry++)
        into->indices[entry] = load<uint32_t>(tile + LANES * (half * F::ENTRIES + entry), number);

    const uint8_t *scales = panel + block / F::BLOCKS_PER_SCALE * F::SCALE_RECORD_BYTES;
    if (F::HAS_EXPONENTS) into->scales.x = load<uint32_t>(scales, number);
    else into->scales = load<uint2>(scales, number);
    if (F::HAS_MINS) into->mins = load<uint2>(scales + 2 * LANES, number);

    if (F::FACTORS == NONE) return;
    const uint8_t *record = panel + scale_records_bytes<F>(blocks) + block * F::BLOCK_RECORD_BYTES;
    if (F::BITS > 8) into->index_tops = load<uint32_t>(record + F::FACTOR_BYTES, number);
    if (F::FACTORS == TWO_BYTES) record += half * LANES;
    into->factors = load<uint32_t>(record, number);
    if (F::HAS_MINS) into->min_factors = load<uint32_t>(record + F::FACTOR_BYTES, number);
}

/* Keeps memory busy during the arithmetic, since a second quad would not fit in registers.
 * Between them, a panel's four threads name each 32-byte sector of the tile. */
template <typename F>
INLINE void prefetch_quad(const uint8_t *panel, int blocks, int part, int number) {
    int block = part / F::PARTS;
    const uint8_t *tile = panel + head_bytes<F>(blocks) + block * F::TILE_BYTES;
#pragma unroll
    for (int at = 0; at < F::TILE_BYTES; at += 128)
        if (at + 32 * number < F::TILE_BYTES) prefetch(tile + at + 32 * number);
    prefetch(panel + block / F::BLOCKS_PER_SCALE * F::SCALE_RECORD_BYTES);
}

/* A row's scale or min, times its factor. Every product here is exact. */
template <typename F> INLINE float factored(uint2 stored, uint32_t factors, int half, int row) {
    if (F::HAS_EXPONENTS) /* whose levels are doubled */
        return float_of((stored.x >> 8 * row & 0xff) << 23) * 0.5f;
    float scale = from_half((uint16_t)((row < 2 ? stored.x : stored.y) >> 16 * (row % 2)));
    if (F::FACTORS == NONE) return scale;
    if (F::DIVISOR > 1) scale *= 1.0f / F::DIVISOR;
    int byte = (int8_t)(factors >> 8 * row), nibble = byte >> 4 * half & 15;
    return scale * (float)(F::FACTORS <= TWO_BYTES ? byte : F::FACTORS == TWO_NIBBLES ? nibble : 2 * nibble + 1);
}

INLINE uint32_t word_of(uint4 line, int row) {
    return row == 0 ? line.x : row == 1 ? line.y : row == 2 ? line.z : line.w;
}

/* A step's four fields, one to a byte. */
template <int BITS, int STEPS>
INLINE uint32_t fields(const plane<BITS, STEPS> *stored, int half, int row, int step) {
    int shift = step * BITS % 8 + half * (STEPS * BITS % 8);
    return word_of(stored->lines[step * BITS / 8], row) >> shift & ((1u << BITS) - 1) * 0x01010101;
}

/* The entries of a table of 16 bytes that the low four nibbles of `codes` name. */
INLINE uint32_t look_up(const uint32_t table[4], uint32_t codes) {
    uint32_t low = __byte_perm(table[0], table[1], codes & 0x7777);
    uint32_t high = __byte_perm(table[2], table[3], codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

/* The levels of a step's four columns, plus OFFSET, as signed bytes. */
template <typename F> INLINE uint32_t levels(const quad<F> *w, int half, int row, int step) {
    const uint32_t *codebook = codebooks + F::CODEBOOK;
    if constexpr (F::IS_TABLE) { /* A word's nibbles are the columns 0 4 1 5 2 6 3 7 of two steps. */
        uint32_t word = word_of(w->low.lines[step / 2], row);
        return __byte_perm(look_up(codebook, word), look_up(codebook, word >> 16), step % 2 ? 0x7531 : 0x6420);
    } else if constexpr (F::IS_GRID) {
        constexpr int WORDS = F::ENTRY_COLS / 4, TOP_BITS = F::BITS - 8;
        int entry = step / WORDS;
        uint32_t top = w->index_tops >> (8 * row + TOP_BITS * (half * F::ENTRIES + entry));
        uint32_t index = (top << 8 | (w->indices[entry] >> 8 * row & 0xff)) & ((1 << F::BITS) - 1);
        uint32_t sizes = __ldg(codebook + index * WORDS + step % WORDS);
        uint32_t negative = fields(&w->low, half, row, step) * 0xff;
        return F::OFFSET * 0x01010101u + (sizes & ~negative) - (sizes & negative); /* no byte carries */
    } else if constexpr (F::HIGH_BITS > 0) {
        return fields(&w->low, half, row, step) | fields(&w->high, half, row, step) << F::LOW_BITS;
    } else {
        return fields(&w->low, half, row, step);
    }
}
