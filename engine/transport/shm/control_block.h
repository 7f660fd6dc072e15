// What a rank shows the other ranks of its host. pipeline.h explains the protocol.
//
// All of it lives in zeroed shared memory, and is never constructed. Threads of every rank use it
// at once, with no lock.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "core/wait.h"
#include "transport/header.h"

namespace brigade::shm {

// An event count that threads of any process can sleep on. Its lowest bit says that some thread has
// prepared, and each wake-up adds one. So a thread that prepares later hides no wake-up.
class Futex {
 public:
  // Says that a thread is about to sleep. The thread must then look once more for what it wants.
  std::uint32_t prepare() { return word_.fetch_or(1) | 1; }
  // Returns at once if there has been a wake() since the prepare() that gave `prepared`.
  void sleep(std::uint32_t prepared, Clock::duration limit);
  // Free of system calls unless a thread has prepared.
  void wake();

 private:
  std::atomic<std::uint32_t> word_;
};

enum class PeerStatus : std::uint32_t { opening, present, mismatched, failed, left, dead };

// Whether its owner still takes part, and if not, why.
class Presence {
 public:
  // A thread calls these as it starts and ends. In between it holds a robust mutex, which the
  // kernel marks if the process dies. Unlike a pid or a socket, that works across namespaces and is
  // not kept alive by forked children.
  void arrive();
  void depart();
  // The owner stops taking part. Only the first call counts.
  void end(PeerStatus status, const std::string& reason = {});

  PeerStatus status();
  std::string reason() const { return reason_.data(); }

 private:
  std::atomic<PeerStatus> status_;
  pthread_mutex_t lifeline_;
  std::array<char, 2048> reason_;
};

// A rank has one, for all its pipelines. Its peers use it to wake the rank's threads.
struct Doorbell {
  alignas(64) Futex progress;  // woken when any rank moves a counter
  alignas(64) Futex helper;
  std::atomic<bool> helper_wanted;
  Presence presence;  // of the helper thread, and so of the process
  std::uint64_t id;   // random

  void call_helper() {
    helper_wanted.store(true);
    helper.wake();
  }
};

// A rank has one in each pipeline.
struct ControlBlock {
  static constexpr std::size_t header_ring = 256;
  static constexpr std::size_t stage_ring = 8;

  alignas(64) std::atomic<std::uint64_t> published;
  std::atomic<std::uint64_t> combined;
  std::atomic<std::uint64_t> collected;

  struct alignas(64) HeaderLine {
    Header header;
  };
  std::array<HeaderLine, header_ring> headers;
  Presence presence;

  Header& header(std::uint64_t sequence) { return headers[sequence % header_ring].header; }
};

}  // namespace brigade::shm
