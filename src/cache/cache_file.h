// A cache as a safetensors file. docs/cache.md defines the format.
#pragma once

#include <filesystem>
#include <memory>

#include "cache/page_store.h"

namespace regard {

void save_cache(const PageStore& store, const std::filesystem::path& path,
                const std::map<std::string, std::string>& metadata);
std::unique_ptr<PageStore> load_cache(const std::filesystem::path& path);

}  // namespace regard
