// Every environment variable that brigade reads is read here.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace brigade {

enum class TransportChoice : std::uint8_t { automatic, shm, mpi, gloo, hierarchical };
enum class LogLevel : std::uint8_t { debug, info, warning, error, off };

struct Environment {
  // BRIGADE_TRANSPORT: what carries host tensors.
  TransportChoice transport = TransportChoice::automatic;
  // BRIGADE_THREADS: how many threads reduce beside the caller. Unset: one for each spare core.
  std::optional<int> threads;
  // BRIGADE_MPI_THREADS: "multiple" or "serialized", for when brigade starts MPI.
  bool mpi_serialized = false;
  // BRIGADE_TIMEOUT, in seconds.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // BRIGADE_LOG: a level, such as "debug", for rank 0, or "debug:all" for every rank.
  std::optional<LogLevel> log_level;
  bool log_all_ranks = false;
  // BRIGADE_LOG_FILE: the log is appended here as well.
  std::string log_file;
  // BRIGADE_TRACE_DIR: where dumps go. If the variable is set, dumps are written at exit too.
  std::string trace_folder = "brigade-trace";  // empty: nowhere
  bool trace_at_exit = false;
  // BRIGADE_* names that are set and mean nothing.
  std::vector<std::string> unknown;

  // A bad value is a UsageError that lists the good ones.
  static Environment read();
};

const char* name_of(TransportChoice choice);
const char* name_of(LogLevel level);

// The value of any variable, such as a launcher's. An empty variable counts as unset.
std::optional<std::string> environment_variable(const char* name);

// A variable's value as a number. If it is no number of that type, or is out of range,
// this throws a UsageError that asks for what is `expected`, such as "a number of threads".
template <class Number>
Number parse_variable(const char* name, const std::string& value, Number least, Number most,
                      const char* expected);

}  // namespace brigade
