/* Preloaded into llama-bench, to reach a long context without the many minutes of its prompt.
 *
 * A batch of several tokens takes its places in the cache, but its graph is not computed, so its keys
 * and values stay the zeros that llama.cpp wrote there. Single tokens, which are timed, run in full.
 */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "ggml-backend.h"

/* A graph begins by looking up the embedding of each token. */
static int64_t tokens_of(struct ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++)
        if (ggml_graph_node(graph, i)->op == GGML_OP_GET_ROWS) return ggml_graph_node(graph, i)->ne[1];
    return 0;
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler, struct ggml_cgraph *graph) {
    __typeof__(ggml_backend_sched_graph_compute_async) *compute = dlsym(RTLD_NEXT, __func__);
    return tokens_of(graph) > 1 ? GGML_STATUS_SUCCESS : compute(scheduler, graph);
}
