#include "simulation/report.h"

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <mutex>
#include <set>

#include "simulation/settings.h"

namespace brigade::simulation {
namespace {

struct Reported {
  std::mutex mutex;
  std::set<std::string> seen;
  std::optional<std::string> kept;  // while a Reports lives
};

Reported& reported() {
  static auto* instance = new Reported;
  return *instance;
}

// Returns whether a Reports took it.
bool tell(const std::string& kind, const std::string& text) {
  auto& [mutex, seen, kept] = reported();
  const std::lock_guard lock(mutex);
  if (!seen.insert(text).second) return kept.has_value();
  const auto rank = variable("RANK") ? variable("RANK") : variable("OMPI_COMM_WORLD_RANK");
  const std::string where = rank ? "rank " + *rank : words("process ", getpid());
  const std::string line = words("simulated GPUs: ", kind, " in ", where, ": ", text, ".\n");
  if (kept) {
    *kept += line;
    return true;
  }
  std::fputs(line.c_str(), stderr);
  const auto file = variable("SIMULATION_REPORTS");
  if (!file) std::abort();
  std::ofstream(*file, std::ios::app) << line;
  return false;
}

}  // namespace

void report(const std::string& kind, const std::string& text) { tell(kind, text); }

void report_hang(const std::string& kind, const std::string& text) {
  if (!tell(kind, text)) _exit(1);
}

Reports::Reports() {
  const std::lock_guard lock(reported().mutex);
  reported().kept.emplace();
}

Reports::~Reports() {
  const std::lock_guard lock(reported().mutex);
  reported().kept.reset();
  reported().seen.clear();
}

std::string Reports::text() const {
  const std::lock_guard lock(reported().mutex);
  return *reported().kept;
}

}  // namespace brigade::simulation
