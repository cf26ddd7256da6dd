#include "data/images/cifar.h"

#include <zlib.h>

#include <algorithm>
#include <cmath>

#include "data/fixture.h"
#include "support/support.h"

namespace dstrain::test {
namespace {

using data::Images;
using data::Split;
using Labels = std::vector<std::uint8_t>;

/// A record for each label, whose pixels all have 100 more than it.
std::string records(const Labels& labels) {
  std::string bytes;
  for (const std::uint8_t label : labels) {
    bytes += static_cast<char>(label) + std::string(Images::kBytes, static_cast<char>(100 + label));
  }
  return bytes;
}

void write_gzip(const fs::path& path, std::string_view bytes) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, bytes.data(), bytes.size());
  REQUIRE(gzclose(file) == Z_OK);
}

Images read(const std::vector<std::string>& sources, Split split = Split::kTrain,
            std::optional<std::int64_t> most = {}) {
  return data::read_cifar(files_of(sources, data::kCifarFormat, split), split, most);
}

std::string error_of(const fs::path& source, Split split = Split::kTrain) {
  return input_error_of([&] { read({source}, split); });
}

TEST_CASE("a CIFAR folder, its parent, and a list of files give the same images") {
  const ScratchFolder scratch;
  const fs::path first = scratch.write("cifar-10-batches-bin/data_batch_1.bin", records({3, 9}));
  const fs::path folder = first.parent_path();
  write_gzip(folder / "data_batch_1.bin.gz", records({3, 9}));  // A copy, which must not count twice.
  write_gzip(folder / "data_batch_2.bin.gz", records({0}));
  scratch.write(folder / "test_batch.bin", records({7}));
  scratch.write(folder / "batches.meta.txt", "airplane\n");

  const Images images = read({folder});
  CHECK(images.labels == Labels{3, 9, 0});
  REQUIRE(images.pixels.size() == 3 * Images::kBytes);
  CHECK(std::count(&images.pixels[Images::kBytes], &images.pixels[2UL * Images::kBytes], 109) == 3072);
  CHECK(images.name_of(1) == "data_batch_1.bin record 2");
  CHECK(images.name_of(2) == "data_batch_2.bin.gz record 1");
  CHECK(read({scratch.path()}).fingerprint() == images.fingerprint());
  CHECK(read({first, folder / "data_batch_2.bin.gz"}).fingerprint() == images.fingerprint());
  CHECK(read({first}).fingerprint() != images.fingerprint());
  CHECK(read({folder}, Split::kEval).labels == Labels{7});
  CHECK(read({folder}, Split::kTrain, 1).labels == Labels{3});
}

TEST_CASE("a damaged CIFAR file is refused with the place of the damage") {
  const ScratchFolder scratch;
  const auto error_for = [&](std::string_view bytes) { return error_of(scratch.write("batch.bin", bytes)); };
  CHECK_CONTAINS(error_for(""), "batch.bin is empty");
  CHECK_CONTAINS(error_for(records({1, 2, 3}).substr(0, 7000)),
                 "batch.bin is truncated: its 7,000 bytes end 854 bytes into record 3");
  CHECK_CONTAINS(error_for(records({1, 10, 3})), "batch.bin: record 2 (at byte 3073) has the label 10");
  CHECK_CONTAINS(error_for(records({255})), "has the label 255");
  CHECK_CONTAINS(error_for("<html>Not found</html>"), "batch.bin is not a CIFAR-10 file");
}

TEST_CASE("CIFAR-100 gives its fine labels, and their names if they lie beside it") {
  const ScratchFolder scratch;
  const std::string two = "\x13" + records({99}) + "\x04" + records({0});
  const fs::path train = scratch.write("cifar-100-binary/train.bin", two);
  scratch.write("cifar-100-binary/test.bin", "\x01" + records({42}));
  const Images images = read({scratch.path()});
  CHECK(images.labels == Labels{99, 0});
  CHECK(std::ranges::count(images.pixels, 199) == Images::kBytes);
  CHECK(images.class_names.at(99) == "99");
  CHECK(read({scratch.path()}, Split::kEval).labels == Labels{42});

  std::string names;
  for (int label = 0; label < 100; ++label) names += fmt::format("kind {}\r\n", label);
  scratch.write("cifar-100-binary/fine_label_names.txt", names + "\r\n");
  CHECK(read({train}).class_names.at(99) == "kind 99");
  CHECK_CONTAINS(error_of(scratch.write("cut/train.bin", two.substr(0, 4000))),
                 "train.bin is truncated: its 4,000 bytes end 926 bytes into record 2");

  const fs::path ten = scratch.write("cifar-10-batches-bin/data_batch_1.bin", records({3}));
  CHECK(read({scratch.path()}).labels == Labels{3});
  CHECK_CONTAINS(input_error_of([&] { read({ten, train}); }), "train.bin is CIFAR-100");
}

TEST_CASE("CIFAR's other editions are named for what they are") {
  const ScratchFolder scratch;
  const fs::path pickle = scratch.write("a/cifar-10-batches-py/data_batch_1", "\x80\x02}q\x01(U\x04labelsu.");
  const fs::path archive = scratch.write("c/cifar-10-binary.tar.gz", std::string(257, 'x') + "ustar  ");
  for (const fs::path& source : {pickle, pickle.parent_path(), scratch.path() / "a"}) {
    CHECK_CONTAINS(error_of(source), "Python edition");
  }
  CHECK_CONTAINS(error_of(scratch.write("cat.JPG", "\xFF\xD8")), "is one image");
  CHECK_CONTAINS(error_of(scratch.write("train.parquet", "PAR1\x15 and so on")), "is a Parquet file");
  for (const fs::path& source : {archive, archive.parent_path()}) CHECK_CONTAINS(error_of(source), "tar xf");
}

TEST_CASE("missing CIFAR data names the key and the command that fetches it") {
  const ScratchFolder scratch;
  CHECK_CONTAINS(error_of(scratch.path() / "absent"), "data.train");
  CHECK_CONTAINS(error_of(scratch.path() / "absent"), "scripts/download cifar10");
  scratch.write("data_batch_1.bin", records({1}));
  CHECK_CONTAINS(error_of(scratch.path(), Split::kEval), "data.eval");
  CHECK_CONTAINS(error_of(scratch.path(), Split::kEval), "has no test_batch.bin");
}

TEST_CASE("real CIFAR-10 has balanced classes and the published colours" * doctest::skip(!real_data())) {
  const Images images = read({real_data().value_or("") / "cifar10"});
  for (int label = 0; label < 10; ++label) {
    CHECK(std::ranges::count(images.labels, label) == images.size() / 10);
  }
  constexpr int kPlane = Images::kBytes / 3;
  double sums[3] = {};
  for (std::size_t i = 0; i < images.pixels.size(); ++i) sums[i / kPlane % 3] += images.pixels[i];
  const double white = 255.0 * kPlane * static_cast<double>(images.size());
  CHECK(std::abs(sums[0] / white - 0.4914) < 0.005);
  CHECK(std::abs(sums[2] / white - 0.4465) < 0.005);
}

}  // namespace
}  // namespace dstrain::test
