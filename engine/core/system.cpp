#include "core/system.h"

#include <brigade/error.h>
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

void write_file(const std::string& path, const std::string& text) {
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
