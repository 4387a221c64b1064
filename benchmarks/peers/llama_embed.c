// A few calls around libllama, whose own take structs that ctypes would have to repeat.
#include <llama.h>
#include <string.h>

enum { MOST_TEXTS = 256 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

struct llama_context *open_embedder(const char *path, int threads, int tokens, int flash) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.embeddings = params.kv_unified = true;
    params.n_ctx = params.n_batch = params.n_ubatch = tokens;
    params.n_seq_max = MOST_TEXTS;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return model ? llama_init_from_model(model, params) : NULL;
}

int width_of(struct llama_context *context) { return llama_model_n_embd(llama_get_model(context)); }

// The texts' ids follow each other, with no padding. Returns 0 on success.
int embed(struct llama_context *context, const int *ids, const int *lengths, int texts, float *out) {
    struct llama_batch batch = llama_batch_init(llama_n_batch(context), 0, 1);
    for (int text = 0; text < texts; text++)
        for (int position = 0; position < lengths[text]; position++) {
            int at = batch.n_tokens++;
            batch.token[at] = ids[at];
            batch.pos[at] = position;
            batch.n_seq_id[at] = batch.logits[at] = 1;
            batch.seq_id[at][0] = text;
        }
    int status = llama_encode(context, batch), width = width_of(context);
    for (int text = 0; text < texts && !status; text++)
        memcpy(out + text * width, llama_get_embeddings_seq(context, text), width * sizeof *out);
    llama_batch_free(batch);
    return status;
}
