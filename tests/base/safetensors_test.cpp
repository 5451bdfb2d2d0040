#include "base/files/safetensors.h"

#include <gtest/gtest.h>

#include "base/files/crc32.h"
#include "support/errors.h"
#include "support/files.h"

namespace regard::test {
namespace {

TEST(Crc32, GivesThePublishedValuesInAnyPieces) {
  const auto bytes = [](std::string_view text) { return std::as_bytes(std::span(text)); };
  EXPECT_EQ(crc32(bytes("123456789")), 0xcbf43926);
  constexpr std::string_view text = "The quick brown fox jumps over the lazy dog";
  for (std::size_t cut = 0; cut <= text.size(); ++cut) {
    EXPECT_EQ(crc32(bytes(text.substr(cut)), crc32(bytes(text.substr(0, cut)))), 0x414fa339U);
  }
}

TEST(Safetensors, ReadsWhatItWroteInOtherPieces) {
  const Folder folder;
  std::vector<float> values(300'000);  // More than the writer's buffer.
  for (std::size_t index = 0; index < values.size(); ++index)
    values[index] = static_cast<float>(index);
  const Metadata metadata{{"a\"b", "é\n"}};
  SafetensorsWriter writer(folder / "file", metadata,
                           {{"z", DType::float32, {3}},
                            {"none", DType::int8, {0, 4}},
                            {"a", DType::float32, {299'997}}});
  writer.write(std::as_bytes(std::span(values)));
  writer.commit();

  SafetensorsReader reader(Checker("read"), folder / "file");
  reader.require_checksums();
  EXPECT_EQ(reader.metadata().at("a\"b"), "é\n");
  EXPECT_EQ(reader.info("none").shape, (Dims{0, 4}));
  std::vector<float> back(values.size());
  reader.read("a", std::as_writable_bytes(std::span(back).subspan(3, 10)));
  reader.read("z", std::as_writable_bytes(std::span(back).first(3)));
  reader.read("a", std::as_writable_bytes(std::span(back).subspan(13)));
  EXPECT_EQ(back, values);
}

TEST(Safetensors, NamesWhatIsWrongWithAFile) {
  const Folder folder;
  const auto tensor = [](const std::string& shape, const std::string& offsets,
                         const std::string& type = "F32") {
    return R"({"x":{"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
           "}}";
  };
  const std::pair<std::string, std::string> files[] = {
      {"", "it has only 0 bytes"},
      {"just some text, long enough", "does not start with the length of a JSON header"},
      {with_header(tensor("[1]", "[0,4]")).substr(0, 20),
       "is cut short: it has 20 bytes, expected a header of 54"},
      {with_header("{\"x\":" + std::string(100'000, '[')), "its header is not the JSON"},
      {with_header(R"({"__metadata__":{"a":1}})"), "the metadata \"a\" is not text"},
      {with_header(tensor("[-1]", "[0,4]"), "abcd"), "lacks a sound dtype, shape or data_offsets"},
      {with_header(tensor("[4294967296,4294967296]", "[0,0]")), "has 0 bytes, expected 7.3787e+19"},
      {with_header(tensor("[1000000000000]", "[0,4000000000000]")), "is cut short"},
      {with_header(tensor("[1]", "[4,8]"), "abcdefgh"), "starts at byte 4 of the data, expected 0"},
      {with_header(tensor("[1]", "[0,4]"), "abcde"), "is damaged: it has 67 bytes, expected 66"},
      {with_header(tensor("[4]", "[0,4]", "F8_E4M3"), "abcd"), "in a type that Regard cannot read"},
      {with_header("{}"), "has no tensor \"x\""}};
  for (const auto& [bytes, cause] : files) {
    overwrite(folder / "file", bytes);
    const std::string message =
        refusal([&] { SafetensorsReader(Checker("read"), folder / "file").info("x"); });
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  }
}

TEST(Safetensors, MessagesQuoteNoControlCharacters) {
  EXPECT_EQ(printable("\x1b[2J\xff"), "\"\\u001b[2J\\ufffd\"");
}

}  // namespace
}  // namespace regard::test
