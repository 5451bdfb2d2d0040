#include "cuda/machine.h"
#include "regard/backward.h"
#include "support/bound.h"
#include "support/pages.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// In another type, and at times with its heads between its rows, or with gaps that hold NaN.
Tensor laid_out(const Tensor& tensor, DType dtype, Random& random) {
  Dims shape = tensor.shape();
  const int64_t gap = random.pick({0, 0, 0, 0, 0, 0, 8, 8, 8, 3});
  const bool tokens_first = shape.size() == 4 && random.chance(0.5);
  if (shape.size() == 0) return {dtype, shape, tensor.values()};
  shape[-1] += gap;
  if (tokens_first) std::swap(shape[1], shape[2]);
  Tensor result = Tensor(dtype, shape, is_floating(dtype) ? nan : 1)
                      .narrowed(shape.size() - 1, gap, tensor.shape()[-1]);
  if (tokens_first) result = result.transposed(1, 2);
  result.assign(tensor.values());
  return result;
}

Case random_gpu_case(Random& random) {
  Sizes n{.batch = random.between(1, 2), .kv_heads = random.between(1, 2)};
  n.heads = n.kv_heads * random.pick({1, 1, 2, 3});
  n.query_len = random.between(1, random.chance(0.25) ? 6 : 300 / n.heads);
  n.key_len = random.chance(0.3) ? n.query_len : random.between(1, random.pick({70, 200}));
  n.head_dim =
      random.chance(0.7) ? random.pick({16, 32, 64, 64, 96, 128, 256}) : random.between(1, 150);
  n.value_dim = random.chance(0.7) ? n.head_dim : random.pick({8, 21, 64, 136});
  Case call = random_case(random, n);
  call.add_normal_gradients(random);
  n = call.sizes();
  const DType dtype = random.pick({DType::bfloat16, DType::float16});
  for (Tensor* tensor : {&call.q, &call.k, &call.v, &*call.d_out})
    *tensor = laid_out(*tensor, dtype, random);
  if (call.mask) call.mask = laid_out(*call.mask, DType::boolean, random);
  if (call.bias) call.bias = laid_out(*call.bias, random.pick({dtype, DType::float32}), random);
  if (random.chance(0.2)) call.dropout = random.pick({0.1, 0.5});
  call.seed = random.between(0, int64_t{1} << 62);
  if (random.chance(0.3))
    call.d_lse =
        Tensor(DType::float32, {n.batch, n.heads, n.query_len}, [&] { return random.normal(); });
  if (random.chance(0.25)) call.add_relative_bias(random);
  return call;
}

int gpu_cases(int usual) {
  return usual * std::max(static_cast<int>(
                              std::strtol(environment("REGARD_TEST_EFFORT").c_str(), nullptr, 10)),
                          1);
}

TEST(Gpu, RandomCasesHoldTheBound) {
  TestGpu gpu;
  for (int seed = 0; seed < gpu_cases(80); ++seed) {
    Random random(seed);
    const Case call = random_gpu_case(random);
    EXPECT_TRUE(matches_reference(call, call.run(&gpu))) << ", seed " << seed;
  }
}

TEST(Gpu, EveryVariantHoldsTheBoundWithoutABankConflict) {
  Random random(1);
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const auto& [width, general] :
         {std::pair(64, false), {64, true}, {128, false}, {128, true}, {256, true}}) {
      Case call = normal_inputs(
          random, {.heads = 2, .query_len = 70, .key_len = 150, .head_dim = width}, dtype);
      call.causal = true;
      call.add_normal_gradients(random);
      if (general) {
        call.dropout = 0.2;
        call.add_relative_bias(random);
        call.bias = Tensor(dtype, {70, 150}, [&] { return random.normal(); });
      }
      TestGpu gpu;
      EXPECT_TRUE(matches_reference(call, call.run(&gpu)));
      EXPECT_EQ(gpu.bank_conflicts, 0) << call;
      for (const auto& [kernel, variant] : gpu.launched) {
        EXPECT_EQ(std::pair(variant.width, variant.general), std::pair(width, general));
      }
    }
  }
}

TEST(Gpu, TheOrderOfBlocksAndThreadsChangesNoBit) {
  TestGpu gpu;
  for (int seed = 1000; seed < 1000 + gpu_cases(6); ++seed) {
    Random random(seed);
    const Case call = random_gpu_case(random);
    EXPECT_TRUE(same_bits(call.run(&gpu), call.run(&gpu))) << call;
  }
}

TEST(Gpu, ASeedOnTheDeviceIsAddedToTheCalls) {
  Random random(3);
  Case call = normal_inputs(random, {.query_len = 9, .key_len = 70}, DType::float16);
  call.add_normal_gradients(random);
  call.dropout = 0.5;
  call.seed = 12;
  TestGpu gpu;
  const Result expected = call.run(&gpu);
  const Tensor offset(DType::int64, {}, -8);
  gpu.seed_offset = static_cast<const std::uint64_t*>(offset.view().data());
  call.seed = 20;
  EXPECT_TRUE(same_bits(call.run(&gpu), expected));
}

TEST(Gpu, SplitKeysHoldTheBound) {
  for (int seed = 0; seed < gpu_cases(12); ++seed) {
    Random random(seed);
    const Sizes n{.batch = 2,
                  .heads = 4,
                  .kv_heads = 2,
                  .query_len = random.between(1, 3),
                  .key_len = random.between(512, 1100),
                  .head_dim = 24};
    Case call = random_case(random, n);
    for (Tensor* tensor : {&call.q, &call.k, &call.v})
      *tensor = laid_out(*tensor, DType::float16, random);
    if (call.mask) call.mask = laid_out(*call.mask, DType::boolean, random);
    if (call.bias) call.bias = laid_out(*call.bias, DType::float32, random);
    call.dropout = random.pick({0.0, 0.3});
    TestGpu gpu;
    gpu.size = 4;
    EXPECT_TRUE(matches_reference(call, call.run(&gpu))) << ", seed " << seed;
    EXPECT_EQ(gpu.launched.back().first, cuda::Kernel::combine);
  }
}

TEST(Gpu, ABlockMaskGivesTheBitsOfItsDenseMaskAndEmptyTilesCostNothing) {
  Random random(2);
  constexpr int64_t length = 390;
  int64_t token = 0;
  const Tensor ids(DType::int32, {2, length}, [&] { return static_cast<double>(token++ >> 7); });
  const BlockMask heads[] = {BlockMask::strided({length}, 3, 64),
                             BlockMask::window({length}, {20, 0})};
  Case call = normal_inputs(
      random, {.batch = 2, .heads = 2, .query_len = length, .key_len = length}, DType::bfloat16);
  call.add_normal_gradients(random);
  TestGpu full;
  call.run(&full);
  for (const BlockMask& blocks : {BlockMask::documents(ids), BlockMask::stack(heads)}) {
    Case dense = call;
    dense.mask = Tensor(DType::boolean, blocks.shape());
    blocks.read(*dense.mask);
    const Tensor copy(DType::int64, {std::ssize(blocks.bytes()) / 8});
    std::ranges::copy(blocks.bytes(), static_cast<std::byte*>(copy.view().data()));
    call.blocks = blocks.on(0, copy.view().data());
    TestGpu gpus[2];
    const Result result = call.run(&gpus[0]);
    call.blocks.reset();
    EXPECT_TRUE(same_bits(result, dense.run(&gpus[1])));
    EXPECT_TRUE(matches_reference(dense, result));
    EXPECT_TRUE(!TestGpu::is_model ||
                std::max(gpus[0].products, gpus[1].products) < full.products / 2);
  }
}

/// Dense calls on the GPU, one for each sequence.
Result one_by_one(const Packed& packed) {
  const Sizes& n = packed.sizes;
  TestGpu gpu;
  Result all;
  for (const Case& one : packed.sequences) {
    const Result dense = one.run(&gpu);
    const Sizes own = one.sizes();
    EXPECT_TRUE(matches_reference(one, dense));
    all.append({.out = tokens_first(dense.out, n.heads, own.query_len, n.value_dim),
                .lse = tokens_first(dense.lse, n.heads, own.query_len, 1),
                .d_q = tokens_first(dense.d_q, n.heads, own.query_len, n.head_dim),
                .d_k = tokens_first(dense.d_k, n.kv_heads, own.key_len, n.head_dim),
                .d_v = tokens_first(dense.d_v, n.kv_heads, own.key_len, n.value_dim)});
  }
  return all;
}

TEST(Gpu, PackedAndPagedSequencesMatchDenseCalls) {
  for (int seed = 0; seed < gpu_cases(12); ++seed) {
    Random random(seed);
    const Packed packed(random, random.pick({8, 16, 16}), DType::float16);
    const Result expected = one_by_one(packed);
    const Tensor q = packed.joined(&Case::q);
    const Tensor k = packed.joined(&Case::k);
    const Tensor v = packed.joined(&Case::v);
    const Tensor d_out = packed.joined([](const Case& one) { return *one.d_out; });
    const auto like = [](const Tensor& input) { return Tensor(input.dtype(), input.shape(), 77); };
    const auto [out, d_q, d_k, d_v] = std::array{like(d_out), like(q), like(k), like(v)};
    const Tensor lse(DType::float32, {q.shape()[0], q.shape()[1]}, 77);
    const Tensor state(DType::float32, concat(lse.shape(), {2}));
    const Tensor q_offsets = packed.offsets(&Case::q);
    const Tensor k_offsets = packed.offsets(&Case::k);
    TestGpu gpu;
    gpu.size = random.pick({1, 40});
    AttentionOptions options = packed.sequences[0].options(0);
    options.lse = on_gpu(lse);
    options.state = on_gpu(state);
    options.executor = &gpu;
    attention_varlen(on_gpu(q), on_gpu(k), on_gpu(v), on_gpu(q_offsets), on_gpu(k_offsets),
                     on_gpu(out), options);
    attention_varlen_backward(on_gpu(q), on_gpu(k), on_gpu(v), on_gpu(q_offsets), on_gpu(k_offsets),
                              {.out = on_gpu(out), .state = on_gpu(state), .d_out = on_gpu(d_out)},
                              {.q = on_gpu(d_q), .k = on_gpu(d_k), .v = on_gpu(d_v)}, options);
    // Another variant may run, so the last bits may differ.
    const Result actual{out.values(), lse.values(), d_q.values(), d_k.values(), d_v.values()};
    for (const auto& [name, field] : Result::fields) {
      EXPECT_TRUE(near(actual.*field, expected.*field, 8e-3))
          << " in " << name << ", seed " << seed;
    }

    const Pages pages(packed, random.pick({1, 5, 16, 64, 600}), random);
    const Tensor paged = like(out);
    attention_paged_varlen(on_gpu(q), pages.views(0), on_gpu(q_offsets), on_gpu(paged), options);
    EXPECT_TRUE(near(paged.values(), expected.out, 4e-3)) << ", seed " << seed;
    EXPECT_TRUE(near(lse.values(), expected.lse, 1e-4)) << ", seed " << seed;
  }
}

}  // namespace
}  // namespace regard::test
