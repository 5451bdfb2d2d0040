/* Regard for C, and for the languages that call it. docs/c.md describes it.
 *
 * Each struct begins with its size, and 0 or NULL in any other field means the default:
 *     regard_attention_options options = {.size = sizeof options, .causal = 1};
 * Later releases only add fields at the end, so a program keeps working without being rebuilt. */
#ifndef REGARD_C_H
#define REGARD_C_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(REGARD_C_BUILD)
#define REGARD_C_API __declspec(dllexport)
#elif defined(REGARD_C_BUILD)
#define REGARD_C_API __attribute__((visibility("default")))
#else
#define REGARD_C_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming, performance-enum-size) */

/* Later releases may add codes. A call that fails has changed no cache, except that
 * `regard_generation_next` keeps the parts of a long prompt that it had read. */
typedef int32_t regard_status;
enum {
  REGARD_OK = 0,
  REGARD_INVALID_ARGUMENT = 1, /* Also for a file whose contents are wrong. */
  REGARD_CACHE_FULL = 2,
  REGARD_FILE_ERROR = 3, /* What the operating system refused. */
  REGARD_OUT_OF_MEMORY = 4,
  REGARD_FAILED = 5
};

/* The message of this thread's last failed call, in UTF-8. It lasts until the next one fails. */
REGARD_C_API const char* regard_last_error(void);
/* Such as "0.1.0". */
REGARD_C_API const char* regard_version(void);

enum {
  REGARD_FLOAT32 = 0,
  REGARD_BFLOAT16 = 1,
  REGARD_FLOAT16 = 2,
  REGARD_FLOAT64 = 3,
  REGARD_BOOL = 4,
  REGARD_INT32 = 5,
  REGARD_INT64 = 6,
  REGARD_INT8 = 7 /* Only for what a cache stores. */
};

/* Your memory, as an array. An input's is only read. */
typedef struct regard_view {
  size_t size;
  void* data;
  int32_t dtype;
  int32_t rank; /* At most 8. */
  const int64_t* shape;
  const int64_t* strides; /* In elements. NULL means contiguous and row-major. */
} regard_view;

/* Threads ------------------------------------------------------------------------------------ */

typedef void (*regard_job)(void* context, int32_t worker);

/* Your own threads. Where a call is given none, it uses Regard's pool. */
typedef struct regard_executor {
  size_t size;
  int64_t workers; /* How many can run at once. */
  /* Calls job(context, worker) once for each worker in [0, workers), on any threads and in any
   * order, and returns when all have. If it is NULL, all runs on the calling thread. */
  void (*run)(void* pool, int32_t workers, regard_job job, void* context);
  void* pool;
} regard_executor;

/* Sizes Regard's pool, the calling thread included. */
REGARD_C_API regard_status regard_set_num_threads(int32_t count);

/* Attention ---------------------------------------------------------------------------------- */

enum { REGARD_PRECISION_EXACT = 0, REGARD_PRECISION_INT8 = 1 };

/* docs/attention.md defines these. */
typedef struct regard_attention_options {
  size_t size;
  const double* scale;
  int32_t causal;
  int32_t precision;
  const int64_t* window_left;
  const int64_t* window_right;
  const regard_view* query_offset; /* Integers: of rank 0, or one for each sequence. */
  const regard_view* key_lengths;
  const regard_view* mask;
  const regard_view* bias;
  double softcap;
  const regard_view* alibi_slopes;
  const regard_view* relative_bias;
  const regard_view* sinks;
  double dropout;
  uint64_t seed;
  double tolerance;
  /* With these, q and out, or k and v, are packed: (tokens, heads, head size). */
  const regard_view* q_offsets;
  const regard_view* k_offsets;
  /* These two are written. */
  const regard_view* lse;
  const regard_view* state;
  const regard_executor* executor;
} regard_attention_options;

/* q (..., H, Lq, D), k (..., Hkv, Lk, D), v (..., Hkv, Lk, Dv) -> out (..., H, Lq, Dv).
 * Here and below, `options` may be NULL. */
REGARD_C_API regard_status regard_attention(const regard_view* q, const regard_view* k,
                                            const regard_view* v, const regard_view* out,
                                            const regard_attention_options* options);

/* Keys and values in pages that you own: k (pages, Hkv, page size, D), and v alike. `table`
 * (B, any width) has each sequence's pages, and `lengths` (B,) its keys. */
REGARD_C_API regard_status regard_attention_paged(const regard_view* q, const regard_view* k,
                                                  const regard_view* v, const regard_view* table,
                                                  const regard_view* lengths,
                                                  const regard_view* out,
                                                  const regard_attention_options* options);

typedef struct regard_backward {
  size_t size;
  /* What the forward call gave, and the loss's gradients by that. `d_lse` may be NULL. */
  const regard_view* out;
  const regard_view* state;
  const regard_view* d_out;
  const regard_view* d_lse;
  /* The gradients to write. Those that are NULL are not computed. */
  const regard_view* d_q;
  const regard_view* d_k;
  const regard_view* d_v;
  const regard_view* d_bias;
  const regard_view* d_sinks;
  const regard_view* d_relative_bias;
  const regard_view* d_alibi_slopes;
} regard_backward;

/* It takes the inputs and options of its forward call. */
REGARD_C_API regard_status regard_attention_backward(const regard_view* q, const regard_view* k,
                                                     const regard_view* v,
                                                     const regard_backward* backward,
                                                     const regard_attention_options* options);

/* The KV cache ------------------------------------------------------------------------------- */

/* Any number of threads may use one. */
typedef struct regard_cache regard_cache;

typedef struct regard_cache_options {
  size_t size;
  int64_t layers;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t value_dim; /* The default is `head_dim`. */
  int64_t dtype;
  int64_t page_size; /* The default is 64 tokens. */
  int64_t max_bytes; /* By default there is no limit. */
  /* One for each layer: how many keys a query sees there, or 0 for all. */
  const int64_t* windows;
} regard_cache_options;

REGARD_C_API regard_status regard_cache_create(const regard_cache_options* options,
                                               regard_cache** cache);
/* Here and below, paths are UTF-8. */
REGARD_C_API regard_status regard_cache_load(const char* path, regard_cache** cache);
REGARD_C_API regard_status regard_cache_save(const regard_cache* cache, const char* path);
/* Each `destroy` takes NULL too. */
REGARD_C_API void regard_cache_destroy(regard_cache* cache);

REGARD_C_API regard_status regard_cache_new_sequence(regard_cache* cache, int64_t* sequence);
REGARD_C_API regard_status regard_cache_fork(regard_cache* cache, int64_t sequence, int64_t* copy);
REGARD_C_API regard_status regard_cache_truncate(regard_cache* cache, int64_t sequence,
                                                 int64_t length);
REGARD_C_API regard_status regard_cache_release(regard_cache* cache, int64_t sequence);
REGARD_C_API regard_status regard_cache_length(const regard_cache* cache, int64_t sequence,
                                               int64_t layer, int64_t* length);

/* k is (Hkv, n, D) and v (Hkv, n, Dv). `read` copies the first n tokens into them. */
REGARD_C_API regard_status regard_cache_append(regard_cache* cache, int64_t sequence, int64_t layer,
                                               const regard_view* k, const regard_view* v,
                                               const regard_executor* executor);
REGARD_C_API regard_status regard_cache_read(const regard_cache* cache, int64_t sequence,
                                             int64_t layer, const regard_view* k,
                                             const regard_view* v, const regard_executor* executor);

/* q (count, H, Lq, D) -> out (count, H, Lq, Dv), or packed ones with `q_offsets`. */
REGARD_C_API regard_status regard_cache_attend(const regard_cache* cache, const int64_t* sequences,
                                               size_t count, int64_t layer, const regard_view* q,
                                               const regard_view* out,
                                               const regard_attention_options* options);

/* Models, on token ids ----------------------------------------------------------------------- */

/* Any number of threads may use one. */
typedef struct regard_model regard_model;

enum { REGARD_QUANTIZE_NONE = 0, REGARD_QUANTIZE_INT8 = 1, REGARD_QUANTIZE_INT4 = 2 };

typedef struct regard_load_options {
  size_t size;
  int64_t quantize;
  const int32_t* dtype; /* To keep the matrices in. By default each keeps its file's. */
  const regard_executor* executor;
} regard_load_options;

/* Reads a Hugging Face folder or a GGUF file. */
REGARD_C_API regard_status regard_model_load(const char* path, const regard_load_options* options,
                                             regard_model** model);
REGARD_C_API void regard_model_destroy(regard_model* model);

/* Its pointers last as long as the model. */
typedef struct regard_model_info {
  size_t size;
  const char* family;
  int32_t generates;
  int32_t has_encoder;
  int64_t vocabulary;
  int64_t max_length;
  int64_t embedding_width;
  size_t label_count;
  const char* const* labels;
  /* They name settings in its files that are ignored. Show them to the user. */
  size_t warning_count;
  const char* const* warnings;
} regard_model_info;

/* Set `info->size` first. */
REGARD_C_API regard_status regard_model_describe(const regard_model* model,
                                                 regard_model_info* info);
/* A cache that suits the model. Of the options it takes `dtype`, `page_size` and `max_bytes`. */
REGARD_C_API regard_status regard_model_new_cache(const regard_model* model,
                                                  const regard_cache_options* options,
                                                  regard_cache** cache);

/* What a model reads. A function refuses the fields that are not for it. */
typedef struct regard_input {
  size_t size;
  const int64_t* ids;
  size_t id_count;
  /* To embed and classify several texts: where each begins in `ids`, and the last one ends. */
  const int64_t* offsets;
  size_t offset_count;
  /* To classify pairs: for each id, which text of its pair it is in. */
  const int64_t* token_types;
  /* To embed: so many tokens of each text are its prompt. */
  int64_t prompt_tokens;
  /* For logits and generating: the ids continue this sequence, and are added to it. */
  regard_cache* cache;
  int64_t sequence;
  /* For the logits of a model with an encoder: what that reads. */
  const int64_t* source;
  size_t source_count;
  const regard_executor* executor;
} regard_input;

/* out (n, vocabulary): the logits of the last n ids. */
REGARD_C_API regard_status regard_model_logits(const regard_model* model, const regard_input* input,
                                               const regard_view* out);
/* out (texts, embedding_width) */
REGARD_C_API regard_status regard_model_embed(const regard_model* model, const regard_input* input,
                                              const regard_view* out);
/* out (texts, label_count) */
REGARD_C_API regard_status regard_model_classify(const regard_model* model,
                                                 const regard_input* input, const regard_view* out);

/* One thread at a time may use one. Its cache and its executor's pool must outlive it. */
typedef struct regard_generation regard_generation;

typedef struct regard_generation_options {
  size_t size;
  const int64_t* max_tokens;
  double temperature; /* 0 takes the likeliest token each time. */
  int64_t top_k;
  double top_p;
  const uint64_t* seed;       /* Without one, each generation samples differently. */
  const int64_t* stop_tokens; /* The default is the model's. */
  size_t stop_token_count;
  /* The tokens that the cache's sequence holds already, which a repetition penalty counts. */
  const int64_t* earlier_tokens;
  size_t earlier_token_count;
} regard_generation_options;

/* For a model with an encoder, the prompt is the source. */
REGARD_C_API regard_status regard_generation_create(const regard_model* model,
                                                    const regard_input* prompt,
                                                    const regard_generation_options* options,
                                                    regard_generation** generation);
/* Gives the next token, or -1 at the end. A stop token is not given. */
REGARD_C_API regard_status regard_generation_next(regard_generation* generation, int64_t* token);
REGARD_C_API void regard_generation_destroy(regard_generation* generation);

/* NOLINTEND(modernize-use-using, readability-identifier-naming, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
