/* The kernels' interface. The Python binding is generated from this file.
 *
 * Every function gives the same bits on every machine; docs/numerics.md says how. The sources are
 * compiled once per instruction set, and only the lanes_*.h files differ between those builds.
 *
 * Callers vouch for sizes and pointers. Values may be anything: none can cause a stray access.
 * Strides count floats.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef enum {
    LK_OK, LK_NO_MEMORY, LK_NOT_FINITE, LK_BAD_ROW, LK_BAD_EXPERT, LK_BAD_GATE, LK_OVERFLOW,
    LK_BAD_PRODUCT
} lk_status;

/* cpu.c, pool.c, awake.c */

const char *lk_runnable_isas(void); /* fastest first, separated by spaces */
const char *lk_compiler(void);
void lk_set_threads(int count);
void lk_begin_wait(void);
void lk_end_wait(void);

/* quantize.c */

typedef enum {
    LK_F32, LK_Q8, LK_Q4, LK_MXFP4, LK_INT2, LK_INT3, LK_INT4, LK_INT5, LK_MIN4, LK_MIN5, LK_K2, LK_K3,
    LK_K4, LK_K5, LK_K6, LK_TABLE4, LK_TABLE4K, LK_GRID8X256, LK_GRID8X1024, LK_GRID4X256, LK_GRID4X512
} lk_format;

typedef struct {
    lk_format format;
    const int8_t *codebook; /* of a table or a grid; null for any other format */
} lk_coding;

const int8_t *lk_levels(lk_format format); /* what the 16 codes of q4 or mxfp4 stand for */
lk_status lk_quantize_weights(lk_format format, const float *values, size_t blocks, int8_t *codes,
                              uint16_t *scales);

/* Rows in k4 or k5, before they are laid out. Each array has a row's items in turn. */
typedef struct {
    uint8_t *codes;                /* of each column */
    uint16_t *scales, *mins;       /* of each superblock */
    int8_t *factors, *min_factors; /* of each block */
} lk_superblocks;

lk_status lk_quantize_superblocks(lk_format format, const float *values, int rows, int blocks,
                                  const lk_superblocks *out);
void lk_encode_rows(const float *x, int rows, int width, uint8_t *encoded);

/* matmul.c */

typedef struct lk_matrix {
    const uint8_t *panels; /* laid out as formats.h describes */
    int rows, cols;
    lk_coding coding;
    const struct lk_matrix *below; /* the last of the rows, if they have another format; or null */
} lk_matrix;

lk_status lk_matmul(const lk_matrix *matrix, const float *x, int rows, float *out);
lk_status lk_matmul_groups(const lk_matrix *matrices, int groups, const float *x, int rows,
                           float *out);
lk_status lk_check_rows(lk_format format, const uint8_t *encoded, size_t rows, int width);
lk_status lk_products(const lk_matrix *matrices, int groups, const uint8_t *encoded, int rows,
                      float *out);

/* experts.c */

typedef enum { LK_SWIGLU, LK_GPT_OSS, LK_SITU, LK_GELU } lk_activation_kind;

typedef struct {
    lk_activation_kind kind;
    float gate_limit, up_limit;
} lk_activation;

typedef struct {
    int width, inner;
    lk_coding gate, up, down; /* all f32, or none */
    lk_activation activation;
    int biased;
} lk_expert_shape;

void lk_activate(const lk_activation *activation, const float *gate_up, int rows, int inner,
                 float *out);
lk_status lk_check_call(const lk_expert_shape *shape, int count, const uint8_t *encoded, int rows,
                        const int32_t *experts, const float *gates, int slots);
lk_status lk_experts(const lk_expert_shape *shape, const uint8_t *const *weights, int count,
                     const uint8_t *encoded, int rows, const int32_t *experts, const float *gates,
                     int slots, int64_t *sums);

/* route.c */

typedef enum { LK_SOFTMAX, LK_SIGMOID, LK_SQRT_SOFTPLUS } lk_scoring;

typedef struct {
    int experts, top_k;
    lk_scoring scoring;
    const float *choice_bias; /* added for the choice, not to the gate; may be null */
    int groups, top_groups;
    int renormalize;
    float scale;
} lk_router;

void lk_top_k(const float *x, int rows, int width, int k, int32_t *chosen);
lk_status lk_route(const lk_router *router, const float *logits, int rows, int32_t *experts,
                   float *gates);

/* attention.c */

/* A cache is cut into pages of this many slots, so that conversations can share a prefix. */
enum { LK_PAGE = 64 };

/* A page holds keys, as [heads][LK_PAGE / 16][key_dim][16 positions], and then values, as
 * [heads][LK_PAGE][value_dim, rounded up to 16]. */
typedef struct {
    void *const *pages; /* as far as the last slot in use */
    int heads, key_dim, value_dim;
    int capacity; /* a multiple of 16; position p lives in slot p % capacity */
    int half;     /* whether the elements are f16 */
} lk_cache;

typedef struct {
    int heads; /* of queries: a multiple of the cache's */
    float scale;
    int window;         /* a query sees this many positions, its own included; 0 for all */
    const float *sinks; /* [heads] scores of a key that has no value; may be null */
    const float *bias;  /* [rows][heads][bias_span], added to scores by distance; may be null */
    int bias_span;
} lk_attention;

lk_status lk_attend(const lk_attention *attention, const lk_cache *cache, const float *qkv,
                    int first, int rows, float *out);

/* latent.c */

typedef struct {
    void *const *pages; /* each is [LK_PAGE][dim, rounded up to 16] */
    int dim;
    int half; /* whether the elements are f16 */
    int pool; /* positions to an entry; a query sees the entries that are complete */
} lk_latents;

typedef struct {
    int heads;
    int value_dim; /* an entry is a key, and its first dimensions are a value too */
    float scale;
    const float *sinks;    /* as in lk_attention */
    const int32_t *chosen; /* [rows][budget] entries to see instead of all; may be null */
    int budget;
    const void *recent; /* [window - 1 + rows] more entries, one per position; may be null */
    int window;
} lk_latent_attention;

lk_status lk_attend_latents(const lk_latent_attention *attention, const lk_latents *latents,
                            const float *queries, int first, int rows, float *out);
lk_status lk_choose_latents(const lk_latents *latents, const float *queries, const float *weights,
                            int heads, int first, int rows, int budget, int32_t *chosen);

/* recurrent.c */

typedef struct {
    int key_heads, heads, key_dim, value_dim;
    int taps;
    const float *filters;    /* [taps][queries, keys and values] */
    int decays;              /* per head: 1, or key_dim */
    const float *decay_bias; /* [heads][decays] */
    const float *rates;      /* [heads] */
    float lower_bound;       /* of a decay's logarithm; 0 for none */
} lk_delta;

void lk_convolve(const float *x, int rows, int width, const float *filters, int taps, float *out);
void lk_delta_rule(const lk_delta *delta, float *state, const float *x, int rows, float *out);

/* streams.c */

void lk_blend(const float *weights, const float *x, int rows, int inputs, int outputs, int width,
              float *out);
void lk_sinkhorn(float *x, int rows, int size, int steps, float eps);

/* rowwise.c */

void lk_rms_norm(const float *x, int rows, int width, const float *weight, float eps, float *out);
void lk_add_scaled(const float *x, const float *branch, float scale, size_t count, float *out);
void lk_from_fixed(const int64_t *sums, size_t count, float *out);
void lk_sum(const float *x, int rows, int width, float *out);
void lk_softmax(const float *x, int rows, int width, int logarithm, float *out);
void lk_rotate(float *x, int rows, int stride, int heads, int head_dim, const float *cos_sin,
               int pairs, int adjacent);

/* packed_sums.c */

/* Needs room for 8 * count + 16 bytes. Returns the size, or 0 if a sum is too large. */
size_t lk_pack_sums(const int64_t *sums, uint32_t count, uint8_t *packed);
/* The bytes may be anything. Returns whether they are exactly `count` sums. */
int lk_unpack_sums(const uint8_t *packed, size_t size, uint32_t count, int64_t *sums);

/* fused.c */

/* An RMS norm of each run of `width` values. With a null `weight` there is none. */
typedef struct {
    const float *weight;
    int width;
    float eps;
} lk_norm;

typedef struct {
    const float *attention_norm, *mlp_norm;
    float eps, gain;
    const lk_matrix *qkv, *output, *router;
    lk_attention attention;
    int pairs, adjacent; /* as in lk_rotate */
    const lk_router *routing;
    const lk_expert_shape *shape; /* these two as in lk_experts; null if the experts run elsewhere */
    const uint8_t *const *weights;
    lk_norm query_norm, key_norm; /* before they turn */
} lk_plain_layer;

typedef struct {
    const lk_cache *cache;
    int first, rows;
} lk_segment;

typedef struct {
    int rows;
    float *hidden;    /* changed in place */
    uint8_t *encoded; /* these three are the last layer's call to its experts */
    int32_t *experts;
    float *gates;
    int pending; /* whether that call is left to the caller, who then calls lk_after_experts */
} lk_workspace;

lk_status lk_run_layer(const lk_plain_layer *layer, const lk_segment *segments, int count,
                       const float *cos_sin, lk_workspace *work);
void lk_after_experts(float *hidden, const int64_t *sums, float gain, size_t count);

/* elementary.c */

typedef enum { LK_EXP, LK_LOG, LK_SIN, LK_COS, LK_TANH, LK_LOGISTIC, LK_SOFTPLUS } lk_function;

void lk_map(lk_function function, const float *x, size_t count, float *out);
void lk_map_double(lk_function function, const double *x, size_t count, double *out);

/* known_answer.c */

typedef struct {
    const char *kernel; /* null ends the list */
    uint64_t hash;
} lk_answer;

void lk_known_answers(lk_answer answers[64]);
