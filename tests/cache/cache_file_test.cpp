#ifndef _WIN32
#include <sys/resource.h>
#include <sys/stat.h>
#endif

#include <csignal>

#include "base/elements.h"
#include "base/files/safetensors.h"
#include "support/cache.h"
#include "support/errors.h"
#include "support/files.h"
#include "support/targets.h"

namespace regard::test {
namespace {

namespace fs = std::filesystem;

/// What the files in data/ hold: a released id, a shared page, a truncation and an empty sequence.
KVCache example(DType dtype) {
  KVCache cache({.layers = 2,
                 .kv_heads = 1,
                 .head_dim = 18,
                 .value_dim = 3,
                 .dtype = dtype,
                 .page_size = 2,
                 .max_bytes = 10000,
                 .metadata = {{"model", "example"}, {"format", "naïve"}}});
  int count = 0;
  const auto extend = [&](int64_t sequence, int64_t length) {
    for (int64_t layer = 0; layer < 2; ++layer) {
      const Tokens tokens =
          make_tokens(cache, length, [&] { return (++count * 37 % 101 - 50) / 7.0; });
      cache.append(sequence, tokens.k, tokens.v, layer);
    }
  };
  cache.release(cache.new_sequence());
  const int64_t first = cache.new_sequence();
  extend(first, 4);
  cache.truncate(first, 3);
  extend(cache.fork(first), 1);
  cache.new_sequence();
  return cache;
}

fs::path kept_file(DType dtype) {
  return fs::path(REGARD_TEST_DATA) /
         ("kv-cache-v1-" + std::string(name_of(dtype)) + ".safetensors");
}

ON_EVERY_TARGET(CacheFileOfVersion1);

TEST_P(CacheFileOfVersion1, OpensWhole) {
  for (const DType dtype : stored_types) {
    const KVCache expected = example(dtype);
    KVCache loaded = KVCache::load(kept_file(dtype));
    ASSERT_EQ(loaded.sequences(), (std::vector<int64_t>{1, 2, 3}));
    for (const int64_t sequence : {1, 2, 3}) {
      for (const int64_t layer : {0, 1})
        EXPECT_EQ(read_all(loaded, sequence, layer), read_all(expected, sequence, layer));
    }
    EXPECT_EQ(loaded.bytes_used(), expected.bytes_used());
    EXPECT_EQ(loaded.options().metadata, expected.options().metadata);
    EXPECT_EQ(loaded.options().max_bytes, 10000);
    EXPECT_EQ(loaded.new_sequence(), 4);
  }
}

TEST_P(CacheFileOfVersion1, IsWhatEveryTargetWrites) {
  const Folder folder;
  for (const DType dtype : stored_types) {
    example(dtype).save(folder / "cache");
    EXPECT_TRUE(contents(folder / "cache") == contents(kept_file(dtype))) << dtype;
  }
}

class CacheFile : public testing::Test {
 protected:
  /// The message, without the function's name and the file's.
  std::string load() const {
    const std::string message = refusal([&] { KVCache::load(path); });
    return message.substr(message.find("\" ") == std::string::npos ? 0 : message.find("\" ") + 2);
  }
  std::string load(const std::string& bytes) const {
    overwrite(path, bytes);
    return load();
  }

  /// A file with sound checksums, of one sequence with one token.
  std::string load_forged(const Metadata& changes, int64_t length = 1, int64_t page = 0) const {
    Metadata metadata = changes;
    metadata.insert({{"format", "regard-kv-cache"},
                     {"version", "1"},
                     {"layers", "1"},
                     {"kv_heads", "1"},
                     {"head_dim", "2"},
                     {"value_dim", "2"},
                     {"dtype", "float32"},
                     {"page_size", "1"},
                     {"next_id", "1"}});
    SafetensorsWriter file(path, metadata,
                           {{"sequences", DType::int64, {1}},
                            {"lengths", DType::int64, {1, 1}},
                            {"page_table", DType::int64, {1}},
                            {"keys", DType::float32, {1, 1, 1, 1, 2}},
                            {"values", DType::float32, {1, 1, 1, 1, 2}}});
    const int64_t words[] = {0, length, page, 0, 0};
    file.write(std::as_bytes(std::span(words)));
    file.commit();
    return load();
  }

  Folder folder;
  fs::path path = folder / "cache";
  std::string sound = contents(kept_file(DType::int8));
};

TEST_F(CacheFile, IsRefusedIfItIsCutAnywhere) {
  for (std::size_t size = 0; size < sound.size(); size += light_effort() ? 41 : 1) {
    EXPECT_TRUE(load(sound.substr(0, size)).starts_with("is cut short")) << size;
  }
}

TEST_F(CacheFile, IsRefusedIfAnyByteChanges) {
  for (std::size_t at = 0; at < sound.size(); at += light_effort() ? 41 : 1) {
    for (const int bit : {1, 32}) {
      std::string altered = sound;
      altered[at] = static_cast<char>(altered[at] ^ bit);
      EXPECT_NE(load(altered), "no error") << at;
    }
  }
  sound.back() = static_cast<char>(~sound.back());
  EXPECT_EQ(load(sound), "has been altered: the tensor \"values\" fails its checksum");
}

TEST_F(CacheFile, IsRefusedIfItIsForeignOrNewer) {
  EXPECT_EQ(load(with_header(R"({"__metadata__":{"format":"pt"}})")),
            "is a safetensors file, but not a Regard KV cache");
  EXPECT_EQ(load_forged({{"version", "3"}}),
            "has format version 3, expected 1 to 2: it needs a newer Regard");
}

TEST_F(CacheFile, IsRefusedIfItDisagreesWithItself) {
  EXPECT_EQ(load_forged({}), "no error");
  EXPECT_EQ(load_forged({}, 1, 1), "is damaged: sequence 0 lacks a page for token 0");
  EXPECT_EQ(load_forged({}, 2'000'000'000), "is damaged: sequence 0 lacks a page for token 1");
  EXPECT_EQ(load_forged({}, -1), "is damaged: sequence 0 has impossible lengths");
  EXPECT_EQ(load_forged({{"next_id", "0"}}), "is damaged: the sequence id 0 is out of order");
  EXPECT_EQ(load_forged({{"max_bytes", "15"}}),
            "is damaged: its 1 pages exceed its max_bytes of 15");
  EXPECT_EQ(load_forged({{"layers", "1e9"}}),
            "is damaged: its layers is \"1e9\", expected a count");
  EXPECT_EQ(load_forged({{"head_dim", "5000"}}),
            "is damaged: head_dim is 5000, expected 1 to 4096");
  EXPECT_EQ(load_forged({{"page_size", "65536"}, {"kv_heads", "65536"}}),
            "has the tensor \"keys\" as float32 (1, 1, 1, 1, 2), expected float32 (1, 1, 65536, "
            "65536, 2)");
}

TEST_F(CacheFile, ReplacesAFileOfAnyNameButNoFolder) {
  const fs::path name = path.parent_path() / u8"été 日本語";
  example(DType::float32).save(name);
  example(DType::int8).save(name);
  EXPECT_EQ(KVCache::load(name).options().dtype, DType::int8);
  EXPECT_TRUE(contents(name) == sound);
  fs::create_directory(path);
  EXPECT_THROW(KVCache::load(path), fs::filesystem_error);
  EXPECT_THROW(example(DType::int8).save(path), fs::filesystem_error);
  EXPECT_EQ(folder.files(), 2);
}

#ifndef _WIN32
TEST_F(CacheFile, StaysWholeIfTheDiskFills) {
  overwrite(path, sound);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{.rlim_cur = 1000, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  bool refused = false;
  try {
    example(DType::float32).save(path);
  } catch (const fs::filesystem_error& error) {
    refused = error.code() == std::errc::file_too_large;
  }
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(refused);
  EXPECT_TRUE(contents(path) == sound);
  EXPECT_EQ(folder.files(), 1);
}

TEST_F(CacheFile, IsReplacedThroughALinkAndKeepsItsPermissions) {
  fs::create_symlink("cache", folder / "link");
  example(DType::float16).save(folder / "link");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  example(DType::int8).save(folder / "link");
  EXPECT_TRUE(contents(path) == sound);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(CacheFile, IsNeverAPipe) {
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_THROW(KVCache::load(path), fs::filesystem_error);
  EXPECT_THROW(example(DType::int8).save(path), fs::filesystem_error);
  EXPECT_TRUE(fs::is_fifo(path));
}
#endif

}  // namespace
}  // namespace regard::test
