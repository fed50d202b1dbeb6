/* The few calls of ik_llama.cpp that peer_ik_llama.py makes. Its structs change often, so they are left to its header. */
#include "llama.h"

static void no_log(ggml_log_level, const char *, void *) {}

extern "C" {

llama_model *load_model(const char *path) {
    llama_log_set(no_log, nullptr);
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.repack_tensors = true;
    return llama_model_load_from_file(path, params);
}

llama_context *new_context(llama_model *model, llama_lora_adapter *lora, int sequences, int length, int threads) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = sequences * length;
    params.n_seq_max = sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn = false;    /* With it, a LoRA is refused. */
    params.fused_up_gate = false; /* That operation leaves the LoRA out. */
    llama_context *context = llama_init_from_model(model, params);
    return context && llama_lora_adapter_set(context, lora, 1) == 0 ? context : nullptr;
}

/* Decodes `count` rows of four integers: a token, its position, its sequence, and whether its logits are wanted. */
int decode(llama_context *context, const int *rows, int count) {
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++, rows += 4) {
        batch.token[i] = rows[0];
        batch.pos[i] = rows[1];
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = rows[2];
        batch.logits[i] = rows[3];
    }
    int status = llama_decode(context, batch);
    llama_batch_free(batch);
    return status;
}
}
