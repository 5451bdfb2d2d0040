#include "layers/modules/multi_head.h"

#include <limits>

#include "base/limits.h"
#include "base/rotary.h"
#include "regard/backward.h"

namespace regard::layers {
namespace {

void check_rotary(const Checker& check, const Rotary& rotary, int64_t head_dim) {
  if (head_dim % 2 != 0) {
    check.refuse("head_dim is ", head_dim, ", expected an even number for rotary positions");
  }
  check.between("the rotary base", rotary.base, 1, 1e30);
  if (!rotary.frequencies.empty() && std::ssize(rotary.frequencies) != head_dim / 2) {
    check.refuse("there are ", rotary.frequencies.size(), " rotary frequencies, expected ",
                 head_dim / 2);
  }
  for (const double value : rotary.frequencies) check.between("a rotary frequency", value, 0, 1e30);
}

}  // namespace

void check_options(const Checker& check, const MultiHeadAttentionOptions& options) {
  check.in_range("width", options.width, 1, max_width);
  check.in_range("source_width", options.source_width.value_or(1), 1, max_width);
  check.in_range("heads", options.heads, 1, max_width / max_head_dim);
  if (!options.head_dim && options.width % options.heads != 0) {
    check.refuse("heads is ", options.heads, ", expected a divisor of the width, ", options.width);
  }
  const int64_t head_dim = options.head_dim.value_or(options.width / options.heads);
  check.in_range("head_dim", head_dim, 1, max_head_dim);
  if (options.kv_heads && (*options.kv_heads < 1 || options.heads % *options.kv_heads != 0)) {
    check.refuse("kv_heads is ", *options.kv_heads, ", expected a divisor of the ", options.heads,
                 " heads");
  }
  constexpr double largest = std::numeric_limits<float>::max();
  check.between("scale", options.scale.value_or(1), -largest, largest);
  for (const std::optional<int64_t>& side : {options.window.left, options.window.right}) {
    check.in_range("a side of the window", side.value_or(0), 0, INT64_MAX);
  }
  if (options.rotary) check_rotary(check, *options.rotary, head_dim);
}

MultiHeadAttentionOptions completed(MultiHeadAttentionOptions options) {
  options.kv_heads = options.kv_heads.value_or(options.heads);
  options.head_dim = options.head_dim.value_or(options.width / options.heads);
  options.source_width = options.source_width.value_or(options.width);
  if (options.rotary && options.rotary->frequencies.empty()) {
    options.rotary->frequencies = rotary_frequencies(options.rotary->base, *options.head_dim);
  }
  return options;
}

MultiHeadAttention::MultiHeadAttention(WeightSet& set, const std::string& prefix,
                                       const MultiHeadAttentionOptions& options,
                                       const std::optional<NormOptions>& head_norm)
    : options_(completed(options)),
      query_(set, prefix + "query.",
             {options.width, options.heads * *options_.head_dim, options.bias}),
      key_(set, prefix + "key.",
           {*options_.source_width, *options_.kv_heads * *options_.head_dim, options.bias}),
      value_(set, prefix + "value.", {key_.inputs(), key_.outputs(), options.bias}),
      output_(set, prefix + "output.", {query_.outputs(), options.width, options.output_bias}) {
  if (!head_norm) return;
  query_norm_.emplace(set, prefix + "query_norm.", *head_norm);
  key_norm_.emplace(set, prefix + "key_norm.", *head_norm);
}

void MultiHeadAttention::prepare(Pass& pass, Batch& batch) const {
  if (!options_.rotary) return;
  const std::vector<double>& frequencies = options_.rotary->frequencies;
  const Matrix angles = pass.keep(batch.tokens(), *options_.head_dim);
  pass.each_row(angles, 64, [&](int64_t row) {
    fill_angles(static_cast<double>(batch.positions[row]), frequencies, angles.row(row));
  });
  batch.angles = angles;
}

void MultiHeadAttention::check_source(const Checker& check, bool has_source) const {
  if (has_source && options_.rotary) check.refuse("source is given, expected none with rotary");
  if (!has_source && *options_.source_width != options_.width) {
    check.refuse("source is missing, expected (..., ", *options_.source_width, ")");
  }
}

void MultiHeadAttention::check_cache(const Checker& check, const KVCache& cache) const {
  const KVCacheOptions& has = cache.options();
  const Dims expected{*options_.kv_heads, *options_.head_dim, *options_.head_dim};
  if (const Dims found{has.kv_heads, has.head_dim, *has.value_dim}; found != expected) {
    check.refuse("the cache has (kv_heads, head_dim, value_dim) = ", found, ", expected ",
                 expected);
  }
}

void MultiHeadAttention::rotate(const Pass& pass, const ConstMatrix& angles, const Matrix& rows,
                                bool back) const {
  if (!options_.rotary) return;
  const int pairs = angles.width() / 2;
  pass.each_row(rows, 2, [&](int64_t row) {
    for (float* head = rows.row(row); head < rows.row(row) + rows.columns; head += 2 * pairs) {
      rotate_pairs(angles.row(row), pairs, back ? head + pairs : head, back ? head : head + pairs,
                   1);
    }
  });
}

AttentionOptions MultiHeadAttention::options_for(const Pass& pass, const Saved& saved) const {
  AttentionOptions options{.scale = options_.scale,
                           .causal = options_.causal,
                           .window = options_.window,
                           .executor = &pass.executor()};
  if (saved.state != nullptr) options.state = View(saved.state, {saved.q.rows, options_.heads, 2});
  return options;
}

void MultiHeadAttention::append(const Pass& pass, const Continued& to, Integers offsets,
                                int64_t layer, const Matrix& k, const Matrix& v) const {
  for (std::size_t index = 0; index < to.sequences.size(); ++index) {
    const auto own = [&](const Matrix& rows) {
      const Matrix part = rows.part(offsets[index], offsets[index + 1] - offsets[index]);
      return part.heads(*options_.kv_heads).transposed(0, 1);
    };
    to.cache->append(to.sequences[index], own(k), own(v), layer, &pass.executor());
  }
}

void MultiHeadAttention::attend_part(const Saved& saved, const Inputs& inputs, const Part& part,
                                     const AttentionOptions& options) const {
  const auto& [first, count, rows] = part;
  if (rows.begin >= rows.end) return;
  const auto own = [&](Integers all, const TokenRange& kept) {
    std::vector<int64_t> offsets;
    for (const int64_t offset : all.subspan(first, count + 1))
      offsets.push_back(std::clamp(offset, kept.begin, kept.end) - kept.begin);
    return offsets;
  };
  const auto heads = [](const Matrix& all, const TokenRange& kept, int64_t number) {
    return all.part(kept.begin, kept.end - kept.begin).heads(number);
  };
  const std::vector<int64_t> q_offsets = own(saved.q_offsets, rows);
  const ConstView q = heads(saved.q, rows, options_.heads);
  const View out = heads(saved.mixed, rows, options_.heads);
  if (const auto& [cache, sequences] = inputs.batch.continued; cache != nullptr) {
    const auto attend =
        inputs.batch.invariant ? &KVCache::attend_invariant : &KVCache::attend_varlen;
    (cache->*attend)(sequences.subspan(first, count), q, view_of(q_offsets), out, inputs.layer,
                     options);
  } else {
    const TokenRange keys{saved.k_offsets[first], saved.k_offsets[first + count]};
    attention_varlen(q, heads(saved.k, keys, *options_.kv_heads),
                     heads(saved.v, keys, *options_.kv_heads), view_of(q_offsets),
                     view_of(own(saved.k_offsets, keys)), out, options);
  }
}

void MultiHeadAttention::attend_in_int8(const Saved& saved, const Inputs& inputs, int64_t index,
                                        AttentionOptions options) const {
  const Batch& batch = inputs.batch;
  const TokenRange rows{saved.q_offsets[index], saved.q_offsets[index + 1]};
  const int64_t tokens = batch.offsets[index + 1] - batch.offsets[index];
  const int64_t token_zero = rows.end - tokens;
  const KVCache* cache = batch.continued.cache;
  const int64_t earlier =
      cache == nullptr ? 0 : cache->length(batch.continued.sequences[index], inputs.layer) - tokens;
  const auto run = [&](int64_t begin, int64_t end, Precision precision) {
    const TokenRange own{std::max(token_zero + begin, rows.begin),
                         std::min(token_zero + end, rows.end)};
    options.precision = precision;
    options.query_offset = earlier + own.begin - token_zero;
    attend_part(saved, inputs, {index, 1, own}, options);
  };
  const TokenRange in_int8 = batch.in_int8[index];
  run(0, in_int8.begin, Precision::exact);
  run(in_int8.begin, in_int8.end, Precision::int8);
  run(in_int8.end, tokens, Precision::exact);
}

void MultiHeadAttention::attend(const Pass& pass, const Saved& saved, const Inputs& inputs) const {
  const Batch& batch = inputs.batch;
  AttentionOptions options = options_for(pass, saved);
  options.relative_bias = batch.relative_bias;
  if (inputs.wanted.leading) options.query_offset = 0;
  options.tolerance = batch.tolerance;
  options.report = batch.report;
  if (batch.continued.cache != nullptr)
    append(pass, batch.continued, saved.k_offsets, inputs.layer, saved.k, saved.v);
  int64_t first = 0;
  const auto attend_up_to = [&](int64_t end) {
    attend_part(saved, inputs, {first, end - first, {saved.q_offsets[first], saved.q_offsets[end]}},
                options);
    first = end + 1;
  };
  for (int64_t index = 0; index < std::ssize(batch.in_int8); ++index) {
    if (batch.in_int8[index].begin >= batch.in_int8[index].end) continue;
    attend_up_to(index);
    attend_in_int8(saved, inputs, index, options);
  }
  attend_up_to(batch.sequences());
  if (batch.watch == nullptr || !batch.watch->heads) return;
  const int64_t kv_heads = *options_.kv_heads;
  batch.watch->heads({inputs.layer, saved.q.heads(options_.heads), saved.k.heads(kv_heads),
                      saved.v.heads(kv_heads), saved.mixed.heads(options_.heads), options});
}

void MultiHeadAttention::remember(Pass& pass, const Batch& batch, int64_t layer,
                                  const ConstMatrix& source) const {
  const auto scope = pass.scope();
  const Matrix k = pass.temporary(source.rows, key_.outputs());
  const Matrix v = pass.temporary(source.rows, value_.outputs());
  const Product products[] = {key_.product(source, k), value_.product(source, v)};
  multiply(pass, products);
  append(pass, batch.sources, batch.offsets, layer, k, v);
}

void MultiHeadAttention::recall(Pass& pass, const Batch& batch, Integers offsets, int64_t layer,
                                const ConstMatrix& x, const Matrix& y,
                                const ConstMatrix& addend) const {
  const auto scope = pass.scope();
  const Matrix q = pass.temporary(x.rows, query_.outputs());
  const Matrix mixed = pass.temporary(x.rows, query_.outputs());
  query_.forward(pass, x, q);
  const auto& [cache, sequences] = batch.sources;
  const AttentionOptions options = options_for(pass, {});
  const View out = mixed.heads(options_.heads);
  cache->attend_invariant(sequences, q.heads(options_.heads), view_of(offsets), out, layer,
                          options);
  if (batch.watch != nullptr && batch.watch->cross_heads) {
    const auto source = [&] {
      return pass.temporary(cache->length(sequences[0], layer), key_.outputs())
          .heads(*options_.kv_heads);
    };
    const View k = source();
    const View v = source();
    cache->read(sequences[0], k.transposed(0, 1), v.transposed(0, 1), layer, &pass.executor());
    batch.watch->cross_heads({layer, q.heads(options_.heads), k, v, out, options});
  }
  output_.forward(pass, mixed, y, addend);
}

Matrix MultiHeadAttention::project_heads(Pass& pass, const float* mixed) const {
  const int64_t heads = options_.heads;
  const int64_t size = *options_.head_dim;
  const Matrix rows = pass.temporary(heads + 2, heads * size);
  std::fill_n(rows.data, rows.rows * rows.pitch, 0.0F);
  for (int64_t head = 0; head < heads; ++head) {
    std::copy_n(mixed + head * size, size, rows.row(head) + head * size);
  }
  std::copy_n(mixed, rows.columns, rows.row(heads + 1));
  const Matrix results = pass.temporary(rows.rows, output_.outputs());
  output_.forward(pass, rows, results);
  return results;
}

MultiHeadAttention::Saved MultiHeadAttention::forward(Pass& pass, const Inputs& inputs,
                                                      const Matrix& y,
                                                      const ConstMatrix& addend) const {
  const auto scope = pass.scope();
  const auto& [x, source, batch, source_offsets, layer, wanted] = inputs;
  Saved saved{.x = x,
              .source = source,
              .cross = !source_offsets.empty(),
              .q_offsets = wanted.offsets,
              .k_offsets = source_offsets.empty() ? batch.offsets : source_offsets,
              .angles = batch.angles,
              .q = pass.keep(x.rows, query_.outputs()),
              .k = pass.keep(source.rows, key_.outputs()),
              .v = pass.keep(source.rows, value_.outputs()),
              .mixed = pass.keep(x.rows, query_.outputs())};
  if (pass.trains()) saved.state = pass.kept().take<float>(x.rows * options_.heads * 2);

  const Product products[] = {query_.product(x, saved.q), key_.product(source, saved.k),
                              value_.product(source, saved.v)};
  multiply(pass, products);
  if (query_norm_) query_norm_->forward_heads(pass, saved.q);
  if (key_norm_) key_norm_->forward_heads(pass, saved.k);
  rotate(pass, batch.select(pass, saved.angles, wanted), saved.q, false);
  rotate(pass, saved.angles, saved.k, false);
  attend(pass, saved, inputs);
  output_.forward(pass, saved.mixed, y, addend);
  return saved;
}

void MultiHeadAttention::backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y,
                                  const Matrix& d_x, const Matrix& d_source,
                                  const ConstMatrix& addend) const {
  const auto scope = pass.scope();
  const auto like = [&](const Matrix& rows) { return pass.temporary(rows.rows, rows.columns); };
  const Matrix d_mixed = like(saved.mixed);
  const Matrix d_q = like(saved.q);
  const Matrix d_k = like(saved.k);
  const Matrix d_v = like(saved.v);
  output_.backward(pass, transpose(pass, saved.mixed), d_y, d_mixed);

  const int64_t heads = options_.heads;
  const int64_t kv_heads = *options_.kv_heads;
  const AttentionOptions options = options_for(pass, saved);
  attention_varlen_backward(
      saved.q.heads(heads), saved.k.heads(kv_heads), saved.v.heads(kv_heads),
      view_of(saved.q_offsets), view_of(saved.k_offsets),
      {.out = saved.mixed.heads(heads), .state = *options.state, .d_out = d_mixed.heads(heads)},
      {.q = d_q.heads(heads), .k = d_k.heads(kv_heads), .v = d_v.heads(kv_heads)}, options);
  rotate(pass, saved.angles, d_q, true);
  rotate(pass, saved.angles, d_k, true);

  const Matrix x_transposed = transpose(pass, saved.x);
  const bool self = !saved.cross;
  const Matrix source_transposed = self ? x_transposed : transpose(pass, saved.source);
  query_.backward(pass, x_transposed, d_q, d_x, addend);
  key_.backward(pass, source_transposed, d_k, d_source, self ? d_source : Matrix{});
  value_.backward(pass, source_transposed, d_v, d_source, d_source);
}

}  // namespace regard::layers
