#include "tasks/input_rows.h"

#include "base/error.h"

namespace dstrain::tasks {

std::string InputRow::text(const std::string& key) const {
  const auto field = fields.find(key);
  if (field == fields.end() || field->is_null()) return "";
  if (field->is_structured()) throw InputError("{}: its {} is not a text", place, key);
  return field->is_string() ? field->get<std::string>() : field->dump();
}

}  // namespace dstrain::tasks
