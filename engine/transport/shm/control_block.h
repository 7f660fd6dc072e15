// What one rank shows its peers. pipeline.h explains the protocol.
//
// Threads of every rank on the host use it at once, with no lock.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "core/wait.h"
#include "transport/header.h"

namespace brigade::shm {

// A flag that threads of any process can sleep on.
class Futex {
 public:
  // Says that a thread is about to sleep. It must then look once more for what it wants.
  void prepare() { sleeping_.store(1); }
  void sleep(Clock::duration limit);
  // Free of system calls unless a thread has prepared.
  void wake();

 private:
  std::atomic<std::uint32_t> sleeping_;
};

enum class PeerStatus : std::uint32_t { opening, present, mismatched, failed, left, dead };

// It lives in zeroed shared memory, and is never constructed.
struct ControlBlock {
  static constexpr std::size_t header_ring = 256;
  static constexpr std::size_t stage_ring = 8;

  alignas(64) std::atomic<std::uint64_t> published;
  std::atomic<std::uint64_t> combined;
  std::atomic<std::uint64_t> collected;

  alignas(64) Futex progress;  // woken when any rank moves a counter
  alignas(64) Futex helper;
  std::atomic<bool> helper_wanted;

  struct alignas(64) HeaderLine {
    Header header;
  };
  std::array<HeaderLine, header_ring> headers;

  Header& header(std::uint64_t sequence) { return headers[sequence % header_ring].header; }
  void call_helper() {
    helper_wanted.store(true);
    helper.wake();
  }

  // The owner's helper thread calls these as it starts and ends. In between it holds a robust
  // mutex, which the kernel marks if the process dies. Unlike a pid or a socket, that works across
  // namespaces and is not kept alive by forked children.
  void arrive();
  void depart();
  // The owner gives up, and tells its peers why.
  void fail(PeerStatus status, const std::string& reason);

  PeerStatus status();
  std::string reason() const { return reason_.data(); }

 private:
  std::atomic<PeerStatus> status_;
  pthread_mutex_t lifeline_;
  std::array<char, 2048> reason_;
};

}  // namespace brigade::shm
