// Compiled programs hold these numbers. A struct may only gain fields at its end.
#include <gtest/gtest.h>

#include "regard/c.h"

// NOLINTBEGIN(bugprone-sizeof-expression)
#define FIELD(name, offset, bytes) \
  static_assert(offsetof(Struct, name) == (offset) && sizeof(Struct::name) == (bytes))

namespace regard::test {
namespace {

TEST(CLayout, OfView) {
  using Struct = regard_view;
  EXPECT_EQ(sizeof(Struct), 40);
  FIELD(size, 0, 8);
  FIELD(data, 8, 8);
  FIELD(dtype, 16, 4);
  FIELD(rank, 20, 4);
  FIELD(shape, 24, 8);
  FIELD(strides, 32, 8);
}

TEST(CLayout, OfExecutor) {
  using Struct = regard_executor;
  EXPECT_EQ(sizeof(Struct), 32);
  FIELD(size, 0, 8);
  FIELD(workers, 8, 8);
  FIELD(run, 16, 8);
  FIELD(pool, 24, 8);
}

TEST(CLayout, OfAttentionOptions) {
  using Struct = regard_attention_options;
  EXPECT_EQ(sizeof(Struct), 168);
  FIELD(size, 0, 8);
  FIELD(scale, 8, 8);
  FIELD(causal, 16, 4);
  FIELD(precision, 20, 4);
  FIELD(window_left, 24, 8);
  FIELD(window_right, 32, 8);
  FIELD(query_offset, 40, 8);
  FIELD(key_lengths, 48, 8);
  FIELD(mask, 56, 8);
  FIELD(bias, 64, 8);
  FIELD(softcap, 72, 8);
  FIELD(alibi_slopes, 80, 8);
  FIELD(relative_bias, 88, 8);
  FIELD(sinks, 96, 8);
  FIELD(dropout, 104, 8);
  FIELD(seed, 112, 8);
  FIELD(tolerance, 120, 8);
  FIELD(q_offsets, 128, 8);
  FIELD(k_offsets, 136, 8);
  FIELD(lse, 144, 8);
  FIELD(state, 152, 8);
  FIELD(executor, 160, 8);
}

TEST(CLayout, OfBackward) {
  using Struct = regard_backward;
  EXPECT_EQ(sizeof(Struct), 96);
  FIELD(size, 0, 8);
  FIELD(out, 8, 8);
  FIELD(state, 16, 8);
  FIELD(d_out, 24, 8);
  FIELD(d_lse, 32, 8);
  FIELD(d_q, 40, 8);
  FIELD(d_k, 48, 8);
  FIELD(d_v, 56, 8);
  FIELD(d_bias, 64, 8);
  FIELD(d_sinks, 72, 8);
  FIELD(d_relative_bias, 80, 8);
  FIELD(d_alibi_slopes, 88, 8);
}

TEST(CLayout, OfCacheOptions) {
  using Struct = regard_cache_options;
  EXPECT_EQ(sizeof(Struct), 72);
  FIELD(size, 0, 8);
  FIELD(layers, 8, 8);
  FIELD(kv_heads, 16, 8);
  FIELD(head_dim, 24, 8);
  FIELD(value_dim, 32, 8);
  FIELD(dtype, 40, 8);
  FIELD(page_size, 48, 8);
  FIELD(max_bytes, 56, 8);
  FIELD(windows, 64, 8);
}

TEST(CLayout, OfLoadOptions) {
  using Struct = regard_load_options;
  EXPECT_EQ(sizeof(Struct), 32);
  FIELD(size, 0, 8);
  FIELD(quantize, 8, 8);
  FIELD(dtype, 16, 8);
  FIELD(executor, 24, 8);
}

TEST(CLayout, OfModelInfo) {
  using Struct = regard_model_info;
  EXPECT_EQ(sizeof(Struct), 80);
  FIELD(size, 0, 8);
  FIELD(family, 8, 8);
  FIELD(generates, 16, 4);
  FIELD(has_encoder, 20, 4);
  FIELD(vocabulary, 24, 8);
  FIELD(max_length, 32, 8);
  FIELD(embedding_width, 40, 8);
  FIELD(label_count, 48, 8);
  FIELD(labels, 56, 8);
  FIELD(warning_count, 64, 8);
  FIELD(warnings, 72, 8);
}

TEST(CLayout, OfInput) {
  using Struct = regard_input;
  EXPECT_EQ(sizeof(Struct), 96);
  FIELD(size, 0, 8);
  FIELD(ids, 8, 8);
  FIELD(id_count, 16, 8);
  FIELD(offsets, 24, 8);
  FIELD(offset_count, 32, 8);
  FIELD(token_types, 40, 8);
  FIELD(prompt_tokens, 48, 8);
  FIELD(cache, 56, 8);
  FIELD(sequence, 64, 8);
  FIELD(source, 72, 8);
  FIELD(source_count, 80, 8);
  FIELD(executor, 88, 8);
}

TEST(CLayout, OfGenerationOptions) {
  using Struct = regard_generation_options;
  EXPECT_EQ(sizeof(Struct), 80);
  FIELD(size, 0, 8);
  FIELD(max_tokens, 8, 8);
  FIELD(temperature, 16, 8);
  FIELD(top_k, 24, 8);
  FIELD(top_p, 32, 8);
  FIELD(seed, 40, 8);
  FIELD(stop_tokens, 48, 8);
  FIELD(stop_token_count, 56, 8);
  FIELD(earlier_tokens, 64, 8);
  FIELD(earlier_token_count, 72, 8);
}

TEST(CLayout, OfConstants) {
  EXPECT_EQ((std::vector<int>{REGARD_OK, REGARD_INVALID_ARGUMENT, REGARD_CACHE_FULL,
                              REGARD_FILE_ERROR, REGARD_OUT_OF_MEMORY, REGARD_FAILED}),
            (std::vector{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ((std::vector<int>{REGARD_FLOAT32, REGARD_BFLOAT16, REGARD_FLOAT16, REGARD_FLOAT64,
                              REGARD_BOOL, REGARD_INT32, REGARD_INT64, REGARD_INT8}),
            (std::vector{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ((std::vector<int>{REGARD_PRECISION_EXACT, REGARD_PRECISION_INT8, REGARD_QUANTIZE_NONE,
                              REGARD_QUANTIZE_INT8, REGARD_QUANTIZE_INT4}),
            (std::vector{0, 1, 0, 1, 2}));
}

}  // namespace
}  // namespace regard::test
// NOLINTEND(bugprone-sizeof-expression)
