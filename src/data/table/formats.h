#pragma once

#include <filesystem>

/// Tells a table's format by its name.
namespace dstrain::data {

/// Whether the name promises JSON, so that anything else is an error and not prose or CSV.
bool is_named_json(const std::filesystem::path& path);

/// Whether the extension is a table's. TableReader reads any other file too, by what it holds.
bool is_named_table(const std::filesystem::path& path);

/// By its name, or else by its first bytes. It does not throw.
bool is_parquet(const std::filesystem::path& path);

/// Throws InputError, with what to do, for an archive, a workbook or another binary table than Parquet.
void refuse_unread_table(const std::filesystem::path& path);

}  // namespace dstrain::data
