// Where ranks leave notes for each other, apart from every transport.
#pragma once

#include <brigade/communicator.h>

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace brigade::trace {

// Numbered places for one note each. Thread-safe, and no call waits for more than a few seconds.
class Noticeboard {
 public:
  virtual ~Noticeboard() = default;
  virtual void post(int place, const std::string& note) = 0;
  // A place that has no note gives an empty one. Nothing at all means the board is out of reach.
  virtual std::optional<std::vector<std::string>> read(std::span<const int> places) = 0;
};

// Shared memory with no name, for the ranks of one host. It outlives the rank that made it.
class HostBoard final : public Noticeboard {
 public:
  // Both return null if the system refuses. open() takes the address of a board that still exists.
  static std::unique_ptr<HostBoard> create(const std::string& token, int places);
  static std::unique_ptr<HostBoard> open(const std::string& token, const std::string& address,
                                         int places);

  HostBoard(int descriptor, std::size_t place_bytes)
      : descriptor_(descriptor), place_bytes_(place_bytes) {}
  HostBoard(const HostBoard&) = delete;
  HostBoard& operator=(const HostBoard&) = delete;
  ~HostBoard() override;

  std::string address() const;
  void post(int place, const std::string& note) override;
  std::optional<std::vector<std::string>> read(std::span<const int> places) override;

 private:
  std::string note_at(int place) const;

  int descriptor_;
  std::size_t place_bytes_;
};

// The store must allow calls from any thread, one at a time.
std::unique_ptr<Noticeboard> store_board(std::shared_ptr<Store> store, const std::string& token);

}  // namespace brigade::trace
