#include "attention/problem.h"

namespace regard {

int64_t Problem::longest(const Input& offsets, int64_t dense) const {
  if (!offsets) return dense;
  int64_t most = 0;
  for (int64_t index = 0; index < sequences(); ++index) {
    most = std::max(most, offsets.integer(index + 1, batch) - offsets.integer(index, batch));
  }
  return most;
}

int64_t Problem::shortest_key_len() const {
  int64_t least = key_len;
  for (int64_t index = 0; ragged() && index < sequences(); ++index) {
    least = std::min(least, pages != nullptr ? pages->length(index)
                                             : k_offsets.integer(index + 1, batch) -
                                                   k_offsets.integer(index, batch));
  }
  return least;
}

Sequence::Sequence(const Problem& problem, int64_t index)
    : index(index), query_len(problem.query_len), key_len(problem.key_len) {
  const Dims& batch = problem.batch;
  if (problem.q_offsets) {
    first_query = problem.q_offsets.integer(index, batch);
    query_len = problem.q_offsets.integer(index + 1, batch) - first_query;
  }
  if (problem.k_offsets) {
    first_key = problem.k_offsets.integer(index, batch);
    key_len = problem.k_offsets.integer(index + 1, batch) - first_key;
  }
  if (problem.pages != nullptr) key_len = problem.pages->length(index);
  key_limit = problem.key_lengths ? problem.key_lengths.integer(index, batch) : key_len;
  query_offset = problem.query_offsets ? problem.query_offsets.integer(index, batch)
                                       : problem.query_offset.value_or(key_len - query_len);
  q = problem.q.slice(index, batch, first_query);
  k = {Side::keys, problem.k.slice(index, batch, first_key), problem.head_dim, problem.pages,
       index};
  v = {Side::values, problem.v.slice(index, batch, first_key), problem.value_dim, problem.pages,
       index};
  w = problem.w.slice(index, batch);
  mask = problem.mask.slice(index, batch);
  bias = problem.bias.slice(index, batch);
  sinks = problem.sinks.slice(index, batch);
  out = problem.out.slice(index, batch, first_query);
  lse = problem.lse.slice(index, batch, first_query);
  state = problem.state.slice(index, batch, first_query);
}

}  // namespace regard
