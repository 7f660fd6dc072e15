#include "transport/shm/segment.h"

#include <brigade/error.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <unordered_set>

#include "core/system.h"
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

std::byte* map_shared(const Segment& segment, ByteRange range) {
  void* data = segment.map(nullptr, MAP_SHARED, range);
  if (data == MAP_FAILED) fail("map", range.size, errno);
  return static_cast<std::byte*>(data);
}

// `whole` is the size of its segment.
Descriptor create_file(std::size_t bytes, std::size_t whole) {
  Descriptor file(memfd_create("brigade", MFD_CLOEXEC));
  if (file.get() < 0) fail("create", whole, errno);
  fchmod(file.get(), S_IRUSR | S_IWUSR);
  // A signal undoes the call that it interrupts, so each call is kept short.
  constexpr std::size_t stride = 2 << 20;
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t size = std::min(stride, bytes - done);
    const int error =
        posix_fallocate(file.get(), static_cast<off_t>(done), static_cast<off_t>(size));
    if (error == 0) done += size;
    if (error != 0 && error != EINTR) fail("reserve", whole, error);
  }
  return file;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::size_t round_up_to_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return std::max<std::size_t>((bytes + page - 1) / page, 1) * page;
}

Segment::Segment(std::vector<Descriptor> files) : files(std::move(files)) {
  struct stat first {};
  if (!this->files.empty()) fstat(this->files.front().get(), &first);
  file_bytes = first.st_size;
}

void* Segment::map(void* address, int flags, ByteRange range) const noexcept {
  const int fixed = address != nullptr ? MAP_FIXED : 0;
  if (files.size() == 1) {
    return mmap(address, range.size, read_write, flags | fixed, files.front().get(),
                static_cast<off_t>(range.offset));
  }
  void* whole = mmap(address, range.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | fixed, -1, 0);
  for (std::size_t done = 0; done < range.size && whole != MAP_FAILED;) {
    const std::size_t at = range.offset + done;
    const std::size_t size = std::min(range.size - done, file_bytes - at % file_bytes);
    if (mmap(static_cast<std::byte*>(whole) + done, size, read_write, flags | MAP_FIXED,
             files[at / file_bytes].get(), static_cast<off_t>(at % file_bytes)) == MAP_FAILED) {
      munmap(std::exchange(whole, MAP_FAILED), range.size);
    }
    done += size;
  }
  return whole;
}

Segment create_segment(std::size_t bytes) {
  // The kernel would try, and kill some process on the way.
  struct sysinfo machine {};
  sysinfo(&machine);
  if (bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    fail("reserve", bytes, ENOMEM);
  }

  const std::size_t page = round_up_to_pages(1);
  const std::size_t file_bytes =
      std::min(round_up_to_pages(bytes), file_size_limit() / page * page);
  if (file_bytes == 0 || file_bytes * Segment::most_files < bytes) {
    throw Error(cat("cannot reserve ", describe_bytes(bytes), " of shared memory, as `ulimit -f` ",
                    "allows files of only ", describe_bytes(file_size_limit()), ". Raise it to ",
                    describe_bytes(round_up_to_pages(bytes / Segment::most_files + 1)),
                    " or more"));
  }
  std::vector<Descriptor> files;
  for (std::size_t done = 0; files.empty() || done < bytes; done += file_bytes) {
    files.push_back(create_file(std::min(file_bytes, bytes - done), bytes));
  }
  return Segment(std::move(files));
}

std::shared_ptr<std::byte> map_segment(const Segment& segment, std::size_t bytes) {
  return {map_shared(segment, {0, bytes}), [bytes](std::byte* data) { munmap(data, bytes); }};
}

// The views that are still tied to a segment. Fork handlers take no argument, so this is global.
struct UserView::Registry {
  std::mutex mutex;
  std::unordered_set<UserView*> views;
};

UserView::Registry& UserView::registry() {
  static Registry* const instance = [] {  // never destroyed, as tensors may outlive static objects
    const auto before = [] {
      registry().mutex.lock();
      for (UserView* view : registry().views) {
        if (!view->is_in_use()) view->make_private();
      }
    };
    const auto in_child = [] {
      for (UserView* view : registry().views) {
        // Better a crash than corruption.
        if (!view->make_private()) munmap(view->data_, view->range_.size);
      }
      registry().views.clear();
      registry().mutex.unlock();
    };
    pthread_atfork(
        before, [] { registry().mutex.unlock(); }, in_child);
    return new Registry;
  }();
  return *instance;
}

UserView::UserView(std::shared_ptr<Segment> segment, ByteRange range)
    : segment_(std::move(segment)), range_(range), data_(map_shared(*segment_, range)) {
  const std::lock_guard lock(registry().mutex);
  registry().views.insert(this);
}

UserView::~UserView() {
  const std::lock_guard lock(registry().mutex);
  registry().views.erase(this);
  munmap(data_, range_.size);
}

bool UserView::is_in_use() const noexcept {
  try {
    const EventPtr operation = operation_.lock();
    return operation && !operation->done();
  } catch (const std::exception&) {
    return false;  // it has failed
  }
}

// Another thread may be writing gradients, and neither step can lose such a write. A private
// mapping still shows later changes of the segment, but only in pages that it has not written.
bool UserView::make_private() noexcept {
  if (private_) return true;
  if (segment_->map(data_, MAP_PRIVATE, range_) == MAP_FAILED) return false;
  const std::size_t page = round_up_to_pages(1);
  for (std::size_t offset = 0; may_change_ && offset < range_.size; offset += page) {
    // A compiler may turn the addition of zero into a mere load, but not so an exchange.
    std::atomic_ref first(*reinterpret_cast<unsigned char*>(data_ + offset));
    for (unsigned char value = first.load(); !first.compare_exchange_weak(value, value);) {
    }
  }
  return private_ = true;
}

void UserView::share_for(const EventPtr& operation) {
  const std::lock_guard lock(registry().mutex);
  if (private_) {
    std::byte* shared = map_shared(*segment_, range_);
    std::memcpy(shared, data_, range_.size);
    munmap(shared, range_.size);
    if (segment_->map(data_, MAP_SHARED, range_) == MAP_FAILED) fail("map", range_.size, errno);
    private_ = false;
  }
  operation_ = operation;
}

void UserView::close() {
  const std::lock_guard lock(registry().mutex);
  may_change_ = false;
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
