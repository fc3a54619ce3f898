/* From a router's logits to each row's experts and gates. */
#include "elementary.h"
#include "kernels.h"
#include "pool.h"
#include "scratch.h"
#include "sums.h"

/* The places of the k largest, largest first. An insertion sort: k is small, and a later value
 * must be strictly larger to pass an earlier one, so ties go to the lowest index. */
static void top_k(const float *x, int width, int k, int32_t *chosen) {
    for (int i = 0; i < width; i++) {
        int place = min_int(i, k);
        for (; place && x[i] > x[chosen[place - 1]]; place--)
            if (place < k) chosen[place] = chosen[place - 1];
        if (place < k) chosen[place] = i;
    }
}

void lk_top_k(const float *x, int rows, int width, int k, int32_t *chosen) {
    standard_floats();
    for (int row = 0; row < rows; row++, x += width, chosen += k) top_k(x, width, k, chosen);
}

static void score(lk_scoring scoring, const float *logits, int count, float *scores) {
    if (scoring == LK_SOFTMAX) lk_softmax(logits, 1, count, 0, scores);
    else if (scoring == LK_SIGMOID) lk_map(LK_LOGISTIC, logits, (size_t)count, scores);
    else for (int i = 0; i < count; i++) scores[i] = sqrtf(softplus_f32(logits[i]));
}

/* Ranks groups of experts by their best two, and rules out all but the top groups. */
static void keep_top_groups(const lk_router *router, float *choice, float *merits, int32_t *order) {
    int size = router->experts / router->groups;
    for (int g = 0; g < router->groups; g++) {
        int32_t best[2] = {0};
        top_k(choice + g * size, size, 2, best);
        merits[g] = choice[g * size + best[0]] + choice[g * size + best[1]];
    }
    top_k(merits, router->groups, router->groups, order);
    for (int rank = router->top_groups; rank < router->groups; rank++)
        for (int i = 0; i < size; i++) choice[order[rank] * size + i] = -INFINITY;
}

lk_status lk_route(const lk_router *router, const float *logits, int rows, int32_t *experts,
                   float *gates) {
    standard_floats();
    int count = router->experts, k = router->top_k;
    static spare kept;
    float *scores = borrow(&kept, 4 * sizeof(float) * (size_t)count);
    if (!scores) return LK_NO_MEMORY;
    float *choice = scores + count, *merits = choice + count;

    for (int row = 0; row < rows; row++, logits += count, experts += k, gates += k) {
        score(router->scoring, logits, count, scores);
        for (int i = 0; i < count; i++)
            choice[i] = router->choice_bias ? scores[i] + router->choice_bias[i] : scores[i];
        if (router->groups > 1) keep_top_groups(router, choice, merits, (int32_t *)(merits + count));
        top_k(choice, count, k, experts);

        for (int i = 0; i < k; i++) gates[i] = scores[experts[i]];
        float total = router->renormalize ? sum_of(gates, k) + 1e-20f : 1;
        for (int i = 0; i < k; i++) gates[i] = gates[i] / total * router->scale;
    }
    give_back(&kept, scores);
    return LK_OK;
}
