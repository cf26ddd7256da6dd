#pragma once

#include <string>

#include "config/catalog.h"

/// The table of keys, for editors and for readers. Both texts end in a newline.
namespace dstrain::config {

/// A JSON Schema (draft 7). It takes every spelling that dstrain takes, and knows no rule between keys.
std::string json_schema(const Catalog& catalog);

/// The page docs/config-reference.md.
std::string reference_page(const Catalog& catalog);

}  // namespace dstrain::config
