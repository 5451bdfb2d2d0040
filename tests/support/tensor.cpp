#include "support/tensor.h"

#ifndef _WIN32
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <numeric>

#include "base/elements.h"
#include "base/os/system.h"

namespace regard::test {

namespace {

#ifndef _WIN32
std::shared_ptr<std::byte[]> guarded_memory(int64_t bytes) {
  static std::atomic<unsigned> count = 0;
  const int64_t page = getpagesize();
  const int64_t inner = round_up(bytes, page);
  auto* const first = static_cast<std::byte*>(
      mmap(nullptr, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (first == MAP_FAILED || mprotect(first + page, inner, PROT_READ | PROT_WRITE) != 0)
    throw std::bad_alloc();
  std::fill_n(first + page, inner, std::byte{0xff});
  return {first + page + (count++ % 3 == 0 ? 0 : inner - bytes),
          [=](std::byte* /*data*/) { munmap(first, inner + 2 * page); }};
}
#endif

std::shared_ptr<std::byte[]> exact_memory(int64_t bytes) {
#ifndef _WIN32
  static const bool guards = !environment("REGARD_TEST_GUARDS").empty();
  if (guards) return guarded_memory(bytes);
#endif
  return std::make_shared<std::byte[]>(bytes, std::byte{0xff});
}

/// In row-major order, with one division for each row and not for each element.
void for_each_element(const View& view, const auto& visit) {
  const int64_t count = element_count(view.shape());
  const int64_t columns = view.rank() == 0 ? 1 : view.shape()[-1];
  const int64_t size = size_of(view.dtype());
  const int64_t step = view.rank() == 0 ? 0 : view.strides()[-1] * size;
  for (int64_t first = 0; first < count; first += columns) {
    std::byte* row = static_cast<std::byte*>(view.data()) +
                     offset_of(first, view.shape(), view.strides()) * size;
    for (int64_t column = 0; column < columns; ++column) visit(first + column, row + column * step);
  }
}

}  // namespace

constinit decltype(Tensor::allocate) Tensor::allocate = exact_memory;

double Random::normal() {
  const std::uint64_t bits = engine_();
  double sum = 0;
  for (int shift = 0; shift < 63; shift += 21) {
    sum += static_cast<double>(bits >> shift & 0x1fffff) / 0x1fffff;
  }
  return 2 * sum - 3;
}

Tensor::Tensor(DType dtype, const Dims& shape, const std::function<double()>& next)
    : memory_(allocate(element_count(shape) * size_of(dtype))), view_(memory_.get(), dtype, shape) {
  for (int64_t at = 0, count = element_count(shape); at < count; ++at)
    put(memory_.get() + at * size_of(dtype), next());
}

Tensor::Tensor(DType dtype, const Dims& shape, double fill)
    : Tensor(dtype, shape, [fill] { return fill; }) {}

Tensor::Tensor(DType dtype, const Dims& shape, const Values& values)
    : Tensor(dtype, shape, [&, index = std::size_t{0}]() mutable { return values.at(index++); }) {}

Tensor Tensor::scrambled(Random& random) const {
  const int rank = view_.rank();
  if (element_count(shape()) == 0 || rank == 0) return *this;
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  const int movable =
      random.chance(0.2) ? rank : rank - 1;  // The last axis mostly stays innermost.
  for (int axis = 1; axis < movable; ++axis) std::swap(order[axis], order[random.between(0, axis)]);

  Dims strides = shape();
  int64_t stride = random.chance(0.1) ? 2 : 1;
  int64_t first = 0;
  int64_t span = 1;
  for (int place = rank - 1; place >= 0; --place) {
    const int64_t reach = stride * (shape()[order[place]] - 1);
    const bool reversed = random.chance(0.1);
    strides[order[place]] = reversed ? -stride : stride;
    first += reversed ? reach : 0;
    span += reach;
    stride += reach + (random.chance(0.3) ? random.between(1, 5) : 0);
  }
  const int64_t misalignment = random.chance(0.2) ? 1 : 0;
  Tensor result = *this;
  // The gaps hold NaN, in every floating type.
  result.memory_ = allocate(span * size_of(dtype()) + misalignment);
  result.view_ = {result.memory_.get() + misalignment + first * size_of(dtype()), dtype(), shape(),
                  strides};
  result.assign(values());
  return result;
}

Tensor Tensor::expanded(const Dims& wide) const {
  Dims strides = view_.strides();
  for (int axis = 0; axis < wide.size(); ++axis) {
    strides[axis] = shape()[axis] == 1 ? 0 : strides[axis];
  }
  Tensor result = *this;
  result.view_ = {view_.data(), dtype(), wide, strides};
  return result;
}

Tensor Tensor::narrowed(int axis, int64_t first, int64_t count) const {
  Dims narrow = shape();
  narrow[axis] = count;
  const int64_t offset =
      element_count(narrow) == 0 ? 0 : first * view_.strides()[axis] * size_of(dtype());
  Tensor result = *this;
  result.view_ = {static_cast<std::byte*>(view_.data()) + offset, dtype(), narrow, view_.strides()};
  return result;
}

Tensor Tensor::transposed(int first, int second) const {
  Tensor result = *this;
  result.view_ = view_.transposed(first, second);
  return result;
}

Values Tensor::values() const {
  Values all(element_count(shape()));
  for_each_element(view_,
                   [&](int64_t flat, const std::byte* element) { all[flat] = get(element); });
  return all;
}

void Tensor::assign(const Values& values) const {
  for_each_element(view_, [&](int64_t flat, std::byte* element) { put(element, values.at(flat)); });
}

int64_t Tensor::offset(const Dims& index, const Dims& strides) const {
  int64_t sum = 0;
  for (int axis = -std::min(index.size(), view_.rank()); axis < 0; ++axis) {
    if (shape()[axis] > 1) sum += index[axis] * strides[axis];
  }
  return sum;
}

std::byte* Tensor::address(const Dims& index) const {
  return static_cast<std::byte*>(view_.data()) + offset(index, view_.strides()) * size_of(dtype());
}

double Tensor::get(const std::byte* address) const {
  if (is_floating(dtype())) return read_real<double>(address, dtype());
  return static_cast<double>(dtype() == DType::boolean ? int{*address != std::byte{0}}
                                                       : read_integer(address, dtype()));
}

void Tensor::put(std::byte* address, double value) const {
  switch (dtype()) {
    case DType::boolean:
      return write(address, value != 0);
    case DType::int32:
      return write(address, static_cast<std::int32_t>(value));
    case DType::int64:
      return write(address, static_cast<int64_t>(value));
    default:
      return write_real(address, dtype(), value);
  }
}

double rounded(double value, DType dtype) {
  return with_floating_type(dtype, [&]<class T>(T) { return convert<double>(convert<T>(value)); });
}

bool identical(const Values& first, const Values& second) {
  return std::ranges::equal(first, second, [](double a, double b) {
    return (std::isnan(a) && std::isnan(b)) || (a == b && std::signbit(a) == std::signbit(b));
  });
}

}  // namespace regard::test
