// Usage: dump_images < REQUESTS
//
// The Python tests' view of decoding and resizing. Each line is "FILE RULE SIDE CROP_PCT FILTER", with the
// numbers of data::Resize. It writes the stored square to FILE.planes, and prints a line: empty, or the
// error.

#include <iostream>
#include <string>
#include <vector>

#include "base/error.h"
#include "data/images/image_file.h"
#include "data/images/resize.h"

int main() {
  using dstrain::data::Resize;
  std::string file;
  Resize resize;
  for (int rule = 0, filter = 0; std::cin >> file >> rule >> resize.side >> resize.crop_pct >> filter;) {
    resize.rule = static_cast<Resize::Rule>(rule);
    resize.filter = static_cast<Resize::Filter>(filter);
    std::vector<std::uint8_t> planes(resize.stored_bytes());
    try {
      resize_image(dstrain::data::read_image(file), resize, planes);
      dstrain::write_file_atomically(file + ".planes", std::string(planes.begin(), planes.end()));
    } catch (const dstrain::InputError& error) {
      std::cout << error.what();
    }
    std::cout << '\n';
  }
}
