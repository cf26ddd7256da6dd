#pragma once

#include <string>
#include <utility>
#include <vector>

/// TCP for the watchdog. Nothing here blocks or throws: what fails gives a closed descriptor.
namespace dstrain::comm {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }

 private:
  int number_;
};

inline constexpr const char* kLoopback = "127.0.0.1";

/// Those by which other hosts might reach this one, IPv4 first.
std::vector<std::string> own_addresses();

Descriptor listen_on_loopback();
/// On any free port if `port` is 0 or taken.
Descriptor listen_everywhere(int port);
int port_of(const Descriptor& listener);
Descriptor accept_from(const Descriptor& listener);
Descriptor start_connecting(const std::string& address, int port);

/// Makes the kernel continue this process, should it be stopped, when the other end closes. Fewer than
/// `quiet_bytes` of unread data then wake neither the process nor `poll`.
void continue_when_closed(const Descriptor& socket, int quiet_bytes);

}  // namespace dstrain::comm
