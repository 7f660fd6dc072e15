#include "trace/status_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <mutex>
#include <tuple>

#include "core/system.h"
#include "core/text.h"
#include "core/thread.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;
using Notes = std::vector<std::string>;

// The file is sparse, so only what is written takes memory.
constexpr std::size_t most_cell_bytes = 1 << 20;
constexpr std::size_t least_cell_bytes = 4 << 10;

// It comes before each note, and shows whether that was read while it was being written.
struct Seal {
  std::uint64_t size = 0;
  std::uint64_t digest = 0;
};

std::string file_name(const std::string& token) { return "brigade-watch-" + token; }

class JobStatusStore final : public StatusStore {
 public:
  JobStatusStore(std::shared_ptr<Store> store, const std::string& token)
      : store_(std::move(store)), prefix_(cat("brigade/watch/", token, "/")) {}

  void post(int cell, const std::string& note) override {
    reach(1, [store = store_, key = cat(prefix_, cell), note] {
      store->set(key, note);
      return Notes{};
    });
  }

  std::optional<Notes> read(std::span<const int> cells) override {
    return reach(cells.size(), [store = store_, prefix = prefix_,
                                cells = std::vector(cells.begin(), cells.end())] {
      Notes notes;
      for (const int cell : cells) notes.push_back(store->get(cat(prefix, cell)).value_or(""));
      return notes;
    });
  }

 private:
  // A store that is slow may recover. One that has failed has lost its connection for good.
  std::optional<Notes> reach(std::size_t requests, std::function<Notes()> call) {
    const std::lock_guard lock(mutex_);
    if (broken_ || (late_call_.valid() && !is_ready(late_call_))) return std::nullopt;
    try {
      if (late_call_.valid()) late_call_.get();
      late_call_ = run_with_timeout(std::move(call), 3s + static_cast<int>(requests) * 5ms);
      if (is_ready(late_call_)) return late_call_.get();
    } catch (const std::exception&) {
      broken_ = true;
    }
    return std::nullopt;
  }

  std::shared_ptr<Store> store_;
  std::string prefix_;
  std::mutex mutex_;
  std::future<Notes> late_call_;  // valid while a late call is out
  bool broken_ = false;
};

}  // namespace

std::unique_ptr<HostStatusStore> HostStatusStore::create(const std::string& token, int cells) {
  const std::size_t cell_bytes = std::min(most_cell_bytes, file_size_limit() / cells);
  if (cell_bytes < least_cell_bytes) return nullptr;
  const int descriptor = memfd_create(file_name(token).c_str(), MFD_CLOEXEC);
  if (descriptor < 0) return nullptr;
  fchmod(descriptor, S_IRUSR | S_IWUSR);
  auto statuses = std::make_unique<HostStatusStore>(descriptor, cell_bytes);
  if (ftruncate(descriptor, static_cast<off_t>(cell_bytes * cells)) != 0) return nullptr;
  return statuses;
}

// The name is checked first, so no other file is ever opened.
std::unique_ptr<HostStatusStore> HostStatusStore::open(const std::string& token,
                                                       const std::string& address, int cells) {
  std::array<char, 256> target{};
  if (readlink(address.c_str(), target.data(), target.size() - 1) < 0 ||
      !std::string_view(target.data()).starts_with("/memfd:" + file_name(token))) {
    return nullptr;
  }
  const int descriptor = ::open(address.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  const auto bytes = static_cast<std::size_t>(lseek(descriptor, 0, SEEK_END));
  auto statuses = std::make_unique<HostStatusStore>(descriptor, bytes / cells);
  if (bytes > file_size_limit()) return nullptr;
  return statuses;
}

std::vector<std::unique_ptr<HostStatusStore>> HostStatusStore::of_process(int pid) {
  std::vector<std::unique_ptr<HostStatusStore>> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(cat("/proc/", pid, "/fd"), error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    if (auto statuses = open("", entry->path(), 1)) found.push_back(std::move(statuses));
  }
  return found;
}

HostStatusStore::~HostStatusStore() { close(descriptor_); }

std::string HostStatusStore::address() const {
  return cat("/proc/", getpid(), "/fd/", descriptor_);
}

void HostStatusStore::post(int cell, const std::string& note) {
  const Seal seal{note.size(), digest(note)};
  const auto sealed = std::string(reinterpret_cast<const char*>(&seal), sizeof seal) + note;
  const std::size_t start = cell * cell_bytes_;
  if (sealed.size() > cell_bytes_ || start + sealed.size() > file_size_limit()) return;
  std::ignore = pwrite(descriptor_, sealed.data(), sealed.size(), static_cast<off_t>(start));
}

std::optional<Notes> HostStatusStore::read(std::span<const int> cells) {
  Notes notes;
  for (const int cell : cells) notes.push_back(note_at(cell));
  return notes;
}

std::string HostStatusStore::note_at(int cell) const {
  const auto start = static_cast<off_t>(cell * cell_bytes_);
  for (int tries = 0; tries < 3; ++tries) {
    Seal seal;
    if (pread(descriptor_, &seal, sizeof seal, start) != sizeof seal || seal.size == 0) break;
    std::string note(std::min<std::uint64_t>(seal.size, cell_bytes_), '\0');
    std::ignore = pread(descriptor_, note.data(), note.size(), start + off_t{sizeof seal});
    if (digest(note) == seal.digest) return note;
  }
  return {};
}

std::unique_ptr<StatusStore> job_status_store(std::shared_ptr<Store> store,
                                              const std::string& token) {
  return std::make_unique<JobStatusStore>(std::move(store), token);
}

}  // namespace brigade::trace
