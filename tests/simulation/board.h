// The shared memory in which the ranks of one NCCL communicator meet, as threads or as processes.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace brigade::simulation {

enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  reduce_scatter,
  all_to_all,
  send,
  receive
};

// What all ranks must pass alike to a collective.
struct Header {
  Kind kind{};
  int type = 0;
  int op = 0;
  int root = 0;           // or the peer
  std::size_t bytes = 0;  // of one rank's block

  bool operator==(const Header&) const = default;
};

// Written by one rank, and read by all. It starts as zeros.
struct Seat {
  // A collective moves in chunks, which a rank posts to its two trays in turn. It posts one only
  // after it has read all ranks' previous ones, so the tray that it overwrites has no reader left.
  static constexpr std::size_t tray_bytes = 1 << 20;
  std::atomic<std::uint64_t> posted;
  std::array<Header, 2> headers;
  alignas(64) std::array<std::array<char, tray_bytes>, 2> trays;

  std::size_t card;  // no two ranks may have the same
  std::atomic<int> splits;
  std::array<std::pair<int, int>, 2> colours_and_keys;

  // The collectives that must end before this rank can start the one with that number.
  std::atomic<bool> busy;  // guards the next two
  std::uint64_t held_up_number;
  std::array<char, 2000> held_up_by;
};

// Carries sends from one rank to another. A small one fits, and ends before it is received.
struct Pipe {
  std::atomic<std::size_t> written;
  std::atomic<std::size_t> read;
  std::array<char, 1 << 18> bytes;
};

class Board {
 public:
  struct Counters {
    std::atomic<int> joined;
    std::atomic<int> left;
    std::array<std::atomic<int>, 3> connected;  // how many ranks have come for each algorithm
  };

  // Throws a std::system_error if the memory cannot be had.
  Board(std::string id, int ranks);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board();

  // Once all ranks have it, or one gives up.
  void remove_name() const;

  Counters& counters() const { return *static_cast<Counters*>(memory_); }
  Seat& seat(int rank) const { return static_cast<Seat*>(memory_)[1 + rank]; }
  Pipe& pipe(int from, int to) const {
    return reinterpret_cast<Pipe*>(&seat(ranks))[from * ranks + to];
  }

  const std::string id;
  const int ranks;

 private:
  const std::string path_;
  const std::size_t bytes_;
  void* memory_ = nullptr;
};

}  // namespace brigade::simulation
