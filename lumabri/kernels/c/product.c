/* The inner loops of the matrix product, where nearly all of the time goes. */
#include "product.h"

#include "lanes.h"

/* The register block: this many panels against this many inputs. */
enum { PANELS = WIDE_REGISTERS ? 2 : 1, INPUTS = WIDE_REGISTERS ? 6 : 4 };

/* The hardware's prefetcher would stop at every page boundary, so each block's turn asks for a few
 * lines of the next strip. */
typedef struct {
    const uint8_t *at;
    int lines_per_block;
} lookahead;

INLINE void look_ahead(lookahead *ahead) {
    for (int line = 0; line < ahead->lines_per_block; line++, ahead->at += 64)
        __builtin_prefetch(ahead->at, 0, 2);
}

INLINE floats weight_scales(lk_format format, const uint8_t *panel, int block) {
    if (format != LK_MXFP4) return load_halves((const uint16_t *)panel + block * LANES);
    return multiply(load_exponents(panel + block * LANES), splat(0.5f)); /* its levels are doubled */
}

INLINE quad weights(lk_format format, const uint8_t *tile, int step) {
    if (format == LK_Q8) return load_quad(tile + 64 * step);
    return load_nibbles(tile + 64 * (step / 2), format == LK_Q4 ? q4_levels : mxfp4_levels, step % 2);
}

#define EACH_PANEL UNROLLED for (int p = 0; p < PANELS; p++)
#define EACH_INPUT UNROLLED for (int i = 0; i < count; i++)

/* `format` and `count` are constants wherever this is inlined. */
INLINE void register_block(lk_format format, int count, const uint8_t *panels, int blocks,
                           const uint8_t *const inputs[], float *out, size_t out_stride,
                           lookahead *shared) {
    size_t panel_bytes = strip_bytes(format, blocks) / 2;
    const uint8_t *tile = panels + head_bytes(format, blocks);
    lookahead ahead = *shared;
    floats sums[INPUTS][PANELS];
    EACH_INPUT EACH_PANEL sums[i][p] = splat(0);

    for (int b = 0; b < blocks; b++, tile += tile_bytes(format)) {
        look_ahead(&ahead);
        if (format == LK_F32) {
            for (int c = 0; c < BLOCK; c++) EACH_PANEL {
                floats w = load((const float *)(tile + p * panel_bytes) + c * LANES);
                EACH_INPUT {
                    floats x = splat(((const float *)inputs[i])[b * BLOCK + c]);
                    sums[i][p] = multiply_add(w, x, sums[i][p]);
                }
            }
            continue;
        }
        const input_block *x[INPUTS];
        ints dots[INPUTS][PANELS];
        EACH_INPUT x[i] = (const input_block *)inputs[i] + b;
        EACH_INPUT EACH_PANEL dots[i][p] = dot_start(x[i]->correction);
        UNROLLED for (int step = 0; step < BLOCK / 4; step++) {
            quad w[PANELS];
            EACH_PANEL w[p] = weights(format, tile + p * panel_bytes, step);
            EACH_INPUT EACH_PANEL dots[i][p] = dot(dots[i][p], w[p], x[i]->wire.codes + 4 * step);
        }
        EACH_PANEL {
            floats scales = weight_scales(format, panels + p * panel_bytes, b);
            EACH_INPUT {
                floats scale = multiply(scales, splat(x[i]->wire.scale));
                sums[i][p] = multiply_add(to_floats(dots[i][p]), scale, sums[i][p]);
            }
        }
    }
    EACH_INPUT EACH_PANEL store(out + i * out_stride + p * LANES, sums[i][p]);
    *shared = ahead;
}

/* A lone input waits for memory, and for nothing else. It does a tenth better by reading both panels at
 * once, and by asking for each line just before its turn. */
INLINE void lone_input(lk_format format, const uint8_t *strip, const uint8_t *next, int blocks,
                       const input_block *x, float *out) {
    enum { PANELS = 2 }; /* this hides the other */
    size_t panel_bytes = strip_bytes(format, blocks) / 2, scales = head_bytes(format, blocks);
    floats sums[PANELS] = {splat(0), splat(0)};

    for (int b = 0; b < blocks; b++, x++) {
        size_t at = scales + b * tile_bytes(format), ahead = at + AHEAD_BYTES;
        const uint8_t *soon = ahead < panel_bytes ? strip + ahead : next + scales + (ahead - panel_bytes);
        EACH_PANEL __builtin_prefetch(next + p * panel_bytes + b * head_share_bytes(format));
        ints dots[PANELS] = {dot_start(x->correction), dot_start(x->correction)};
        UNROLLED for (int step = 0; step < BLOCK / 4; step++) EACH_PANEL {
            size_t done = step * tile_bytes(format) / (BLOCK / 4);
            if (done % 64 == 0) __builtin_prefetch(soon + p * panel_bytes + done);
            quad w = weights(format, strip + p * panel_bytes + at, step);
            dots[p] = dot(dots[p], w, x->wire.codes + 4 * step);
        }
        EACH_PANEL {
            floats scale = multiply(weight_scales(format, strip + p * panel_bytes, b), splat(x->wire.scale));
            sums[p] = multiply_add(to_floats(dots[p]), scale, sums[p]);
        }
    }
    EACH_PANEL store(out + p * LANES, sums[p]);
}

/* The same in f32, where a panel's column is a line of the cache, and its tiles follow without a gap. */
INLINE void lone_f32_input(const uint8_t *strip, int blocks, const float *x, float *out) {
    enum { PANELS = 2 };
    size_t panel_bytes = strip_bytes(LK_F32, blocks) / 2;
    floats sums[PANELS] = {splat(0), splat(0)};
    for (int c = 0; c < blocks * BLOCK; c++, strip += sizeof(float) * LANES) EACH_PANEL {
        __builtin_prefetch(strip + p * panel_bytes + AHEAD_BYTES);
        sums[p] = multiply_add(load((const float *)(strip + p * panel_bytes)), splat(x[c]), sums[p]);
    }
    EACH_PANEL store(out + p * LANES, sums[p]);
}

INLINE void strip_of(lk_format format, const uint8_t *strip, const uint8_t *next, int blocks,
                     const uint8_t *const inputs[], int count, float *out, size_t out_stride) {
    if (count == 1) {
        if (format == LK_F32) lone_f32_input(strip, blocks, (const float *)*inputs, out);
        else lone_input(format, strip, next, blocks, (const input_block *)*inputs, out);
        return;
    }
    size_t bytes = strip_bytes(format, blocks);
    int groups = ceil_div(count, INPUTS);
    lookahead ahead = {next, ceil_div((int)(bytes / 64), blocks * groups * (2 / PANELS))};

    for (int p = 0; p < 2; p += PANELS) {
        for (int g = 0, first = 0, size; g < groups; g++, first += size) {
            size = (count - first) / (groups - g); /* even groups: a lone input is slow */
#define GROUP_OF(n)                                                                            \
    if (n <= INPUTS && size == n)                                                              \
        register_block(format, min_int(n, INPUTS), strip + p * bytes / 2, blocks, inputs + first, \
                       out + first * out_stride + p * LANES, out_stride, &ahead);
#ifdef COMPACT
            GROUP_OF(min_int(size, INPUTS))
#else
            GROUP_OF(1) GROUP_OF(2) GROUP_OF(3) GROUP_OF(4) GROUP_OF(5) GROUP_OF(6)
#endif
        }
    }
}

void strip_product(lk_coding coding, const uint8_t *strip, const uint8_t *next, int blocks,
                   const uint8_t *const inputs[], int count, float *out, size_t out_stride) {
#define FORMAT(name) \
    if (coding.format == name) strip_of(name, strip, next, blocks, inputs, count, out, out_stride);
    FORMAT(LK_F32) FORMAT(LK_Q8) FORMAT(LK_Q4) FORMAT(LK_MXFP4)
    if (is_kept(coding.format)) kept_strip_product(coding, strip, next, blocks, inputs, count, out, out_stride);
}
