#pragma once

#include <string_view>
#include <vector>

#include "data/chat/options.h"
#include "jinja/value.h"

namespace dstrain::data {

/// A conversation as a chat template is given it. What message i says has the mark i + 1.
struct Chat {
  static constexpr std::size_t kMaxMessages = 10'000;

  struct Message {
    jinja::Value fields;
    bool is_trained = false;   ///< Whether it is the assistant's, and carries loss.
    bool has_content = false;  ///< Whether its `content` is more than white space.
  };

  std::vector<Message> messages;
  jinja::Value tools = jinja::None{};

  void add(std::string_view role, std::string_view content);
  /// What the user says first, or else the assistant. A system message may be that of many chats.
  [[nodiscard]] std::string_view opening() const;
};

/// The chat in a record of `messages`, or of `prompt` and `completion`. Throws InputError, without a place,
/// if it is neither or has no assistant turn.
Chat chat_of(const jinja::Value& record, const ChatColumns& columns);

/// The same without the assistant's last answer, which the record need not have. `system` is the system
/// message if the record has none.
Chat chat_to_answer(const jinja::Value& record, const ChatColumns& columns, std::string_view system);

}  // namespace dstrain::data
