// Single files of a monitor's folder. A failure is a std::filesystem::filesystem_error.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <tuple>

#include "core/system.h"
#include "core/text.h"

namespace brigade::monitor {

namespace fs = std::filesystem;

[[noreturn]] inline void fail_on(const fs::path& path, int cause = errno) {
  throw fs::filesystem_error("", path, {cause, std::generic_category()});
}

// A broken link counts too.
inline bool is_there(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

// The first 4 KiB of a file, or nothing if it is no regular file.
inline std::string start_of(const fs::path& path) {
  std::string text(fs::is_regular_file(path) ? 4096 : 0, '\0');
  if (!text.empty()) text.resize(std::ifstream(path).read(text.data(), std::ssize(text)).gcount());
  return text;
}

// STEM-1, or STEM-2 if that is taken, and so on.
inline fs::path unused_path(const fs::path& stem, const char* extension = "") {
  for (int number = 1;; ++number) {
    if (fs::path path = cat(stem.string(), "-", number, extension); !is_there(path)) return path;
  }
}

// A file that is open for appending. It trusts neither its path nor its descriptor, since a script
// may replace the file or close the descriptor.
class File {
 public:
  explicit File(fs::path path)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) fail_on(path_);
    std::tie(id_, size_) = identity_and_size(descriptor_, "");
  }
  File(const File&) = delete;
  ~File() {
    if (identity_and_size(descriptor_, "").first == id_) ::close(descriptor_);
  }

  int descriptor() const { return descriptor_; }
  // Whether the path and the descriptor still lead to this file, at the size that it was left with.
  bool is_unchanged() const {
    return identity_and_size(descriptor_, "").first == id_ &&
           identity_and_size(AT_FDCWD, path_.c_str()) == std::pair(id_, size_);
  }

  // Adds all of the text, or none. A new file gets the header too, or is removed.
  void append(std::string_view header, std::string_view text) {
    const std::string all = std::string(size_ > 0 ? "" : header).append(text);
    int cause = size_ + all.size() > file_size_limit() ? EFBIG : 0;  // and not by SIGXFSZ
    for (std::string_view rest = all; cause == 0 && !rest.empty();) {
      const ssize_t written = write(descriptor_, rest.data(), rest.size());
      if (written >= 0) rest.remove_prefix(written);
      if (written < 0 && errno != EINTR) cause = errno;
    }
    if (cause != 0) {
      [[maybe_unused]] const int undone =
          size_ == 0 && !header.empty() ? unlink(path_.c_str()) : cut(size_);
      fail_on(path_, cause);
    }
    size_ += all.size();
  }
  int cut(std::size_t size) { return ftruncate(descriptor_, static_cast<off_t>(size_ = size)); }

 private:
  using Id = std::tuple<unsigned, unsigned, std::uint64_t>;  // the device and the inode
  // Unlike stat(), this does not make a network's file system write out what it has cached.
  static std::pair<Id, std::size_t> identity_and_size(int descriptor, const char* path) {
    struct statx found {};
    statx(descriptor, path, AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_SIZE, &found);
    return {{found.stx_dev_major, found.stx_dev_minor, found.stx_ino}, found.stx_size};
  }

  const fs::path path_;
  const int descriptor_;
  Id id_;
  std::size_t size_ = 0;
};

}  // namespace brigade::monitor
