/* The known-answer test: every kernel on fixed inputs of awkward sizes, hashed.
 *
 * A process runs this before it trusts a build, and peers compare the answers that their model uses.
 * So each answer starts afresh and depends on no other, and a released one never changes: a new
 * kernel, format or option gets a new answer.
 */
#include "pool.h"
#include "product.h"

enum { ROWS = 7, WIDTH = 72, INNER = 40, SAMPLES = 4096, MATRIX_BYTES = 1 << 17 };

typedef struct {
    uint64_t random, hash;
    lk_answer *next;
    float x[SAMPLES], out[SAMPLES];
    _Alignas(64) uint8_t weights[MATRIX_BYTES];
    _Alignas(8) int8_t codebook[8 << 10];
} exam;

static uint32_t draw(exam *e) {
    e->random = e->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(e->random >> 32);
}

static float uniform(exam *e) { return (float)(int32_t)draw(e) * 0x1p-31f; }

static void note(exam *e, const void *result, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        e->hash = (e->hash ^ ((const uint8_t *)result)[i]) * 0x100000001b3u;
}

static void note_out(exam *e, int count) { note(e, e->out, (size_t)count * sizeof(float)); }

static void begin(exam *e) {
    e->random = 2, e->hash = 0xcbf29ce484222325u;
    memset(e->out, 0, sizeof e->out), memset(e->weights, 0, sizeof e->weights);
}

static void answer(exam *e, const char *kernel) { *e->next++ = (lk_answer){kernel, e->hash}; }

/* Writes random panels for a matrix, and returns their end. */
static uint8_t *random_matrix(exam *e, lk_format format, int rows, int cols, uint8_t *at) {
    int blocks = ceil_div(cols, BLOCK);
    for (int panel = 0; panel < 2 * ceil_div(rows, BLOCK); panel++) {
        size_t scales = scale_records_bytes(format, blocks);
        for (size_t i = 0; i < scales; i += format == LK_MXFP4 ? 1 : 2) {
            if (format == LK_MXFP4) at[i] = (uint8_t)(120 + draw(e) % 4);
            else *(uint16_t *)(at + i) = to_half(uniform(e) / 512);
        }
        for (size_t i = 0; i < blocks * block_record_bytes(traits_of(format)); i++) at[scales + i] = (uint8_t)draw(e);
        at += head_bytes(format, blocks);
        for (uint8_t *end = at + blocks * tile_bytes(format); at < end; at += 4) {
            uint32_t word = format == LK_F32 ? bits_of(uniform(e) / 4) : draw(e);
            if (format == LK_Q8) word |= 0x01010101; /* never -128 */
            memcpy(at, &word, 4);
        }
    }
    return at;
}

static void check_encode(exam *e) {
    uint8_t encoded[ROWS * 3 * sizeof(wire_block)];
    lk_encode_rows(e->x, ROWS, WIDTH, encoded);
    note(e, encoded, sizeof encoded);
}

static void check_quantize(exam *e, lk_format format) {
    int8_t codes[16 * BLOCK];
    uint16_t scales[16];
    lk_quantize_weights(format, e->x, 16, codes, scales);
    note(e, codes, sizeof codes), note(e, scales, sizeof scales);
}

static void check_superblocks(exam *e, lk_format format) {
    enum { BLOCKS = SUPERBLOCK + 3 }; /* in each of two rows */
    uint8_t codes[2 * BLOCKS * BLOCK];
    uint16_t scales[2][4];
    int8_t factors[2][2 * BLOCKS];
    lk_superblocks out = {codes, scales[0], scales[1], factors[0], factors[1]};
    lk_quantize_superblocks(format, e->x, 2, BLOCKS, &out);
    note(e, codes, sizeof codes), note(e, scales, sizeof scales), note(e, factors, sizeof factors);
}

static lk_coding random_coding(exam *e, lk_format format) {
    traits t = traits_of(format);
    for (int i = 0; t.entry_cols && i < t.entry_cols << t.bits; i++)
        e->codebook[i] = (int8_t)(draw(e) % (1u << (t.level_bits - is_grid(t))));
    return (lk_coding){format, e->codebook};
}

/* Kept formats need more than a superblock of columns, and one input or a register block and more. */
static void check_matmul(exam *e, lk_format format) {
    int cols = is_kept(format) ? SUPERBLOCK * BLOCK + 8 : WIDTH, step = is_kept(format) ? ROWS - 1 : 1;
    lk_matrix matrix = {e->weights, is_kept(format) ? BLOCK : INNER, cols, random_coding(e, format), NULL};
    random_matrix(e, format, matrix.rows, cols, e->weights);
    for (int rows = 1; rows <= ROWS; rows += step)
        lk_matmul(&matrix, e->x, rows, e->out), note_out(e, rows * matrix.rows);
}

/* A matrix, and then an expert, whose parts differ in format. */
static void check_mixed(exam *e) {
    lk_coding q8 = {LK_Q8, NULL}, k4 = {LK_K4, NULL}, k6 = {LK_K6, NULL};
    uint8_t *at = random_matrix(e, LK_K4, INNER, WIDTH, e->weights);
    lk_matrix below = {at, 5, WIDTH, {LK_F32, NULL}, NULL}, matrix = {e->weights, INNER + 5, WIDTH, k4, &below};
    random_matrix(e, LK_F32, below.rows, WIDTH, at);
    lk_matmul(&matrix, e->x, 2, e->out), note_out(e, 2 * matrix.rows);

    at = e->weights;
    for (int strip = 0; strip < 2 * ceil_div(INNER, BLOCK); strip++)
        at = random_matrix(e, strip % 2 ? LK_Q8 : LK_K4, BLOCK, WIDTH, at);
    random_matrix(e, LK_K6, WIDTH, INNER, at);
    lk_expert_shape shape = {WIDTH, INNER, k4, q8, k6, {LK_SWIGLU, 1.5f, 2.5f}, 0};
    uint8_t encoded[3 * sizeof(wire_block)];
    int64_t sums[WIDTH] = {0};
    lk_encode_rows(e->x, 1, WIDTH, encoded);
    lk_experts(&shape, (const uint8_t *[]){e->weights}, 1, encoded, 1, (int32_t[]){0}, e->x + 1024, 1, sums);
    note(e, sums, sizeof sums);
}

/* Writes a random expert with biases, and returns its end. */
static uint8_t *random_expert(exam *e, lk_format format, uint8_t *at) {
    enum { BIAS_BYTES = 7 * BLOCK * sizeof(float) };
    at = random_matrix(e, format, 4 * BLOCK, WIDTH, at);
    at = random_matrix(e, format, WIDTH, INNER, at);
    memcpy(at, e->x + 512, BIAS_BYTES);
    return at + BIAS_BYTES;
}

static void check_experts(exam *e, lk_format format) {
    static const int32_t experts[ROWS] = {0, 0, -1, 0, 0, 0, 0};
    const uint8_t *weights[] = {e->weights};
    uint8_t encoded[ROWS * 3 * sizeof(wire_block)];
    lk_encode_rows(e->x, ROWS, WIDTH, encoded);
    random_expert(e, format, e->weights);
    for (lk_activation_kind kind = LK_SWIGLU; kind <= LK_SITU; kind++) {
        lk_coding coding = {format, NULL};
        lk_expert_shape shape = {WIDTH, INNER, coding, coding, coding, {kind, 1.5f, 2.5f}, kind == LK_GPT_OSS};
        int64_t sums[ROWS * WIDTH] = {0};
        lk_experts(&shape, weights, 1, format == LK_F32 ? (const uint8_t *)e->x : encoded, ROWS,
                   experts, e->x + 1024, 1, sums);
        lk_from_fixed(sums, ROWS * WIDTH, e->out);
        note(e, sums, sizeof sums), note_out(e, WIDTH);
        lk_activate(&shape.activation, e->x, 2, INNER, e->out), note_out(e, 2 * INNER);
    }
}

static void check_gelu(exam *e) {
    const uint8_t *weights[] = {e->weights};
    random_expert(e, LK_F32, e->weights);
    lk_coding f32 = {LK_F32, NULL};
    lk_expert_shape shape = {WIDTH, INNER, f32, f32, f32, {LK_GELU, INFINITY, INFINITY}, 0};
    int64_t sums[WIDTH] = {0};
    lk_experts(&shape, weights, 1, (const uint8_t *)e->x, 1, (int32_t[]){0}, e->x + 1024, 1, sums);
    note(e, sums, sizeof sums);
    lk_activate(&shape.activation, e->x, ROWS, INNER, e->out), note_out(e, ROWS * INNER);
}

static void check_route(exam *e) {
    for (lk_scoring scoring = LK_SOFTMAX; scoring <= LK_SQRT_SOFTPLUS; scoring++) {
        lk_router router = {INNER, 4, scoring, e->x + 512, scoring == LK_SIGMOID ? 4 : 1, 2, 1, 2.5f};
        int32_t experts[ROWS * 4];
        lk_route(&router, e->x, ROWS, experts, e->out);
        note(e, experts, sizeof experts), note_out(e, ROWS * 4);
    }
    int32_t best[ROWS * 5];
    lk_top_k(e->x, ROWS, WIDTH, 5, best), note(e, best, sizeof best);
}

static void check_attention(exam *e) {
    for (int half = 0; half < 2; half++) {
        memset(e->weights, 0, MATRIX_BYTES);
        void *pages[] = {e->weights, e->weights + MATRIX_BYTES / 2};
        lk_cache cache = {pages, 1, 12, WIDTH, 96, half};
        lk_attention attention = {1, 0.3f, 70, e->x + 100, e->x + 200, 5};
        for (int first = 0, rows = 1; first < 110; first += rows++) {
            lk_attend(&attention, &cache, e->x + 11 * first, first, rows, e->out);
            note_out(e, rows * WIDTH);
        }
    }
}

static void check_rowwise(exam *e) {
    lk_rms_norm(e->x, ROWS, WIDTH, e->x + 512, 1e-6f, e->out), note_out(e, ROWS * WIDTH);
    lk_add_scaled(e->x, e->x + 512, 0.22f, 256, e->out), note_out(e, 256);
    lk_sum(e->x, ROWS, WIDTH, e->out), note_out(e, ROWS);
    for (int option = 0; option < 2; option++) {
        lk_softmax(e->x, ROWS, WIDTH, option, e->out);
        lk_rotate(e->out, ROWS, WIDTH, 2, 36, e->x + 512, 17, option), note_out(e, ROWS * WIDTH);
    }
}

static void check_elementary(exam *e) {
    enum { COUNT = 67 };
    for (lk_function function = LK_EXP; function <= LK_SOFTPLUS; function++) {
        float x[COUNT];
        double wide[COUNT];
        for (int i = 0; i < COUNT; i++)
            wide[i] = x[i] = (function == LK_LOG ? fabsf(e->x[512 + i]) : e->x[512 + i]) * (float)i;
        lk_map(function, x, COUNT, e->out), note_out(e, COUNT);
        lk_map_double(function, wide, COUNT, wide), note(e, wide, sizeof wide);
    }
}

static void check_groups(exam *e, lk_format format) {
    uint8_t *second = random_matrix(e, format, INNER, WIDTH, e->weights);
    random_matrix(e, format, INNER, WIDTH, second);
    lk_coding coding = {format, NULL};
    lk_matrix matrices[] = {{e->weights, INNER, WIDTH, coding, NULL}, {second, INNER, WIDTH, coding, NULL}};
    lk_matmul_groups(matrices, 2, e->x, 3, e->out), note_out(e, 2 * 3 * INNER);
}

static void check_latents(exam *e) {
    enum { DIM = 50, ENTRIES = 52, BUDGET = 9, MANY_HEADS = 100 };
    uint16_t *halves = (uint16_t *)e->weights;
    for (int i = 0; i < SAMPLES; i++) halves[i] = to_half(e->x[i]);

    lk_latents keys = {(void *[]){e->x}, DIM, 0, 2};
    int32_t chosen[BUDGET];
    lk_choose_latents(&keys, e->x + 256, e->x + 512, 3, 2 * ENTRIES, 1, BUDGET, chosen);
    note(e, chosen, sizeof chosen);

    lk_latents latents = {(void *[]){halves}, DIM, 1, 1};
    lk_latent_attention all = {3, DIM - 1, 0.3f, NULL, NULL, 0, NULL, 0};
    lk_attend_latents(&all, &latents, e->x + 256, ENTRIES, 1, e->out), note_out(e, 3 * (DIM - 1));

    latents.dim = 7;
    lk_latent_attention some = {MANY_HEADS, 5, 0.3f, e->x + 128, chosen, BUDGET, halves + 1024, 3};
    lk_attend_latents(&some, &latents, e->x + 256, 40, 1, e->out), note_out(e, MANY_HEADS * 5);
}

static void check_recurrent(exam *e) {
    static const float rates[] = {0.5f, 2};
    lk_convolve(e->x, ROWS, WIDTH, e->x + 1024, 4, e->out), note_out(e, ROWS * WIDTH);
    float *state = (float *)e->weights;
    for (int kind = 0; kind < 3; kind++) {
        lk_delta delta = {1, 2, 17, WIDTH, 3, e->x + 2048, kind ? 17 : 1, e->x + 3072, rates, kind == 2 ? -5 : 0};
        lk_delta_rule(&delta, state, e->x + 128, 2, e->out), note_out(e, 2 * 2 * WIDTH);
    }
}

static void check_streams(exam *e) {
    lk_blend(e->x + 512, e->x, 2, 3, 4, WIDTH, e->out), note_out(e, 2 * 4 * WIDTH);
    lk_softmax(e->x, 2 * 4, 4, 0, e->out);
    lk_sinkhorn(e->out, 2, 4, 20, 1e-6f), note_out(e, 2 * 4 * 4);
}

static void check_fused(exam *e) {
    enum { HEAD = 24, EXPERTS = 3, TOP_K = 2 };
    lk_matrix qkv = {.rows = 4 * HEAD, .cols = WIDTH}, output = {.rows = WIDTH, .cols = 2 * HEAD};
    lk_matrix router = {.rows = EXPERTS, .cols = WIDTH}, *matrices[] = {&qkv, &output, &router};
    lk_coding q8 = {LK_Q8, NULL};
    uint8_t *at = e->weights;
    for (int i = 0; i < 3; i++) {
        matrices[i]->panels = at, matrices[i]->coding = q8;
        at = random_matrix(e, LK_Q8, matrices[i]->rows, matrices[i]->cols, at);
    }
    const uint8_t *weights[EXPERTS];
    for (int i = 0; i < EXPERTS; i++) weights[i] = at, at = random_expert(e, LK_Q8, at);

    lk_router routing = {EXPERTS, TOP_K, LK_SOFTMAX, NULL, 1, 1, 1, 1};
    lk_expert_shape shape = {WIDTH, INNER, q8, q8, q8, {LK_SWIGLU, 1.5f, 2.5f}, 0};
    lk_plain_layer layer = {
        e->x + 512, e->x + 1024, 1e-6f, 0.22f, &qkv, &output, &router, {2, 0.3f, 0, NULL, NULL, 0},
        HEAD / 2, 0, &routing, &shape, weights, {NULL, 0, 0}, {NULL, 0, 0},
    };
    void *page = at;
    lk_cache cache = {&page, 1, HEAD, HEAD, 16, 1};
    lk_segment segment = {&cache, 0, ROWS};
    uint8_t encoded[ROWS * 3 * sizeof(wire_block)];
    int32_t experts[ROWS * TOP_K];
    float gates[ROWS * TOP_K];
    lk_workspace work = {ROWS, e->out, encoded, experts, gates, 0};
    memcpy(e->out, e->x, ROWS * WIDTH * sizeof(float));
    lk_run_layer(&layer, &segment, 1, e->x + 2048, &work), note_out(e, ROWS * WIDTH);

    static const int64_t sums[] = {1, -123456789, 0x7654321fedcb};
    lk_after_experts(e->out, sums, 0.22f, 3), note_out(e, 3);
}

#define ASK(kernel) begin(&e), check_##kernel(&e), answer(&e, #kernel)
#define ASK_IN(kernel, format) \
    begin(&e), check_##kernel(&e, LK_##format), answer(&e, #kernel "." #format)

void lk_known_answers(lk_answer answers[64]) {
    standard_floats();
    exam e = {.random = 1, .next = answers};
    for (int i = 0; i < SAMPLES; i++) e.x[i] = 2 * uniform(&e);
    for (int i = 0; i < BLOCK; i++) e.x[WIDTH + i] *= 0x1p-130f; /* denormals */
    ASK(encode);
    ASK_IN(quantize, Q8), ASK_IN(quantize, Q4);
    ASK_IN(superblocks, K4), ASK_IN(superblocks, K5);
    ASK_IN(matmul, F32), ASK_IN(matmul, Q8), ASK_IN(matmul, Q4), ASK_IN(matmul, MXFP4);
    ASK_IN(experts, F32), ASK_IN(experts, Q8), ASK_IN(experts, Q4), ASK_IN(experts, MXFP4);
    ASK_IN(groups, F32), ASK_IN(groups, Q8);
#define ASK_KEPT(format, ...) ASK_IN(matmul, format);
    KEPT_FORMATS(ASK_KEPT)
    ASK(mixed);
    ASK(route);
    ASK(attention);
    ASK(rowwise);
    ASK(elementary);
    ASK(latents);
    ASK(recurrent);
    ASK(streams);
    ASK(fused);
    ASK(gelu);
    answer(&e, NULL);
}
