#include "transport/shm/segment.h"

#include <brigade/error.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <unordered_set>

#include "core/text.h"

namespace brigade::shm {
namespace {

constexpr int read_write = PROT_READ | PROT_WRITE;

[[noreturn]] void fail(const char* verb, std::size_t bytes, int error) {
  throw Error(cat("cannot ", verb, " ", describe_bytes(bytes),
                  " of shared memory: ", describe_errno(error)));
}

std::byte* map(int flags, int descriptor, ByteRange range) {
  void* data =
      mmap(nullptr, range.size, read_write, flags, descriptor, static_cast<off_t>(range.offset));
  if (data == MAP_FAILED) fail("map", range.size, errno);
  return static_cast<std::byte*>(data);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::size_t round_up_to_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return std::max<std::size_t>((bytes + page - 1) / page, 1) * page;
}

Descriptor create_segment(std::size_t bytes) {
  // The kernel would try, and kill some process on the way.
  struct sysinfo machine {};
  sysinfo(&machine);
  if (bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    fail("reserve", bytes, ENOMEM);
  }

  Descriptor segment(memfd_create("brigade", MFD_CLOEXEC));
  if (segment.get() < 0) fail("create", bytes, errno);
  fchmod(segment.get(), S_IRUSR | S_IWUSR);
  // A signal undoes the call that it interrupts, so each call is kept short.
  constexpr std::size_t stride = 2 << 20;
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t size = std::min(stride, bytes - done);
    const int error =
        posix_fallocate(segment.get(), static_cast<off_t>(done), static_cast<off_t>(size));
    if (error == 0) done += size;
    if (error != 0 && error != EINTR) fail("reserve", bytes, error);
  }
  return segment;
}

std::shared_ptr<std::byte> map_segment(const Descriptor& segment, std::size_t bytes) {
  return {map(MAP_SHARED, segment.get(), {0, bytes}),
          [bytes](std::byte* data) { munmap(data, bytes); }};
}

// The views that are still tied to a segment. Fork handlers take no argument, so this is global.
struct UserView::Registry {
  std::mutex mutex;
  std::unordered_set<UserView*> views;
};

UserView::Registry& UserView::registry() {
  static Registry* const instance = [] {  // never destroyed, as tensors may outlive static objects
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     for (const UserView* view : registry().views) {
                       if (mmap(view->data_, view->range_.size, read_write, MAP_PRIVATE | MAP_FIXED,
                                view->segment_->get(),
                                static_cast<off_t>(view->range_.offset)) == MAP_FAILED) {
                         munmap(view->data_, view->range_.size);  // better a crash than corruption
                       }
                     }
                     registry().views.clear();
                     registry().mutex.unlock();
                   });
    return new Registry;
  }();
  return *instance;
}

UserView::UserView(std::shared_ptr<Descriptor> segment, ByteRange range)
    : segment_(std::move(segment)), range_(range), data_(map(MAP_SHARED, segment_->get(), range)) {
  const std::lock_guard lock(registry().mutex);
  registry().views.insert(this);
}

UserView::~UserView() {
  const std::lock_guard lock(registry().mutex);
  registry().views.erase(this);
  munmap(data_, range_.size);
}

void UserView::detach(std::span<const ByteRange> kept) {
  std::byte* copy = map(MAP_PRIVATE | MAP_ANONYMOUS, -1, {0, range_.size});
  for (const auto& [offset, size] : kept) std::memcpy(copy + offset, data_ + offset, size);

  // mremap replaces the pages in one step, so another thread may read them meanwhile.
  const std::lock_guard lock(registry().mutex);
  if (mremap(copy, range_.size, range_.size, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED) {
    const int error = errno;
    munmap(copy, range_.size);
    fail("detach", range_.size, error);
  }
  registry().views.erase(this);
  segment_.reset();
}

}  // namespace brigade::shm
