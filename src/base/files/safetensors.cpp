#include "base/files/safetensors.h"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "base/elements.h"
#include "base/files/crc32.h"
#include "base/files/json.h"

namespace regard {
namespace {

constexpr int64_t length_bytes = 8;
constexpr int64_t largest_header = 100'000'000;       // As in the format's own library.
constexpr std::size_t largest_metadata = 10'000'000;  // Escaping can make it six times as long.
constexpr std::size_t buffer_bytes = std::size_t{1} << 20;

constexpr std::string_view before_checksums = R"({"__metadata__":{"crc32":")";
constexpr std::size_t digits = 8;

/// In the order of DType.
constexpr std::string_view type_names[] = {"F32", "BF16", "F16", "F64", "BOOL", "I32", "I64", "I8"};
static_assert(std::size(type_names) == std::size(dtype_table));

/// Where checksum number `index` stands in the header. A space follows all but the last.
constexpr std::size_t checksum_at(std::size_t index) {
  return before_checksums.size() + index * (digits + 1);
}

std::uint32_t header_checksum(const std::string& header) {
  return crc32(std::as_bytes(std::span(header).subspan(checksum_at(0) + digits)));
}

/// Up to Dims::max_rank sizes or offsets, or nothing.
std::optional<Dims> sizes_in(const Json& object, const char* key) {
  const auto array = object.find(key);
  if (array == object.end() || !array->is_array() || array->size() > Dims::max_rank)
    return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& size : *array) {
    if (!size.is_number_unsigned() || size.get<std::uint64_t>() > std::uint64_t{1} << 53)
      return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return Dims(sizes);
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr std::size_t longest = 60;
  const std::string shown =
      std::string(text.substr(0, longest)) + (text.size() > longest ? "..." : "");
  return Json(shown).dump(-1, ' ', true, Json::error_handler_t::replace);
}

void check_metadata(const Checker& check, const Metadata& metadata) {
  std::size_t bytes = 0;
  for (const auto& [key, value] : metadata) {
    bytes += key.size() + value.size() + 2;
    if (bytes > largest_metadata) {
      check.refuse("metadata has over ", largest_metadata, " bytes, expected fewer");
    }
    try {
      std::ignore = Json::array({key, value}).dump();
    } catch (const Json::type_error&) {
      check.refuse("metadata[", printable(key), "] is not UTF-8, expected text");
    }
  }
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, const Metadata& metadata,
                                     const std::vector<TensorInfo>& tensors)
    : file_(path), header_(before_checksums), checksums_(tensors.size()) {
  header_.resize(checksum_at(tensors.size()) + digits, ' ');
  header_ += '"';
  const auto add = [&](const std::string& key, const Json& value) {
    header_.append(",").append(Json(key).dump()).append(":").append(value.dump());
  };
  for (const auto& [key, value] : metadata) add(key, value);
  header_ += '}';
  int64_t offset = 0;
  for (const auto& [name, dtype, shape] : tensors) {
    ends_.push_back(offset + element_count(shape) * size_of(dtype));
    add(name, {{"dtype", type_names[static_cast<int>(dtype)]},
               {"shape", std::vector(shape.begin(), shape.end())},
               {"data_offsets", {offset, ends_.back()}}});
    offset = ends_.back();
  }
  header_ += '}';
  header_.resize(round_up(std::ssize(header_), length_bytes), ' ');
  buffer_.reserve(buffer_bytes);
}

void SafetensorsWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    while (ends_.at(tensor_) == written_) ++tensor_;
    const auto piece = bytes.first(std::min({bytes.size(), buffer_bytes - buffer_.size(),
                                             static_cast<std::size_t>(ends_[tensor_] - written_)}));
    checksums_[tensor_] = crc32(piece, checksums_[tensor_]);
    buffer_.insert(buffer_.end(), piece.begin(), piece.end());
    written_ += std::ssize(piece);
    bytes = bytes.subspan(piece.size());
    if (buffer_.size() == buffer_bytes) flush();
  }
}

void SafetensorsWriter::flush() {
  file_.write(length_bytes + std::ssize(header_) + written_ - std::ssize(buffer_), buffer_);
  buffer_.clear();
}

void SafetensorsWriter::commit() {
  if (written_ != (ends_.empty() ? 0 : ends_.back()))
    throw std::logic_error("a tensor is unfinished");
  flush();
  const auto put = [&](std::size_t index, std::uint32_t checksum) {
    for (std::size_t digit = digits; digit > 0; --digit, checksum >>= 4) {
      header_[checksum_at(index) + digit - 1] = "0123456789abcdef"[checksum & 15];
    }
  };
  for (std::size_t index = 0; index < checksums_.size(); ++index) put(index + 1, checksums_[index]);
  put(0, header_checksum(header_));
  const std::uint64_t length = header_.size();
  file_.write(0, std::as_bytes(std::span(&length, 1)));
  file_.write(length_bytes, std::as_bytes(std::span(header_)));
  file_.commit();
}

SafetensorsReader::SafetensorsReader(const Checker& check, const std::filesystem::path& path)
    : check_(check), file_(path) {
  read_header();
  parse_header();
  int64_t offset = 0;
  for (const Entry* entry : in_file_order()) {
    if (entry->begin != offset) {
      refuse("is damaged: the tensor ", printable(entry->info.name), " starts at byte ",
             entry->begin, " of the data, expected ", offset);
    }
    offset = entry->end;
  }
  const int64_t expected = length_bytes + std::ssize(header_) + offset;
  if (file_.size() != expected) {
    refuse(file_.size() < expected ? "is cut short" : "is damaged", ": it has ", file_.size(),
           " bytes, expected ", expected);
  }
}

void SafetensorsReader::read_header() {
  std::byte start[length_bytes + 1];
  if (file_.size() < std::ssize(start)) {
    refuse("is cut short or not a safetensors file: it has only ", file_.size(), " bytes");
  }
  file_.read(0, start);
  const auto length = regard::read<std::uint64_t>(start);
  if (start[length_bytes] != std::byte{'{'} || length > largest_header) {
    refuse("is not a safetensors file: it does not start with the length of a JSON header");
  }
  if (static_cast<int64_t>(length) > file_.size() - length_bytes) {
    refuse("is cut short: it has ", file_.size(), " bytes, expected a header of ", length);
  }
  header_.resize(length);
  file_.read(length_bytes, std::as_writable_bytes(std::span(header_)));
}

void SafetensorsReader::parse_header() {
  const Json header = parse_shallow(header_, 3);
  if (!header.is_object()) refuse("is damaged: its header is not the JSON of a safetensors file");
  for (const auto& [name, value] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__" && value.is_null()) continue;
    if (!value.is_object()) refuse("is damaged: the entry ", printable(name), " is not an object");
    if (name == "__metadata__") {
      for (const auto& [key, text] : value.get_ref<const Json::object_t&>()) {
        if (!text.is_string()) refuse("is damaged: the metadata ", printable(key), " is not text");
        metadata_.emplace(key, text.get<std::string>());
      }
      continue;
    }
    const std::optional<Dims> shape = sizes_in(value, "shape");
    const std::optional<Dims> offsets = sizes_in(value, "data_offsets");
    const auto type = value.find("dtype");
    if (!shape || !offsets || offsets->size() != 2 || (*offsets)[0] > (*offsets)[1] ||
        type == value.end() || !type->is_string()) {
      refuse("is damaged: the tensor ", printable(name),
             " lacks a sound dtype, shape or data_offsets");
    }
    const auto& type_name = type->get_ref<const std::string&>();
    const auto dtype = static_cast<DType>(std::ranges::find(type_names, type_name) - type_names);
    const int64_t bytes = (*offsets)[1] - (*offsets)[0];
    if (is_known(dtype)) {
      auto expected = static_cast<double>(size_of(dtype));  // Exact up to any size that can match.
      for (const int64_t size : *shape) expected *= static_cast<double>(size);
      if (expected != static_cast<double>(bytes)) {
        refuse("is damaged: the tensor ", printable(name), " has ", bytes, " bytes, expected ",
               expected);
      }
    }
    entries_.emplace(name, Entry{{name, dtype, *shape}, (*offsets)[0], (*offsets)[1]});
  }
}

std::vector<SafetensorsReader::Entry*> SafetensorsReader::in_file_order() {
  std::vector<Entry*> entries;
  entries.reserve(entries_.size());
  for (auto& [name, entry] : entries_) entries.push_back(&entry);
  std::ranges::sort(entries, {},
                    [](const Entry* entry) { return std::pair(entry->begin, entry->end); });
  return entries;
}

void SafetensorsReader::require_checksums() {
  if (!header_.starts_with(before_checksums) || header_.size() < checksum_at(entries_.size() + 1)) {
    refuse("has been altered: its checksums are missing");
  }
  const auto stored = [&](std::size_t index) {
    const std::string_view text = std::string_view(header_).substr(checksum_at(index), digits);
    std::uint32_t checksum = 0;
    if (text.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
      refuse("has been altered: ", printable(text), " is not a checksum");
    }
    std::from_chars(text.data(), text.data() + text.size(), checksum, 16);
    return checksum;
  };
  if (stored(0) != header_checksum(header_))
    refuse("has been altered: its header fails its checksum");
  std::size_t index = 0;
  for (Entry* entry : in_file_order()) entry->expected_checksum = stored(++index);
}

const SafetensorsReader::Entry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) refuse("has no tensor ", printable(name));
  if (!is_known(found->second.info.dtype))
    refuse("has the tensor ", printable(name), " in a type that Regard cannot read");
  return found->second;
}

void SafetensorsReader::expect(const TensorInfo& expected) const {
  const TensorInfo& found = info(expected.name);
  if (found.dtype != expected.dtype || found.shape != expected.shape) {
    refuse("has the tensor ", printable(found.name), " as ", found.dtype, " ", found.shape,
           ", expected ", expected.dtype, " ", expected.shape);
  }
}

void SafetensorsReader::read(const std::string& name, std::span<std::byte> bytes) {
  Entry& entry = entries_.at(name);
  if (std::ssize(bytes) > entry.end - entry.next)
    throw std::logic_error("a read passes a tensor's end");
  file_.read(length_bytes + std::ssize(header_) + entry.next, bytes);
  entry.next += std::ssize(bytes);
  if (!entry.expected_checksum) return;
  entry.checksum = crc32(bytes, entry.checksum);
  if (entry.next == entry.end && entry.checksum != *entry.expected_checksum) {
    refuse("has been altered: the tensor ", printable(name), " fails its checksum");
  }
}

}  // namespace regard
