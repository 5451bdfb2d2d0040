// The C interface gives the bits of the C++ one, and turns every failure into a status.
#include <deque>
#include <thread>

#include "regard/c.h"
#include "regard/regard.h"
#include "support/cache.h"
#include "support/case.h"
#include "support/files.h"
#include "support/random_model.h"
#include "support/targets.h"

namespace regard::test {
namespace {

class CInterface : public testing::Test {
 protected:
  /// It lasts as long as the test.
  const regard_view* c(const Tensor& tensor) {
    const View& view = tensors_.emplace_back(tensor).view();
    return &views_.emplace_back(regard_view{sizeof(regard_view), view.data(),
                                            static_cast<int32_t>(view.dtype()), view.rank(),
                                            view.shape().begin(), view.strides().begin()});
  }
  const regard_view* c(const std::optional<Tensor>& tensor) {
    return tensor ? c(*tensor) : nullptr;
  }

  template <class Struct>
  static Struct sized() {
    Struct fields{};
    fields.size = sizeof fields;
    return fields;
  }

  regard_attention_options options_of(const Case& call) {
    const auto pointer = [](const auto& value) { return value ? &*value : nullptr; };
    auto options = sized<regard_attention_options>();
    options.scale = pointer(call.scale);
    options.causal = call.causal ? 1 : 0;
    options.window_left = pointer(call.window.left);
    options.window_right = pointer(call.window.right);
    options.query_offset = c(call.query_offset);
    options.key_lengths = c(call.key_lengths);
    options.mask = c(call.mask);
    options.bias = c(call.bias);
    options.softcap = call.softcap.value_or(0);
    options.alibi_slopes = c(call.alibi_slopes);
    options.relative_bias = c(call.relative_bias);
    options.sinks = c(call.sinks);
    options.dropout = call.dropout;
    options.seed = call.seed;
    options.tolerance = call.tolerance;
    options.precision = static_cast<int32_t>(call.precision);
    return options;
  }

  /// Runs its workers last first, and counts its jobs.
  regard_executor executor{sizeof(regard_executor), 3,
                           [](void* pool, int32_t workers, regard_job job, void* context) {
                             ++*static_cast<int*>(pool);
                             while (workers > 0) job(context, --workers);
                           },
                           &jobs};
  int jobs = 0;

 private:
  std::deque<Tensor> tensors_;
  std::deque<regard_view> views_;
};

#define ASSERT_OK(call) ASSERT_EQ(call, REGARD_OK) << regard_last_error()

std::string failure_of(regard_status status) {
  return std::to_string(status) + " " + regard_last_error();
}

TEST_F(CInterface, AttendsAndDifferentiatesWithEveryOption) {
  for (int seed = 0; seed < (light_effort() ? 6 : 100); ++seed) {
    Random random(seed);
    Case call = random_training_case(random, 100);
    call.w.reset();
    if (seed % 3 == 0) call.add_relative_bias(random);
    const Result expected = call.run();
    const Sizes n = call.sizes();
    const DType sums = sum_type(call.q.dtype());
    const Tensor out(call.q.dtype(), {n.batch, n.heads, n.query_len, n.value_dim});
    const Tensor lse(sums, {n.batch, n.heads, n.query_len});
    regard_attention_options options = options_of(call);
    options.lse = c(lse);
    options.state = c(Tensor(sums, concat(lse.shape(), {2})));
    options.executor = &executor;
    ASSERT_OK(regard_attention(c(call.q), c(call.k), c(call.v), c(out), &options));

    std::vector<std::pair<Tensor, Result::Field>> results{{out, &Result::out}, {lse, &Result::lse}};
    const auto wanted = [&](Result::Field field, const Dims& shape) {
      return c(results.emplace_back(Tensor(call.type_of(field), shape), field).first);
    };
    auto backward = sized<regard_backward>();
    backward.out = c(out);
    backward.state = options.state;
    backward.d_out = c(call.d_out);
    backward.d_lse = c(call.d_lse);
    backward.d_q = wanted(&Result::d_q, {n.batch, n.heads, n.query_len, n.head_dim});
    backward.d_k = wanted(&Result::d_k, {n.batch, n.kv_heads, n.key_len, n.head_dim});
    backward.d_v = wanted(&Result::d_v, {n.batch, n.kv_heads, n.key_len, n.value_dim});
    if (call.bias) backward.d_bias = wanted(&Result::d_bias, call.bias->shape());
    if (call.sinks) backward.d_sinks = wanted(&Result::d_sinks, call.sinks->shape());
    if (call.relative_bias)
      backward.d_relative_bias = wanted(&Result::d_relative_bias, call.relative_bias->shape());
    ASSERT_OK(regard_attention_backward(c(call.q), c(call.k), c(call.v), &backward, &options));
    for (const auto& [tensor, field] : results)
      ASSERT_TRUE(identical(tensor.values(), expected.*field)) << call;
  }
  EXPECT_GT(jobs, 0);
}

TEST_F(CInterface, TakesPackedAndPagedBatches) {
  const Tensor zeros(DType::float32, {4, 1, 1});
  const Tensor values(DType::float32, {4, 1, 1}, {1, 2, 3, 4});
  const Tensor out(DType::float32, {4, 1, 1});
  auto options = sized<regard_attention_options>();
  options.q_offsets = c(Tensor(DType::int32, {3}, {0, 1, 4}));
  EXPECT_EQ(
      failure_of(regard_attention(c(zeros), c(zeros), c(values), c(out), &options)),
      "1 regard_attention: only one of q_offsets and k_offsets is given, expected both or neither");
  const Tensor pages(DType::float32, {2, 1, 2, 1}, {1, 2, 3, 4});
  ASSERT_OK(regard_attention_paged(c(zeros), c(pages), c(pages),
                                   c(Tensor(DType::int32, {2, 1}, {1, 0})),
                                   c(Tensor(DType::int32, {2}, {2, 1})), c(out), &options));
  EXPECT_EQ(out.values(), (Values{3.5, 1, 1, 1}));
  options.k_offsets = options.q_offsets;
  ASSERT_OK(regard_attention(c(zeros), c(zeros), c(values), c(out), &options));
  EXPECT_EQ(out.values(), (Values{1, 3, 3, 3}));
}

TEST_F(CInterface, TakesALaterReleasesStructUnlessItSetsANewField) {
  const regard_view* x = c(Tensor(DType::float32, {1, 1}));
  const regard_view* out = c(Tensor(DType::float32, {1, 1}));
  std::pair later(sized<regard_attention_options>(), int64_t{0});
  later.first.size = sizeof later;
  ASSERT_OK(regard_attention(x, x, x, out, &later.first));
  later.second = 1;
  EXPECT_EQ(failure_of(regard_attention(x, x, x, out, &later.first)),
            "1 regard_attention: options sets a field that this release does not know, expected 0 "
            "after byte 168");
  later.first.size = 0;
  EXPECT_EQ(failure_of(regard_attention(x, x, x, out, &later.first)),
            "1 regard_attention: options->size is 0, expected its sizeof, 168");
}

TEST_F(CInterface, NamesABadViewAndKeepsEachThreadsMessage) {
  const regard_view* x = c(Tensor(DType::float32, {1, 1}));
  const auto with = [&](const auto& change) {
    regard_view view = *x;
    change(view);
    return failure_of(regard_attention(x, &view, x, x, nullptr));
  };
  EXPECT_EQ(with([](regard_view& view) { view.rank = 9; }),
            "1 regard_attention: k has rank 9, expected 0 to 8");
  EXPECT_EQ(with([](regard_view& view) { view.dtype = 256; }),
            "1 regard_attention: k has the dtype 256, expected 0 to 7");
  EXPECT_EQ(with([](regard_view& view) { view.shape = nullptr; }),
            "1 regard_attention: k->shape is NULL, expected a pointer");
  std::thread([] {
    EXPECT_EQ(failure_of(regard_set_num_threads(0)),
              "1 set_num_threads: the count is 0, expected 1 to 4096");
  }).join();
  EXPECT_STREQ(regard_last_error(), "regard_attention: k->shape is NULL, expected a pointer");
}

TEST_F(CInterface, EveryFunctionRefusesNull) {
  const std::nullptr_t no = nullptr;
  for (const regard_status status : {regard_attention(no, no, no, no, no),
                                     regard_attention_paged(no, no, no, no, no, no, no),
                                     regard_attention_backward(no, no, no, no, no),
                                     regard_cache_create(no, no),
                                     regard_cache_load(no, no),
                                     regard_cache_save(no, no),
                                     regard_cache_new_sequence(no, no),
                                     regard_cache_fork(no, 0, no),
                                     regard_cache_truncate(no, 0, 0),
                                     regard_cache_release(no, 0),
                                     regard_cache_length(no, 0, 0, no),
                                     regard_cache_append(no, 0, 0, no, no, no),
                                     regard_cache_read(no, 0, 0, no, no, no),
                                     regard_cache_attend(no, no, 1, 0, no, no, no),
                                     regard_model_load(no, no, no),
                                     regard_model_describe(no, no),
                                     regard_model_new_cache(no, no, no),
                                     regard_model_logits(no, no, no),
                                     regard_model_embed(no, no, no),
                                     regard_model_classify(no, no, no),
                                     regard_generation_create(no, no, no, no),
                                     regard_generation_next(no, no)}) {
    EXPECT_EQ(status, REGARD_INVALID_ARGUMENT);
  }
}

TEST_F(CInterface, KeepsForksAndSavesACache) {
  auto options = sized<regard_cache_options>();
  options.layers = options.kv_heads = options.head_dim = 1;
  options.page_size = 4;
  options.max_bytes = 64;
  regard_cache* cache = nullptr;
  ASSERT_OK(regard_cache_create(&options, &cache));
  int64_t ids[2] = {-1, -1};
  ASSERT_OK(regard_cache_new_sequence(cache, &ids[0]));
  const regard_view* tokens = c(Tensor(DType::float32, {1, 3, 1}, {1, 2, 3}));
  ASSERT_OK(regard_cache_append(cache, ids[0], 0, tokens, tokens, nullptr));
  ASSERT_OK(regard_cache_fork(cache, ids[0], &ids[1]));
  EXPECT_EQ(regard_cache_append(cache, ids[1], 0, tokens, tokens, nullptr), REGARD_CACHE_FULL);
  ASSERT_OK(regard_cache_truncate(cache, ids[1], 2));

  const Folder folder;
  const std::string path = (folder / "").string() + "\xe6\x97\xa5";
  EXPECT_EQ(regard_cache_load(path.c_str(), &cache), REGARD_FILE_ERROR);
  ASSERT_OK(regard_cache_save(cache, path.c_str()));
  EXPECT_TRUE(std::filesystem::exists(folder / "" / u8"日"));
  regard_cache_destroy(cache);
  ASSERT_OK(regard_cache_load(path.c_str(), &cache));
  const Tensor out(DType::float32, {2, 1, 1, 1});
  ASSERT_OK(regard_cache_attend(cache, ids, 2, 0, c(Tensor(DType::float32, out.shape())), c(out),
                                nullptr));
  EXPECT_EQ(out.values(), (Values{2, 1.5}));
  const Tensor read(DType::float32, {1, 2, 1});
  ASSERT_OK(regard_cache_read(cache, ids[1], 0, c(Tensor(DType::float32, read.shape())), c(read),
                              nullptr));
  EXPECT_EQ(read.values(), (Values{1, 2}));
  ASSERT_OK(regard_cache_release(cache, ids[0]));
  int64_t length = 0;
  EXPECT_EQ(regard_cache_length(cache, ids[0], 0, &length), REGARD_INVALID_ARGUMENT);
  ASSERT_OK(regard_cache_length(cache, ids[1], 0, &length));
  EXPECT_EQ(length, 2);
  regard_cache_destroy(cache);
}

TEST_F(CInterface, GivesADecodersLogitsAndTokens) {
  const Model expected = Model::load(REGARD_TEST_DATA "/trained-v1", {.quantize = Quantize::int8});
  auto loading = sized<regard_load_options>();
  loading.quantize = REGARD_QUANTIZE_INT8;
  regard_model* model = nullptr;
  ASSERT_OK(regard_model_load(REGARD_TEST_DATA "/trained-v1", &loading, &model));
  const int64_t ids[] = {5, 7, 9};
  auto input = sized<regard_input>();
  input.ids = ids;
  input.id_count = 2;
  auto stored = sized<regard_cache_options>();
  stored.dtype = REGARD_FLOAT16;
  ASSERT_OK(regard_model_new_cache(model, &stored, &input.cache));
  ASSERT_OK(regard_cache_new_sequence(input.cache, &input.sequence));
  const Tensor logits(DType::float32, {1, expected.info().vocabulary});
  ASSERT_OK(regard_model_logits(model, &input, c(logits)));
  const Values got = logits.values();
  expected.logits(std::span(ids, 2), logits);
  EXPECT_TRUE(near(got, logits.values(), 0.02));
  EXPECT_EQ(failure_of(regard_model_embed(model, &input, c(logits))),
            "1 regard_model_embed: cache is given, expected none");

  input.ids += 2;
  input.id_count = 1;
  const int64_t most = 6;
  const std::uint64_t seed = 3;
  auto options = sized<regard_generation_options>();
  options.max_tokens = &most;
  options.temperature = 2;
  options.top_k = 9;
  options.seed = &seed;
  regard_generation* generation = nullptr;
  ASSERT_OK(regard_generation_create(model, &input, &options, &generation));
  regard_model_destroy(model);
  Generation same(expected, ids, {.max_tokens = most, .temperature = 2, .top_k = 9, .seed = seed});
  for (int64_t token = 0; token >= 0;) {
    ASSERT_OK(regard_generation_next(generation, &token));
    EXPECT_EQ(token, same.next().value_or(-1));
  }
  regard_generation_destroy(generation);
  regard_cache_destroy(input.cache);
}

TEST_F(CInterface, EmbedsAndClassifies) {
  const Folder folder;
  write_random_model(folder, "DistilBert");
  const Model expected = Model::load(folder / "");
  regard_model* model = nullptr;
  ASSERT_OK(regard_model_load((folder / "").string().c_str(), nullptr, &model));
  auto info = sized<regard_model_info>();
  ASSERT_OK(regard_model_describe(model, &info));
  EXPECT_STREQ(info.family, "distilbert");
  EXPECT_EQ(std::vector<std::string>(info.labels, info.labels + info.label_count),
            expected.info().labels);
  const int64_t ids[] = {5, 7, 9};
  const int64_t offsets[] = {0, 1, 3};
  auto input = sized<regard_input>();
  input.ids = ids;
  input.id_count = input.offset_count = 3;
  input.offsets = offsets;
  const Tensor vectors(DType::float32, {2, info.embedding_width});
  const Tensor logits(DType::float32, {2, static_cast<int64_t>(info.label_count)});
  ASSERT_OK(regard_model_embed(model, &input, c(vectors)));
  ASSERT_OK(regard_model_classify(model, &input, c(logits)));
  regard_model_destroy(model);
  const std::pair got(vectors.values(), logits.values());
  expected.embed(ids, offsets, vectors);
  expected.classify(ids, offsets, logits);
  EXPECT_EQ(got, std::pair(vectors.values(), logits.values()));
}

}  // namespace
}  // namespace regard::test
