#pragma once

/// The kinds of head, by which tasks and families find each other: a task names the head that it needs, and
/// runs on every model that has a recipe for it. A new family or task may bring a name of its own.
namespace dstrain::models::heads {

// These take an `ops::PackedBatch`.
/// Trains on each sequence's two labels. Otherwise it returns [2, rows]: how well each begins and ends a
/// span.
inline constexpr const char* kSpan = "span";
/// Returns the loss of each target. It attends in both directions, and computes only the rows with a target.
inline constexpr const char* kMaskedToken = "masked token";
/// Returns the loss of each row's target, or 0. It attends to earlier tokens only.
inline constexpr const char* kNextToken = "next token";
/// Trains on each row's target. Otherwise it returns [rows, padded classes] of logits.
inline constexpr const char* kTokenClass = "token class";

/// Takes an `ops::PooledBatch`. Outside training it returns [padded samples, padded classes] of logits.
inline constexpr const char* kTextClass = "text class";

/// Takes an `ops::ImageBatch`. Outside training it returns [images, padded classes] of logits. The model's
/// `options` are the `ImageInput` that it or its weights expect.
inline constexpr const char* kImageClass = "image class";

}  // namespace dstrain::models::heads
