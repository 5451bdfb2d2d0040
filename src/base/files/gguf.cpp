#include "base/files/gguf.h"

#include <algorithm>

#include "base/files/safetensors.h"

namespace regard {
namespace {

constexpr int64_t most_gguf_entries = 1 << 16;  // Of keys, and of tensors.
constexpr int64_t longest_gguf_name = 256;
constexpr int64_t most_gguf_elements = 1 << 22;  // Of an array.
constexpr int64_t largest_gguf_header = int64_t{256} << 20;

// The types of values, by their numbers in the file.
constexpr std::uint32_t gguf_string = 8;
constexpr std::uint32_t gguf_array = 9;
constexpr int gguf_value_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

struct TensorType {
  std::uint32_t number;
  const char* name;
  const Format* format = nullptr;  // Null if Regard cannot run it.
};

constexpr TensorType tensor_types[] = {{0, "F32", &formats::float32},
                                       {1, "F16", &formats::float16},
                                       {30, "BF16", &formats::bfloat16},
                                       {8, "Q8_0", &formats::q8_0},
                                       {2, "Q4_0", &formats::q4_0},
                                       {3, "Q4_1", &formats::q4_1},
                                       {6, "Q5_0", &formats::q5_0},
                                       {7, "Q5_1", &formats::q5_1},
                                       {12, "Q4_K", &formats::q4_k},
                                       {13, "Q5_K", &formats::q5_k},
                                       {14, "Q6_K", &formats::q6_k},
                                       {20, "IQ4_NL", &formats::iq4_nl},
                                       {9, "Q8_1"},
                                       {10, "Q2_K"},
                                       {11, "Q3_K"},
                                       {15, "Q8_K"},
                                       {16, "IQ2_XXS"},
                                       {17, "IQ2_XS"},
                                       {18, "IQ3_XXS"},
                                       {19, "IQ1_S"},
                                       {21, "IQ3_S"},
                                       {22, "IQ2_S"},
                                       {23, "IQ4_XS"},
                                       {24, "I8"},
                                       {25, "I16"},
                                       {26, "I32"},
                                       {27, "I64"},
                                       {28, "F64"},
                                       {29, "IQ1_M"},
                                       {31, "Q4_0_4_4"},
                                       {32, "Q4_0_4_8"},
                                       {33, "Q4_0_8_8"},
                                       {34, "TQ1_0"},
                                       {35, "TQ2_0"},
                                       {39, "MXFP4"},
                                       {40, "NVFP4"},
                                       {41, "Q1_0"},
                                       {42, "Q2_0"},
                                       {43, "F8_E4M3"}};

const Format& format_of_type(const GgufFile& file, const std::string& tensor,
                             std::uint32_t number) {
  const auto* type = std::ranges::find(tensor_types, number, &TensorType::number);
  const bool known = type != std::end(tensor_types);
  if (known && type->format != nullptr) return *type->format;
  std::string expected;
  for (const TensorType& each : tensor_types) {
    if (each.format != nullptr) expected.append(expected.empty() ? "" : ", ").append(each.name);
  }
  file.refuse("has ", printable(tensor), " of type ", known ? type->name : std::to_string(number),
              ", expected one of ", expected);
}

}  // namespace

/// Reads the header in order, through a buffer.
class GgufFile::Cursor {
 public:
  Cursor(const GgufFile& owner, int64_t offset) : owner_(owner), offset_(offset) {}

  int64_t offset() const { return offset_; }

  void skip(std::uint64_t bytes) {
    if (bytes > static_cast<std::uint64_t>(owner_.file_.size() - offset_)) {
      owner_.refuse("ends within its header: it is cut short or damaged");
    }
    offset_ += static_cast<int64_t>(bytes);
    if (offset_ > largest_gguf_header) {
      owner_.refuse("has a header of over ", largest_gguf_header, " bytes, expected fewer");
    }
  }

  template <class T>
  T take() {
    return read<T>(take_bytes(sizeof(T)));
  }

  int64_t count(std::string_view what, int64_t most) {
    const auto number = take<std::uint64_t>();
    if (number > static_cast<std::uint64_t>(most)) {
      owner_.refuse("has ", number, " ", what, ", expected at most ", most);
    }
    return static_cast<int64_t>(number);
  }

  std::string text(int64_t longest) {
    const int64_t length = count("bytes in a name or a text", longest);
    return {reinterpret_cast<const char*>(take_bytes(length)), static_cast<std::size_t>(length)};
  }

  Scalar scalar(std::uint32_t type) {
    switch (type) {
      case 0:
        return int64_t{take<std::uint8_t>()};
      case 1:
        return int64_t{take<std::int8_t>()};
      case 2:
        return int64_t{take<std::uint16_t>()};
      case 3:
        return int64_t{take<std::int16_t>()};
      case 4:
        return int64_t{take<std::uint32_t>()};
      case 5:
        return int64_t{take<std::int32_t>()};
      case 6:
        return double{take<float>()};
      case 7:
        return take<std::uint8_t>() != 0;
      case gguf_string:
        return text(largest_gguf_header);
      case 10:
        return static_cast<int64_t>(std::min<std::uint64_t>(take<std::uint64_t>(), INT64_MAX));
      case 11:
        return take<int64_t>();
      default:
        return take<double>();
    }
  }

 private:
  const std::byte* take_bytes(int64_t bytes) {
    constexpr int64_t usual_read = 64 << 10;
    const int64_t begin = offset_;
    skip(bytes);
    if (offset_ > buffer_begin_ + std::ssize(buffer_)) {
      buffer_.resize(std::clamp(usual_read, bytes, owner_.file_.size() - begin));
      buffer_begin_ = begin;
      owner_.file_.read(begin, buffer_);
    }
    return buffer_.data() + (begin - buffer_begin_);
  }

  const GgufFile& owner_;
  int64_t offset_;
  int64_t buffer_begin_ = 0;
  std::vector<std::byte> buffer_;
};

GgufFile::GgufFile(const Checker& check, const std::filesystem::path& path)
    : check_(check), file_(path) {
  Cursor cursor(*this, 0);
  if (file_.size() < 4 || cursor.take<std::array<char, 4>>() != std::array{'G', 'G', 'U', 'F'}) {
    refuse("does not begin with GGUF, expected a GGUF file or a model's folder");
  }
  const auto version = cursor.take<std::uint32_t>();
  if (version != 0 && version % (1 << 24) == 0)
    refuse("is big-endian, expected a little-endian GGUF file");
  if (version != 2 && version != 3) refuse("has GGUF version ", version, ", expected 2 or 3");
  const int64_t tensors = cursor.count("tensors", most_gguf_entries);
  const int64_t entries = cursor.count("keys", most_gguf_entries);
  for (int64_t index = 0; index < entries; ++index) read_entry(cursor);
  for (int64_t index = 0; index < tensors; ++index) read_tensor(cursor);
  place_tensors(cursor.offset());
}

void GgufFile::read_entry(Cursor& cursor) {
  const std::string key = cursor.text(longest_gguf_name);
  auto type = cursor.take<std::uint32_t>();
  const bool is_array = type == gguf_array;
  if (is_array) type = cursor.take<std::uint32_t>();
  if (type == gguf_array || type >= std::size(gguf_value_bytes)) {
    refuse("has ", printable(key), " of type ", type, ", expected numbers, flags or texts");
  }
  const int64_t count = is_array ? cursor.count("elements in an array", most_gguf_elements) : 1;
  if (!entries_.try_emplace(key, Entry{type, is_array, count, cursor.offset()}).second) {
    refuse("has the key ", printable(key), " twice");
  }
  if (type != gguf_string) return cursor.skip(count * gguf_value_bytes[type]);
  for (int64_t index = 0; index < count; ++index) cursor.skip(cursor.take<std::uint64_t>());
}

void GgufFile::read_tensor(Cursor& cursor) {
  const std::string name = cursor.text(longest_gguf_name);
  const auto rank = cursor.take<std::uint32_t>();
  int64_t sizes[4] = {1, 1, 1, 1};
  if (rank < 1 || rank > std::size(sizes))
    refuse("has ", printable(name), " with ", rank, " axes, expected 1 to 4");
  for (std::uint32_t axis = 0; axis < rank; ++axis)
    sizes[3 - axis] = cursor.count("elements along an axis", INT32_MAX);
  const Format& format = format_of_type(*this, name, cursor.take<std::uint32_t>());
  if (sizes[3] % format.unit_elements != 0) {
    refuse("has ", printable(name), " with rows of ", sizes[3], ", expected a multiple of ",
           format.unit_elements, " for ", format.name);
  }
  int64_t bytes = format.bytes(sizes[3]);
  for (const int64_t size : std::span(sizes, 3)) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) bytes = INT64_MAX;
  }
  const Tensor tensor{Dims(std::span<const int64_t>(sizes).last(rank)), &format,
                      cursor.count("as a tensor's offset", INT64_MAX), bytes};
  if (!tensors_.try_emplace(name, tensor).second)
    refuse("has the tensor ", printable(name), " twice");
}

/// No two tensors share a byte, so the memory that they take is no more than the file's size.
void GgufFile::place_tensors(int64_t header_end) {
  const int64_t data = round_up(header_end, integer("general.alignment", 1, 1 << 30, 32));
  std::vector<std::pair<const std::string, Tensor>*> in_order;
  in_order.reserve(tensors_.size());
  for (auto& entry : tensors_) in_order.push_back(&entry);
  std::ranges::sort(in_order, {}, [](const auto* entry) {
    return std::pair(entry->second.offset, entry->second.bytes);
  });
  int64_t end = 0;
  for (auto* entry : in_order) {
    auto& [name, tensor] = *entry;
    const int64_t room = file_.size() - data;
    if (tensor.offset > room || tensor.bytes > room - tensor.offset) {
      refuse("ends before its tensor ", printable(name), " does: it is cut short or damaged");
    }
    if (tensor.offset < end)
      refuse("has ", printable(name), " within another tensor: it is damaged");
    end = tensor.offset + tensor.bytes;
    tensor.offset += data;
  }
}

std::vector<std::string> GgufFile::keys() const {
  std::vector<std::string> keys;
  keys.reserve(entries_.size());
  for (const auto& [key, entry] : entries_) keys.push_back(key);
  return keys;
}

std::vector<GgufFile::Scalar> GgufFile::values(const std::string& key) const {
  if (!has(key)) return {};
  const Entry& entry = entries_.at(key);
  Cursor cursor(*this, entry.offset);
  std::vector<Scalar> values;
  values.reserve(entry.count);
  for (int64_t index = 0; index < entry.count; ++index) values.push_back(cursor.scalar(entry.type));
  return values;
}

int64_t GgufFile::integer(const std::string& key, int64_t low, int64_t high, int64_t absent) const {
  if (!has(key)) return absent;
  const Scalar value = is_array(key) ? Scalar() : values(key)[0];
  const int64_t* number = std::get_if<int64_t>(&value);
  if (number == nullptr || *number < low || *number > high) {
    refuse("has a wrong ", printable(key), ", expected an integer from ", low, " to ", high);
  }
  return *number;
}

}  // namespace regard
