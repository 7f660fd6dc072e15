#include "core/system.h"

#include <brigade/error.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <random>

#include "core/text.h"

namespace brigade {

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string boot_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::string random_token() {
  std::random_device random;
  return cat(std::hex, random(), random());
}

std::size_t file_size_limit() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  return limit.rlim_cur;
}

void write_file(const std::string& path, const std::string& text) {
  if (text.size() > file_size_limit()) {
    throw UsageError(cat("cannot write ", path, ": it takes ", describe_bytes(text.size()),
                         ", and `ulimit -f` allows ", describe_bytes(file_size_limit()), "."));
  }
  const std::string draft = cat(path, ".", std::random_device()());
  std::ofstream file(draft);
  file << text;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  std::remove(draft.c_str());
  throw UsageError(cat("cannot write ", path, ": ", describe_errno(cause), "."));
}

}  // namespace brigade
