// Shared memory that has no name, so nothing outlives the job and no other user can open it.
//
// Any thread may make or free these. A shortage of memory or of descriptors is an Error.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "transport/payload.h"

namespace brigade::shm {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_;
};

std::size_t round_up_to_pages(std::size_t bytes);

// One file, or several of equal size in a row, since `ulimit -f` limits files in memory too.
struct Segment {
  static constexpr std::size_t most_files = 250;  // that one message can carry

  explicit Segment(std::vector<Descriptor> files = {});
  // Like mmap for reading and writing: at `address` unless that is null, and MAP_FAILED on failure.
  void* map(void* address, int flags, ByteRange range) const noexcept;

  std::vector<Descriptor> files;
  std::size_t file_bytes = 0;  // the last may be shorter
};

// Zeroed memory, reserved now and by this thread: a shortage is an error here rather than a SIGBUS
// later, and the pages are local to this rank's NUMA node.
Segment create_segment(std::size_t bytes);

// A view of each rank's memory, by rank.
using Views = std::vector<std::shared_ptr<std::byte>>;

// A view for the engine's own use.
std::shared_ptr<std::byte> map_segment(const Segment& segment, std::size_t bytes);

// A view of whole pages that the user's tensors will point into. As the process forks, the view
// becomes private memory at the same addresses, so parent and child each keep the values of that
// moment. All children of one moment share one copy. The next reduction shares the pages again.
class UserView {
 public:
  UserView(std::shared_ptr<Segment> segment, ByteRange range);
  UserView(const UserView&) = delete;
  UserView& operator=(const UserView&) = delete;
  ~UserView();

  std::byte* data() const { return data_; }
  // Before an operation in which peers read and write the pages.
  void share_for(const EventPtr& operation);
  // Says that there will be no more such operations.
  void close();
  // Cuts the tie to the segment. The same addresses then hold a private copy of the `kept` ranges,
  // and only those take up memory.
  void detach(std::span<const ByteRange> kept);

 private:
  struct Registry;
  static Registry& registry();
  bool is_in_use() const noexcept;
  bool make_private() noexcept;

  std::shared_ptr<Segment> segment_;  // null once detached
  ByteRange range_;
  std::byte* data_;
  // Under the registry's lock.
  std::weak_ptr<Event> operation_;
  bool may_change_ = true;  // the segment, through another view or a peer
  bool private_ = false;
};

}  // namespace brigade::shm
