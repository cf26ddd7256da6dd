#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace dstrain::checkpoint {

enum class Content : std::uint8_t { kWeights, kTokenizer };

/// Whether `folder` has safetensors weights, or a tokenizer's vocabulary.
bool has_content(const fs::path& folder, Content content);

/// What `folder` is, if it holds another program's weights that dstrain does not read, and the way from
/// there.
std::optional<std::string> describe_foreign_weights(const fs::path& folder);

/// The Hugging Face cache, as their libraries choose it: $HF_HUB_CACHE, $HUGGINGFACE_HUB_CACHE, $HF_HOME/hub,
/// $XDG_CACHE_HOME/huggingface/hub, or ~/.cache/huggingface/hub.
fs::path hub_cache_folder();

/// The folder that `folder_or_hub_name` means: itself if it exists, else the cached main branch of that hub
/// model. "bert-base-uncased" and "google-bert/bert-base-uncased" find each other, as do GPT-2's old and new
/// names. Never uses the network. Throws InputError, with the command that fetches it, unless the folder has
/// `content`.
fs::path locate_pretrained(std::string_view folder_or_hub_name, Content content = Content::kWeights);

/// The same, with no folder in place of the error.
std::optional<fs::path> find_pretrained(std::string_view folder_or_hub_name, Content content);

}  // namespace dstrain::checkpoint
