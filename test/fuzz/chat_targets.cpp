// Chat templates, and files of chats.

#include "base/error.h"
#include "base/text.h"
#include "data/chat/turns.h"
#include "data/squad/synthetic.h"
#include "data/table/table_reader.h"
#include "fuzz/targets.h"
#include "jinja/json.h"

namespace dstrain::fuzz {
namespace {

constexpr std::string_view kChatMl =
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}{{ m.tool_calls | tojson if m.tool_calls "
    "}}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}";
constexpr std::string_view kChat =
    R"({"messages": [{"role": "user", "content": " Caf\u00e9? "}, {"role": "assistant", "content": "", )"
    R"("tool_calls": [{"name": "f", "arguments": {"a": [1.5, null, "x"]}}]}, {"role": "tool", "content": "7"}, )"
    R"({"role": "assistant", "content": "Yes"}], "tools": [{"name": "f"}]})";

void run_jinja(std::string_view input) {
  static const jinja::Entries kVariables = jinja::from_json(kChat)->dict()->entries;
  const jinja::Text text =
      jinja::Template(decode_text(std::string(input), "input"), "input").render(kVariables, {});
  DS_ASSERT(text.marks().size() == text.size());
  TextDecoder decoder;
  std::string decoded;
  decoder.decode(text.bytes(), /*is_last=*/true, decoded, [](unsigned char /*byte*/) { DS_ASSERT(false); });
}

std::vector<std::string> jinja_seeds() {
  return {
      "{%- set ns = namespace(n=0, all=[]) -%}\n  {% for m in messages[::-1] if m.role != 'tool' %}\r\n"
      "{% set ns.n = ns.n + loop.index0 * 2 ** 3 // 5 % -7 %}{% set ns.all = ns.all + [(m.content[1:-1], "
      "ns.n)] %}"
      "{% if loop.last %}{% break %}{% elif m is mapping %}{% continue %}{% endif %}{% else %}none{% endfor "
      "+%}"
      "{{ ns.all }}{#- comment -#}",
      "{% macro f(x, depth=2) %}{{ f(x ~ '\\u00e9\\n', depth - 1) if depth else x | upper }}{% endmacro %}"
      "{% generation %}{{ f('a') }}{% endgeneration %}{% set t %}{{ strftime_now('%d %b') }}{% endset %}{{ t "
      "* 2 }}",
      "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='content') | map('trim') | join(', "
      "') }}"
      "{{ dict(tools[0], **{'k': 1e3}) | dictsort | tojson(indent=2) }}{{ range(1, 9, 3) | sort | unique | "
      "list }}"
      "{{ 'a b'.split()[0].replace('', '-').strip('-') }}{{ '1.5' | int < 2 <= '2' | float }}{{ '<' + 'b' | "
      "safe }}"};
}

/// A file of chats, and then a template.
void run_chats(std::string_view input) {
  static const tokenizer::Tokenizer kTokenizer = data::byte_tokenizer();
  constexpr std::size_t kLength = 64;
  const std::vector<std::string_view> parts = parts_of(input, 2);
  const data::ChatTemplate chat_template(
      kTokenizer, {.date = std::chrono::year(2025) / 1 / 1},
      parts[1].empty() ? kChatMl : decode_text(std::string(parts[1]), "input"));
  data::TableReader reader(as_file(parts[0], "chats.jsonl"), {});
  while (const std::optional<data::Row> row = reader.next()) {
    const data::TokenizedChat chat =
        data::tokenize_chat(data::chat_of(row->as_dict(), {}), chat_template, kTokenizer, kLength);
    DS_ASSERT(chat.ids.size() == chat.has_loss.size() && chat.ids.size() <= kLength);
  }
  std::ignore = data::end_of_turn(chat_template, kTokenizer);
}

std::vector<std::string> chats_seeds() {
  return {
      joined({kChat, kChatMl}),
      joined({kChat, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"}),
      R"([{"system": "s", "conversations": [{"from": "human", "value": [{"text": "a"}]}, {"from": "gpt", "value": 1}]}])",
      "{\"Prompt\": \"\\ud83d\", \"completion\": \"}\", \"score\": NaN}\r\n"};
}

}  // namespace

std::vector<Target> chat_targets() {
  return {{"jinja", run_jinja, jinja_seeds}, {"chats", run_chats, chats_seeds}};
}

}  // namespace dstrain::fuzz
