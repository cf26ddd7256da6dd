#include "data/chat/chat.h"

#include <algorithm>

#include "base/error.h"
#include "base/json_file.h"
#include "base/text.h"
#include "base/units.h"
#include "data/table/literal.h"
#include "data/table/row.h"
#include "jinja/printing.h"

namespace dstrain::data {
namespace {

using jinja::Value;

constexpr const char* kMessageExample = R"({"role": "user", "content": "..."})";

std::string plain_name(std::string_view name) { return ascii_lower(trimmed(name)); }

/// The first field that is not null and has one of `names`, apart from case and the spaces around it.
const Value* find_field(const jinja::Entries& fields, const std::vector<std::string_view>& names) {
  for (const std::string_view name : names) {
    const Value* found = jinja::find_entry(fields, name);
    for (const auto& [key, value] : fields) {
      if (found == nullptr && is_same_name(key.text()->bytes(), name)) found = &value;
    }
    if (found != nullptr && !found->is<jinja::None>()) return found;
  }
  return nullptr;
}

/// With `mark` on its strings. Those that only identify something get none, since a template may repeat them
/// in the turn that answers a tool call.
Value marked(const Value& value, jinja::Mark mark) {
  constexpr std::string_view kIdentifying[] = {"role", "name", "type", "id", "tool_call_id"};
  if (value.text() != nullptr) return jinja::text_value(value.text()->bytes(), mark);
  if (value.list() != nullptr) {
    jinja::Items items = value.list()->items;
    for (Value& item : items) item = marked(item, mark);
    return items;
  }
  if (value.dict() == nullptr) return value;
  jinja::Entries entries = value.dict()->entries;
  for (auto& [key, inner] : entries) {
    if (std::ranges::count(kIdentifying, key.text()->bytes()) == 0) inner = marked(inner, mark);
  }
  return entries;
}

std::string_view role_of(const Value* given) {
  constexpr std::pair<std::string_view, std::string_view> kRoles[] = {
      {"system", "system"},       {"developer", "developer"}, {"user", "user"},       {"human", "user"},
      {"assistant", "assistant"}, {"gpt", "assistant"},       {"model", "assistant"}, {"tool", "tool"},
      {"observation", "tool"},    {"ipython", "ipython"}};
  if (given == nullptr || given->text() == nullptr)
    throw InputError(R"(has no "role"; write each message as {})", kMessageExample);
  const std::string name = plain_name(given->text()->bytes());
  for (const auto& [spelling, role] : kRoles) {
    if (name == spelling) return role;
  }
  throw InputError(R"(has the unknown role {}; rename it to "system", "user", "assistant" or "tool")",
                   json_quote(given->text()->bytes().substr(0, 80)));
}

/// A string, a number, or the parts of text that OpenAI's format allows, joined.
Value content_of(const Value& given) {
  if (given.text() != nullptr || given.is_number()) return jinja::printed(given);
  if (given.list() == nullptr)
    throw InputError("has {} for its content; make that a string", given.describe());
  jinja::Text text;
  for (const Value& part : given.list()->items) {
    const Value* piece = part.dict() != nullptr ? find_field(part.dict()->entries, {"text"}) : &part;
    if (piece == nullptr || piece->text() == nullptr)
      throw InputError("has a part that is not text, such as an image; remove it");
    text.append(*piece->text());
  }
  return text;
}

// As Transformers does, it drops null fields and gives the reasoning both of the names that templates read.
void add_message(Chat& chat, const Value& message) {
  if (message.dict() == nullptr)
    throw InputError("is {}; write it as {}", message.describe(), kMessageExample);
  const jinja::Entries& given = message.dict()->entries;
  const Value* speaker = find_field(given, {"role", "from"});
  const Value* said = find_field(given, {"content", "value"});
  const std::string_view role = role_of(speaker);
  if (said == nullptr && find_field(given, {"tool_calls"}) == nullptr)
    throw InputError(R"(has no "content"; write it as {})", kMessageExample);

  const Value content = said != nullptr ? content_of(*said) : jinja::Text();
  jinja::Entries fields{{jinja::text_value("role"), jinja::text_value(role)}};
  if (said != nullptr) fields.emplace_back(jinja::text_value("content"), content);
  for (const auto& [key, value] : given) {
    if (&value != speaker && &value != said && !value.is<jinja::None>()) fields.emplace_back(key, value);
  }
  if (const Value* reasoning = find_field(given, {"reasoning_content", "thinking", "reasoning"})) {
    if (jinja::find_entry(fields, "thinking") == nullptr)
      fields.emplace_back(jinja::text_value("thinking"), *reasoning);
    jinja::set_entry(fields, jinja::text_value("reasoning_content"), *reasoning);
  }
  const Value* weight = find_field(given, {"weight"});
  chat.messages.push_back(
      {.fields = marked(std::move(fields), chat.messages.size() + 1),
       .is_trained = role == "assistant" && (weight == nullptr || weight->is_true()),
       .has_content = !jinja::stripped(content.text()->bytes(), jinja::Ends::kLeft).empty()});
}

Value message_of(std::string_view role, const Value& content) {
  return jinja::Entries{{jinja::text_value("role"), jinja::text_value(role)},
                        {jinja::text_value("content"), content}};
}

[[noreturn]] void refuse_fields(const jinja::Entries& fields, const ChatColumns& columns, bool has_answer) {
  const auto name = [](const Column& column) { return json_quote(column.names().front()); };
  const std::string present = fields.empty() ? "" : ". Its columns are " + list_columns(fields);
  if (!has_answer) {
    throw InputError(
        "the row has neither {} nor {}{}; name its column in data.columns.messages or data.columns.prompt",
        name(columns.messages), name(columns.prompt), present);
  }
  throw InputError(
      "the row has neither {} nor both {} and {}{}; name its columns in data.columns.messages, or in "
      "data.columns.prompt and data.columns.completion",
      name(columns.messages), name(columns.prompt), name(columns.completion), present);
}

/// A form of record whose field the user has named is the only one that is looked for.
jinja::Items messages_in(const jinja::Entries& fields, const ChatColumns& columns, bool has_answer) {
  const bool names_whole = !columns.messages.given.empty();
  const bool names_pair = !columns.prompt.given.empty() || !columns.completion.given.empty();
  const Value* whole = find_field(fields, columns.messages.names());
  if (whole != nullptr && (!names_pair || names_whole)) {
    const Value list = unpacked(*whole);
    if (list.list() == nullptr)
      throw InputError("the messages are {}; write them as a list of {}", list.describe(), kMessageExample);
    return list.list()->items;
  }
  const Value* prompt = find_field(fields, columns.prompt.names());
  const Value* completion = has_answer ? find_field(fields, columns.completion.names()) : nullptr;
  if (prompt == nullptr || (has_answer && completion == nullptr) || (!names_pair && names_whole))
    refuse_fields(fields, columns, has_answer);
  jinja::Items messages;
  for (const auto& [role, field] : {std::pair("user", prompt), std::pair("assistant", completion)}) {
    if (field == nullptr) continue;
    const jinja::Items part =
        field->list() != nullptr ? field->list()->items : jinja::Items{message_of(role, *field)};
    messages.insert(messages.end(), part.begin(), part.end());
  }
  return messages;
}

bool starts_with_system(const jinja::Items& messages) {
  if (messages.empty() || messages.front().dict() == nullptr) return false;
  const Value* role = find_field(messages.front().dict()->entries, {"role", "from"});
  return role != nullptr && role->text() != nullptr && plain_name(role->text()->bytes()) == "system";
}

Chat chat_in(const jinja::Entries& fields, const jinja::Items& messages, std::string_view usual_system) {
  if (messages.size() > Chat::kMaxMessages)
    throw InputError("the chat has more than the limit of {} messages; split it",
                     format_count(Chat::kMaxMessages));
  Chat chat;
  const Value* system = find_field(fields, {"system"});
  const bool has_system = system != nullptr && system->text() != nullptr && system->is_true();
  if ((has_system || !usual_system.empty()) && !starts_with_system(messages))
    chat.add("system", has_system ? system->text()->bytes() : usual_system);
  for (std::size_t index = 0; index < messages.size(); ++index) {
    try {
      add_message(chat, messages[index]);
    } catch (const InputError& error) {
      throw InputError("message {} {}", index + 1, error.what());
    }
  }
  if (const Value* tools = find_field(fields, {"tools"}); tools != nullptr && tools->is_true()) {
    chat.tools = unpacked(*tools);
    if (chat.tools.list() == nullptr)
      throw InputError(R"("tools" is {}; make it a list of JSON schemas)", chat.tools.describe());
  }
  return chat;
}

}  // namespace

void Chat::add(std::string_view role, std::string_view content) {
  add_message(*this, message_of(role, jinja::text_value(content)));
}

std::string_view Chat::opening() const {
  for (const Message& message : messages) {
    const jinja::Entries& fields = message.fields.dict()->entries;
    if (message.has_content && jinja::find_entry(fields, "role")->text()->bytes() == "user")
      return jinja::find_entry(fields, "content")->text()->bytes();
  }
  const auto first = std::ranges::find_if(
      messages, [](const Message& message) { return message.is_trained && message.has_content; });
  return first != messages.end()
             ? jinja::find_entry(first->fields.dict()->entries, "content")->text()->bytes()
             : "";
}

Chat chat_of(const Value& record, const ChatColumns& columns) {
  const jinja::Entries& fields = record.dict()->entries;
  Chat chat = chat_in(fields, messages_in(fields, columns, /*has_answer=*/true), "");
  if (std::ranges::none_of(chat.messages, &Chat::Message::is_trained))
    throw InputError(
        "the chat has no assistant turn to learn from; add the assistant's answer, or remove the chat");
  return chat;
}

Chat chat_to_answer(const Value& record, const ChatColumns& columns, std::string_view system) {
  const jinja::Entries& fields = record.dict()->entries;
  Chat chat = chat_in(fields, messages_in(fields, columns, /*has_answer=*/false), system);
  const auto is_from = [](std::string_view role) {
    return [role](const Chat::Message& message) {
      return jinja::find_entry(message.fields.dict()->entries, "role")->text()->bytes() == role;
    };
  };
  if (!chat.messages.empty() && is_from("assistant")(chat.messages.back())) chat.messages.pop_back();
  if (std::ranges::all_of(chat.messages, is_from("system")))
    throw InputError("the chat has no message to answer; add the user's");
  return chat;
}

}  // namespace dstrain::data
