#include "tasks/columns.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace dstrain::tasks {

void declare_columns(config::KeyTable& keys, std::string_view names) {
  using Content = std::pair<std::string_view, std::string_view>;
  constexpr Content kContents[] = {{"text", "the text"},
                                   {"text_pair", "the second text of a pair"},
                                   {"label", "the class"},
                                   {"tokens", "a sentence's words"},
                                   {"tags", "the tags of those words"},
                                   {"messages", "a chat's messages"},
                                   {"prompt", "one user turn"},
                                   {"completion", "the assistant's answer to that"},
                                   {"question", "the question"},
                                   {"context", "the text that holds the answer"},
                                   {"answers", "the answers"}};
  keys.section("data.columns");
  for (const std::string& name : config::split_words(names)) {
    const auto* content = std::ranges::find(kContents, name, &Content::first);
    DS_ASSERT(content != std::end(kContents));
    const data::Column usual{name};
    keys.experiment(
        name, config::rules::text(), "",
        fmt::format("The column with {}; else {}", content->second, fmt::join(usual.names(), ", ")));
  }
  keys.section("data");
}

data::Column read_column(config::Values& values, std::string_view key) {
  return {std::string(key), values.take(fmt::format("data.columns.{}", key)).text};
}

}  // namespace dstrain::tasks
