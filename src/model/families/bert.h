// What the encoders that descend from BERT have in common.
#pragma once

#include "model/families/family.h"

namespace regard::model {

/// `layers` post-norm blocks after learned positions and their norm. It has no head, and names only
/// the embeddings and the feed-forward layers.
Architecture bert_frame(const Settings& config, const BlockSpec& block, const std::string& layers);
/// From BERT's own keys.
BlockSpec bert_block(const Settings& config);

/// Positions that start after the padding's id, and RoBERTa's two heads.
void add_like_roberta(const Settings& config, const std::string& stem, int64_t padding_id,
                      Architecture& model);

/// A linear layer with `activation`, a norm, and the output layer with its bias.
void read_masked_head(const Settings& config, Activation activation, Architecture& model);

}  // namespace regard::model
