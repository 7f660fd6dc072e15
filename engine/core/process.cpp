#include "core/process.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <tuple>

#include "core/system.h"
#include "core/text.h"

namespace brigade {
namespace {

struct Status {
  char state = '?';
  std::string birth;
};

Status status_of(int pid) {
  errno = 0;
  std::ifstream file(cat("/proc/", pid, "/stat"));
  std::string line;
  if (!std::getline(file, line, '\0')) return {errno == ENOENT || errno == ESRCH ? 'X' : '?', {}};
  // The state follows the program's name, and the start time is the 19th field after it.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  Status status;
  fields >> status.state;
  for (int field = 0; field < 19; ++field) fields >> status.birth;
  return status;
}

}  // namespace

Process Process::self() {
  std::array<char, 64> pids{};
  std::ignore = readlink("/proc/self/ns/pid", pids.data(), pids.size() - 1);
  return {cat(std::hex, digest(cat(host_name(), boot_id(), pids.data(), getuid()))), host_name(),
          getpid(), status_of(getpid()).birth};
}

std::string Process::encode() const {
  return join_fields(std::array{space, host, std::to_string(pid), birth});
}

Process Process::decode(std::string_view text) {
  const auto fields = split_fields(text);
  return {fields.at(0), fields.at(1), std::stoi(fields.at(2)), fields.at(3)};
}

Process::State Process::look() const {
  if (birth.empty()) return State::running;  // it could not see itself in /proc
  const Status status = status_of(pid);
  if (status.state == '?') return State::running;
  if (status.state == 'X' || status.state == 'Z' || status.birth != birth) return State::gone;
  return status.state == 'T' || status.state == 't' ? State::stopped : State::running;
}

}  // namespace brigade
