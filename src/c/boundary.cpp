#include "c/boundary.h"

#include <new>

namespace regard::c {
namespace {

/// Of a fixed size, since there may be no memory left.
thread_local char last_error[2048];

regard_status failed(regard_status status, std::string_view message) {
  std::size_t length = std::min(message.size(), sizeof last_error - 1);
  while (length < message.size() && (message[length] & 0xc0) == 0x80 && length > 0)
    --length;  // Whole characters.
  last_error[message.copy(last_error, length)] = 0;
  return status;
}

}  // namespace

regard_status current_status() noexcept {
  try {
    throw;
  } catch (const CacheFull& error) {
    return failed(REGARD_CACHE_FULL, error.what());
  } catch (const std::invalid_argument& error) {
    return failed(REGARD_INVALID_ARGUMENT, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return failed(REGARD_FILE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return failed(REGARD_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return failed(REGARD_FAILED, error.what());
  } catch (...) {
    return failed(REGARD_FAILED, "the executor threw an exception");
  }
}

DType Reader::dtype(Name name, int64_t number) const {
  static_assert(static_cast<int>(DType::boolean) == REGARD_BOOL &&
                static_cast<int>(DType::int8) == REGARD_INT8);
  if (number < 0 || number > REGARD_INT8)
    refuse(name, " has the dtype ", number, ", expected 0 to 7");
  return static_cast<DType>(number);
}

View Reader::view(Name name, const regard_view* given) const {
  const regard_view own = whole(name, &required(name, given));
  if (own.rank < 0 || own.rank > Dims::max_rank)
    refuse(name, " has rank ", own.rank, ", expected 0 to ", Dims::max_rank);
  if (own.rank > 0 && own.shape == nullptr) refuse(name, "->shape is NULL, expected a pointer");
  const Dims shape(std::span(own.shape, own.rank));
  if (own.strides == nullptr) return {own.data, dtype(name, own.dtype), shape};
  return {own.data, dtype(name, own.dtype), shape, Dims(std::span(own.strides, own.rank))};
}

std::filesystem::path Reader::path(const char* given) const {
  const std::string_view text(&required("path", given));
  return std::u8string(text.begin(), text.end());
}

GivenExecutor::GivenExecutor(const Reader& read, const regard_executor* given)
    : given_(read.whole("executor", given)) {
  if (given_.run != nullptr) read.in_range("executor->workers", given_.workers, 1, max_threads);
}

Executor* GivenExecutor::get() {
  if (given_.size == 0) return nullptr;
  return given_.run == nullptr ? &serial_executor() : this;
}

GivenOptions::GivenOptions(const Reader& read, const regard_attention_options* pointer)
    : given(read.whole("options", pointer)),
      executor(read, given.executor),
      q_offsets(read.optional_view("q_offsets", given.q_offsets)),
      k_offsets(read.optional_view("k_offsets", given.k_offsets)),
      options{.scale = pointed_to(given.scale),
              .causal = given.causal != 0,
              .window = {pointed_to(given.window_left), pointed_to(given.window_right)},
              .key_lengths = read.optional_view("key_lengths", given.key_lengths),
              .mask = read.optional_view("mask", given.mask),
              .bias = read.optional_view("bias", given.bias),
              .softcap = unless_zero(given.softcap),
              .alibi_slopes = read.optional_view("alibi_slopes", given.alibi_slopes),
              .relative_bias = read.optional_view("relative_bias", given.relative_bias),
              .sinks = read.optional_view("sinks", given.sinks),
              .dropout = given.dropout,
              .seed = given.seed,
              .tolerance = given.tolerance,
              .lse = read.optional_view("lse", given.lse),
              .state = read.optional_view("state", given.state),
              .executor = executor.get()} {
  read.in_range("precision", given.precision, REGARD_PRECISION_EXACT, REGARD_PRECISION_INT8);
  options.precision = static_cast<Precision>(given.precision);
  if (given.query_offset != nullptr)
    options.query_offset = ConstView(read.view("query_offset", given.query_offset));
}

}  // namespace regard::c

const char* regard_last_error() {
  return regard::c::last_error;
}

const char* regard_version() {
  return REGARD_VERSION;
}

regard_status regard_set_num_threads(int32_t count) {
  return regard::c::guarded(
      __func__, [&](const regard::c::Reader& /*read*/) { regard::set_num_threads(count); });
}
