#include "data/cache/split_cache.h"

#include <utility>

#include "base/hash.h"
#include "data/cache/file_notes.h"
#include "data/table/formats.h"

namespace dstrain::data {

SplitCache::SplitCache(const CacheInputs& inputs, const config::Data& options, const CacheRequest& request,
                       const WriteTables& write) {
  if (inputs.files.empty()) {
    file_ = std::make_shared<const CacheFile>(temporary_cache(write));
    return;
  }
  std::string settings = inputs.settings;
  for (const DataFile& file : inputs.files) {
    refuse_unread_table(file.path);  // Before all of an archive is hashed.
    settings += is_named_table(file.path) ? extension_of(file.path) : ".";
  }
  const FileNotes notes(options.cache_dir, request.use);
  const auto hash_content = [&] { return notes.hash_of(inputs.files, inputs.max_bytes, inputs.split); };
  const std::uint64_t content = hash_content();
  const auto write_unless_changed = [&](CacheWriter& writer) {
    write(writer);
    if (hash_content() != content)
      throw InputError("{} changed while it was being read; run again once it is complete",
                       key_of(inputs.split));
  };
  status_ = open_cache(inputs.kind, hash_text(settings, content), options, request, write_unless_changed,
                       [&](CacheFile file) {
                         notes.verify_once(file);
                         file_ = std::make_shared<const CacheFile>(std::move(file));
                       });
  if (!file_) file_ = std::make_shared<const CacheFile>(temporary_cache(write_unless_changed));
}

}  // namespace dstrain::data
