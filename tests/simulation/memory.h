// The GPUs' memory, and the check of every access to it. The machine's lock guards it.
//
// A device address is never mapped and never used twice, so the host crashes if it reads one. The
// bytes are elsewhere, where only queued work finds them, and start as NaN.
//
// Accesses are checked as they are queued, against the earlier ones to the same allocation. So a
// missing wait is found in whatever order the work then happens to run.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "simulation/clock.h"

namespace brigade::simulation {

constexpr int pinned = -1;  // in place of a GPU: host memory that GPUs can reach

// Who makes an access.
struct Actor {
  const char* name = "";  // of the kernel or the call
  int gpu = 0;
  int stream = 0;
  Tick tick{};
};

struct Allocation {
  struct Use {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool writes;
    Actor actor;
  };

  std::uintptr_t address = 0;
  std::size_t size = 0;
  int gpu = pinned;
  std::shared_ptr<std::byte> bytes{};
  bool read_only = false;   // a copy of another process's
  std::vector<Use> uses{};  // that later work may yet race with
  // The parts that have been freed: where each ends, and who freed it.
  std::map<std::uintptr_t, std::pair<std::uintptr_t, const char*>> freed{};
};

struct Access {
  std::shared_ptr<Allocation> allocation;  // null: the address is in none
  std::uintptr_t begin;
  std::uintptr_t end;
  bool writes;
};

class Memory {
 public:
  // Null if the addresses have run out.
  std::shared_ptr<Allocation> allocate(int gpu, std::size_t size);
  void pin(void* data, std::size_t size);
  // Ends an allocation. Work that is already queued keeps its bytes.
  void forget(const void* data, const char* by);
  std::shared_ptr<Allocation> find(const void* data) const;
  bool is_device_address(const void* data) const;

  // For an allocator that hands out parts of allocations, such as torch's. A null `by` says that
  // the part is in use again.
  void mark_freed(const void* data, std::size_t size, const char* by);

  // Reports an access to what is no allocation of that GPU's, and returns false then.
  bool check_address(const Access& access, const Actor& actor, bool any_gpu) const;
  void check_freed(const Access& access, const Actor& actor) const;
  // Reports earlier uses that conflict with the access and are not `before` it, and notes the
  // access. All that is `over` comes before all later work, and is forgotten.
  static void check_order(const Access& access, const Actor& actor, const VectorClock& before,
                          const VectorClock& over);

 private:
  void reserve_addresses();
  void explain_crash(std::uintptr_t address) const;
  std::string owner_of(std::uintptr_t address) const;

  std::uintptr_t arena_ = 0;
  std::size_t used_ = 0;
  std::map<std::uintptr_t, std::shared_ptr<Allocation>> allocations_;
  std::map<std::uintptr_t, const char*> forgotten_;  // who freed the allocation at each address
};

}  // namespace brigade::simulation
