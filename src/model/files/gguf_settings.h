// What a GGUF file's metadata says of its model.
#pragma once

#include "base/files/gguf.h"
#include "model/families/family.h"
#include "model/files/model_files.h"

namespace regard::model {

/// Of a tensor in any part of the file. It has no axes if there is none.
using ShapeOf = std::function<Dims(const std::string& tensor)>;

/// Sets the architecture, with the file's names for its weights, and the other settings.
const GgufForm& read_gguf_settings(const Checker& check, const GgufFile& file,
                                   const ShapeOf& shape_of, ModelFiles& model);

}  // namespace regard::model
