#include "simulation/memory.h"

#include <execinfo.h>
#include <sys/mman.h>

#include <array>
#include <csignal>
#include <cstring>

#include "simulation/report.h"

namespace brigade::simulation {
namespace {

constexpr std::size_t arena_size = std::size_t{256} << 30;
constexpr std::size_t page = 4096;

std::uintptr_t number_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

std::string describe(const Actor& actor, bool writes) {
  return words(actor.name, " on stream ", actor.stream, " of GPU ", actor.gpu,
               writes ? " writes" : " reads");
}

// The entry with the greatest key that is not above `address`, or the end.
template <class Map>
auto at_or_below(Map& map, std::uintptr_t address) {
  const auto above = map.upper_bound(address);
  return above == map.begin() ? map.end() : std::prev(above);
}

// Not the signal's own si_addr, which is lost where Python's faulthandler raises it again.
std::uintptr_t fault_address(void* context) {
  const auto& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __x86_64__
  return registers.gregs[REG_CR2];
#else
  return registers.fault_address;
#endif
}

}  // namespace

void Memory::reserve_addresses() {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* reserved = mmap(nullptr, arena_size, PROT_NONE, flags, -1, 0);
  if (reserved == MAP_FAILED) return;
  arena_ = number_of(reserved);

  static const Memory* const self = this;
  static struct sigaction previous;
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int signal, siginfo_t* info, void* context) {
    sigaction(signal, &previous, nullptr);
    self->explain_crash(fault_address(context));
    if (info->si_code <= 0) raise(signal);  // a real fault comes again by itself
  };
  sigaction(SIGSEGV, &action, &previous);
}

void Memory::explain_crash(std::uintptr_t address) const {
  if (address - arena_ >= arena_size) return;
  std::array<void*, 16> frames{};
  backtrace_symbols_fd(frames.data(), backtrace(frames.data(), frames.size()), 2);
  report("host access", "the host, in the stack above, reads or writes " + owner_of(address));
}

std::string Memory::owner_of(std::uintptr_t address) const {
  if (const auto allocation = find(reinterpret_cast<void*>(address))) {
    const auto holds = [&](auto& use) { return use.begin <= address && address < use.end; };
    const auto& uses = allocation->uses;
    const auto last = std::find_if(uses.rbegin(), uses.rend(), holds);
    return words("memory of GPU ", allocation->gpu, last == uses.rend() ? "" : " that ",
                 last == uses.rend() ? "" : describe(last->actor, last->writes));
  }
  if (address - arena_ >= used_) return "host memory that is not pinned";
  const auto freed = at_or_below(forgotten_, address);
  const auto live = at_or_below(allocations_, address);
  if (freed != forgotten_.end() && (live == allocations_.end() || live->first < freed->first)) {
    return words("memory that ", freed->second, " has freed");
  }
  return "memory beyond its allocation";
}

std::shared_ptr<Allocation> Memory::allocate(int gpu, std::size_t size) {
  if (gpu != pinned && arena_ == 0) reserve_addresses();
  if (gpu != pinned && (arena_ == 0 || size + 2 * page > arena_size - used_)) return nullptr;
  // An allocation of its own for each, so that AddressSanitizer sees a kernel overrun it.
  constexpr std::align_val_t alignment{512};
  auto* bytes = static_cast<std::byte*>(operator new(size, alignment, std::nothrow));
  if (bytes == nullptr) return nullptr;
  std::memset(bytes, 0xff, size);
  const std::uintptr_t address = gpu == pinned ? number_of(bytes) : arena_ + used_;
  if (gpu != pinned) used_ += (size / page + 2) * page;
  const auto free = [](std::byte* data) { operator delete(data, alignment); };
  return allocations_[address] =
             std::make_shared<Allocation>(Allocation{address, size, gpu, {bytes, free}});
}

void Memory::pin(void* data, std::size_t size) {
  allocations_[number_of(data)] = std::make_shared<Allocation>(
      Allocation{number_of(data), size, pinned, {static_cast<std::byte*>(data), [](void*) {}}});
}

void Memory::forget(const void* data, const char* by) {
  allocations_.erase(number_of(data));
  if (is_device_address(data)) forgotten_[number_of(data)] = by;
}

std::shared_ptr<Allocation> Memory::find(const void* data) const {
  const auto found = at_or_below(allocations_, number_of(data));
  const bool within =
      found != allocations_.end() &&
      number_of(data) - found->first < std::max<std::size_t>(found->second->size, 1);
  return within ? found->second : nullptr;
}

bool Memory::is_device_address(const void* data) const { return number_of(data) - arena_ < used_; }

void Memory::mark_freed(const void* data, std::size_t size, const char* by) {
  const auto allocation = find(data);
  if (!allocation) return;
  auto& freed = allocation->freed;
  const std::uintptr_t begin = number_of(data);
  const std::uintptr_t end = begin + size;
  if (const auto last = at_or_below(freed, end - 1); last != freed.end()) {
    if (last->second.first > end) freed[end] = last->second;
  }
  freed.erase(freed.lower_bound(begin), freed.lower_bound(end));
  if (const auto first = at_or_below(freed, begin); first != freed.end()) {
    first->second.first = std::min(first->second.first, begin);
  }
  if (by != nullptr) freed[begin] = {end, by};
}

bool Memory::check_address(const Access& access, const Actor& actor, bool any_gpu) const {
  const Allocation* allocation = access.allocation.get();
  std::string what;
  if (allocation == nullptr) {
    what = owner_of(access.begin);
  } else if (access.end > allocation->address + allocation->size) {
    what = "memory beyond its allocation";
  } else if (allocation->gpu != pinned && allocation->gpu != actor.gpu && !any_gpu) {
    what = words("memory of GPU ", allocation->gpu);
  } else if (allocation->read_only && access.writes) {
    what = "memory of another process, which is not simulated";
  } else {
    return true;
  }
  report("bad address", describe(actor, access.writes) + " " + what);
  return false;
}

void Memory::check_freed(const Access& access, const Actor& actor) const {
  const auto& freed = access.allocation->freed;
  const auto last = at_or_below(freed, access.end - 1);
  if (last == freed.end() || last->second.first <= access.begin) return;
  report("bad address",
         words(describe(actor, access.writes), " memory that ", last->second.second, " has freed"));
}

void Memory::check_order(const Access& access, const Actor& actor, const VectorClock& before,
                         const VectorClock& over) {
  std::erase_if(access.allocation->uses, [&](const Allocation::Use& use) {
    if (use.end <= access.begin || access.end <= use.begin) return over.covers(use.actor.tick);
    if (before.covers(use.actor.tick)) {
      // Whatever would race with such a use races with the new one too.
      return access.begin <= use.begin && use.end <= access.end && (access.writes || !use.writes);
    }
    if (access.writes || use.writes) {
      report("race", words(describe(actor, access.writes), " what ",
                           describe(use.actor, use.writes), ", and no wait orders the two"));
    }
    return false;
  });
  access.allocation->uses.push_back({access.begin, access.end, access.writes, actor});
}

}  // namespace brigade::simulation
