/* The matrix product for the formats that keep a published model's own codes.
 *
 * All are one algorithm, which the compiler specialises by each format's traits. Levels are made
 * small unsigned numbers, which every processor multiplies fastest, and the offset that this adds
 * is taken off again with the sum of the inputs.
 */
#include "lanes.h"
#include "product.h"

/* This many inputs share each load of unpacked levels, and this many blocks are unpacked at a time. */
enum { INPUTS = WIDE_REGISTERS ? 6 : 4, RUN_BLOCKS = SUPERBLOCK };

#define EACH_PANEL UNROLLED for (int p = 0; p < 2; p++)
#define EACH_INPUT UNROLLED for (int i = 0; i < count; i++)
#define EACH_STEP UNROLLED for (int step = 0; step < STEPS; step++)

/* One block of one panel. A part is the columns that share a factor: all 32, or 16. */
typedef struct {
    const uint8_t *tile;
    const int8_t *codebook;
    const uint16_t *indices; /* in a grid: [entries][16 rows] */
    floats scales[2], mins[2]; /* of each part */
} block;

typedef uint16_t grid_indices[BLOCK / 4 * LANES];

INLINE int parts_of(traits t) { return t.factors >= TWO_BYTES ? 2 : 1; }
INLINE int is_table(traits t) { return t.entry_cols == 1; }
INLINE int offset_of(traits t) { return t.has_mins || is_table(t) ? 0 : 1 << (t.level_bits - 1); }

/* Every product here is exact. */
INLINE floats part_scales(traits t, const uint8_t *halves, const uint8_t *stored, int part) {
    floats scales = load_halves((const uint16_t *)halves);
    if (t.factors == NO_FACTORS) return scales;
    if (t.divisor > 1) scales = multiply(scales, splat(1.0f / t.divisor));
    if (t.factors <= TWO_BYTES) return multiply(scales, load_factors(stored + part * LANES, 0, -1));
    floats factors = load_factors(stored, 4 * part, 15);
    if (t.factors == TWO_ODD_NIBBLES) factors = multiply_add(factors, splat(2), splat(1));
    return multiply(scales, factors);
}

INLINE void join_indices(traits t, const uint8_t *restrict low, const uint8_t *restrict tops,
                         uint16_t *restrict indices) {
    int extra = t.bits - 8, entries = BLOCK / t.entry_cols;
    UNROLLED for (int entry = 0; entry < entries; entry++) {
#pragma omp simd
        for (int i = 0; i < LANES; i++) {
            uint16_t top = extra ? (uint16_t)(tops[i] << (8 - extra * entry)) : 0;
            indices[entry * LANES + i] = low[entry * LANES + i] | (top & ((1 << t.bits) - 256));
        }
    }
    __asm__("" : "+m"(*(grid_indices *)indices)); /* or each is pulled out of a register, slowly */
}

INLINE block block_of(lk_coding coding, const uint8_t *panel, int blocks, int b, uint16_t *indices) {
    traits t = traits_of(coding.format);
    const uint8_t *scales = panel + (unsigned)b / blocks_per_scale(t) * scale_record_bytes(coding.format);
    const uint8_t *factors = panel + scale_records_bytes(coding.format, blocks) + b * block_record_bytes(t);
    block w = {.tile = panel + head_bytes(coding.format, blocks) + b * tile_bytes(coding.format),
               .codebook = coding.codebook, .indices = indices};
    if (is_grid(t)) join_indices(t, w.tile, factors + factor_bytes(t), indices);
    UNROLLED for (int part = 0; part < parts_of(t); part++) {
        w.scales[part] = part_scales(t, scales, factors, part);
        if (t.has_mins) w.mins[part] = part_scales(t, scales + 2 * LANES, factors + factor_bytes(t), part);
    }
    return w;
}

/* A step's field in a plane of `bits`, moved to bit `to`. */
INLINE quad from_plane(const uint8_t *plane, int bits, int step, int to) {
    int steps = 8 / bits;
    return load_field(plane + 64 * (step / steps), bits * (step % steps) - to, ((1 << bits) - 1) << to);
}

/* A step's levels, plus the offset. Those of a table take all 8 bits, and so stay signed. */
INLINE quad levels(traits t, const block *w, int step) {
    if (is_table(t)) return load_nibbles(w->tile + 64 * (step / 2), w->codebook, step % 2);
    if (is_grid(t)) {
        int steps = t.entry_cols / 4;
        quad sizes = load_entries(w->codebook, t.entry_cols, w->indices + step / steps * LANES, step % steps);
        return with_signs(sizes, w->tile + BLOCK / t.entry_cols * LANES, step, offset_of(t));
    }
    int low_bits = t.bits < 4 ? 2 : 4;
    quad low = from_plane(w->tile, low_bits, step, 0);
    if (t.bits == low_bits) return low;
    return merge(low, from_plane(w->tile + 64 * low_bits, t.bits - low_bits, step, low_bits));
}

/* Adds the block's product with each of `count` inputs to its sum. The block's levels are `unpacked`
 * already, or that is null. */
INLINE void add_block(traits t, const block *w, const quad *unpacked, int count,
                      const input_block *const x[], floats sums[]) {
    int steps = STEPS / parts_of(t);
    UNROLLED for (int part = 0; part < parts_of(t); part++) {
        int carry_steps = is_table(t) ? steps : min_int(steps, 128 >> t.level_bits);
        ints signed_dots[INPUTS];
        tally small_dots[INPUTS];
        EACH_INPUT signed_dots[i] = dot_start(x[i]->correction), small_dots[i] = tally_start();
        UNROLLED for (int done = 0; done < steps; done++) {
            int step = part * steps + done, carry = (done + 1) % carry_steps == 0;
            quad weights = unpacked ? unpacked[step] : levels(t, w, step);
            EACH_INPUT {
                const int8_t *four = x[i]->wire.codes + 4 * step;
                if (is_table(t)) signed_dots[i] = dot(signed_dots[i], weights, four);
                else small_dots[i] = tally_dot(small_dots[i], weights, four, carry);
            }
        }
        EACH_INPUT {
            floats dots = to_floats(is_table(t) ? signed_dots[i] : tally_total(small_dots[i]));
            floats inputs = splat(parts_of(t) == 2 ? x[i]->half_sums[part] : x[i]->sum);
            floats input_scale = splat(x[i]->wire.scale);
            if (offset_of(t)) dots = multiply_add(inputs, splat(-offset_of(t)), dots); /* exact */
            if (t.has_mins) {
                floats term = multiply_add(dots, w->scales[part], multiply(w->mins[part], inputs));
                sums[i] = multiply_add(term, input_scale, sums[i]);
            } else {
                sums[i] = multiply_add(dots, multiply(w->scales[part], input_scale), sums[i]);
            }
        }
    }
}

/* Each block's turn asks for its share of the next strip. */
INLINE void look_ahead(lk_format format, const uint8_t *next, int b) {
    size_t share = 2 * (head_share_bytes(format) + tile_bytes(format));
    UNROLLED for (size_t at = 0; at < share; at += 64) __builtin_prefetch(next + b * share + at);
}

/* Where memory is what a lone input waits for, it gains a fifth by asking for each line just before
 * its turn. */
INLINE void look_just_ahead(lk_format format, const uint8_t *panel, const uint8_t *next, int blocks, int b) {
    size_t tile = tile_bytes(format), tiles = blocks * tile, ahead = b * tile + AHEAD_BYTES;
    const uint8_t *soon = head_bytes(format, blocks) + (ahead < tiles ? panel + ahead : next + (ahead - tiles));
    __builtin_prefetch(next + b * head_share_bytes(format));
    UNROLLED for (size_t at = 0; at < tile; at += 64) __builtin_prefetch(soon + at);
}

__attribute__((unused)) /* by the scalar build */
INLINE void lone_input(lk_coding coding, const uint8_t *strip, const uint8_t *next, int blocks,
                       const input_block *x, float *out) {
    size_t panel_bytes = strip_bytes(coding.format, blocks) / 2;
    floats sums[2] = {splat(0), splat(0)};
    int waits_for_memory = tile_bytes(coding.format) >= LANES * BLOCK / 2; /* from 4 bits up */
    for (int b = 0; b < blocks; b++) {
        if (!waits_for_memory) look_ahead(coding.format, next, b);
        EACH_PANEL {
            if (waits_for_memory)
                look_just_ahead(coding.format, strip + p * panel_bytes, next + p * panel_bytes, blocks, b);
            grid_indices indices;
            block w = block_of(coding, strip + p * panel_bytes, blocks, b, indices);
            add_block(traits_of(coding.format), &w, NULL, 1, (const input_block *[]){x + b}, sums + p);
        }
    }
    EACH_PANEL store(out + p * LANES, sums[p]);
}

/* Some consecutive blocks of a panel, unpacked. They fit in the fastest cache beside their inputs. */
typedef struct {
    int first, count;
    block blocks[RUN_BLOCKS];
    quad levels[RUN_BLOCKS][STEPS];
} run;

INLINE void add_run(traits t, const run *w, int count, const uint8_t *const inputs[], floats sums[]) {
    for (int b = 0; b < w->count; b++) {
        const input_block *x[INPUTS];
        EACH_INPUT x[i] = (const input_block *)inputs[i] + w->first + b;
        add_block(t, w->blocks + b, w->levels[b], count, x, sums);
    }
}

/* Each tile is unpacked once, for all the inputs. */
INLINE void many_inputs(lk_coding coding, const uint8_t *strip, const uint8_t *next, int blocks,
                        const uint8_t *const inputs[], int count, float *out, size_t out_stride) {
    traits t = traits_of(coding.format);
    size_t panel_bytes = strip_bytes(coding.format, blocks) / 2;
    floats sums[2][BATCH];
    for (int i = 0; i < count; i++) sums[0][i] = sums[1][i] = splat(0);
    run w;
    for (w.first = 0; w.first < blocks; w.first += RUN_BLOCKS) {
        w.count = min_int(RUN_BLOCKS, blocks - w.first);
        ROLLED for (int p = 0; p < 2; p++) {
            for (int b = 0; b < w.count; b++) {
                if (b % 2 == p) look_ahead(coding.format, next, w.first + b);
                grid_indices indices;
                w.blocks[b] = block_of(coding, strip + p * panel_bytes, blocks, w.first + b, indices);
                EACH_STEP w.levels[b][step] = levels(t, w.blocks + b, step);
            }
            int i = 0;
            for (; i + INPUTS <= count; i += INPUTS) add_run(t, &w, INPUTS, inputs + i, sums[p] + i);
            for (; i < count; i++) add_run(t, &w, 1, inputs + i, sums[p] + i);
        }
    }
    for (int i = 0; i < count; i++) EACH_PANEL store(out + i * out_stride + p * LANES, sums[p][i]);
}

#define PARAMETERS                                                           \
    lk_coding coding, const uint8_t *strip, const uint8_t *next, int blocks, \
        const uint8_t *const inputs[], int count, float *out, size_t out_stride

#ifdef COMPACT

void kept_strip_product(PARAMETERS) {
    many_inputs(coding, strip, next, blocks, inputs, count, out, out_stride);
}

#else

#define PRODUCT(name, ...)                                                                  \
    static void product_##name(PARAMETERS) {                                                \
        coding.format = LK_##name;                                                          \
        if (count == 1) lone_input(coding, strip, next, blocks, (const void *)*inputs, out); \
        else many_inputs(coding, strip, next, blocks, inputs, count, out, out_stride);      \
    }
KEPT_FORMATS(PRODUCT)

void kept_strip_product(PARAMETERS) {
#define ENTRY(name, ...) [LK_##name] = product_##name,
    static void (*const products[])(PARAMETERS) = {KEPT_FORMATS(ENTRY)};
    products[coding.format](coding, strip, next, blocks, inputs, count, out, out_stride);
}

#endif
