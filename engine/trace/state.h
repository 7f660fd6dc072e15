// What a rank tells of itself: to its peers during a hang, and in its dump. These plain structs
// are the dump's schema, for C++ and for `brigade trace` (see dump_schema()).
//
// The names of their fields are the dump's keys, and so cannot change. In those names a `lane` is
// an OpLog, a `circle` a DiagnosisGroup, an `inquiry` a status request, and `last_words` the exit
// error.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace brigade::trace {

// Nanoseconds since 1970 by the rank's own clock. Zero means never.
using Time = std::int64_t;
Time wall_time();

// Global ranks as runs of {first, count, stride}, so that a state does not grow with the job.
using Runs = std::vector<std::array<int, 3>>;
Runs runs_of(std::span<const int> ranks);
std::vector<int> ranks_in(const Runs& runs);
// Any ranks as a text, which is short if the ranks are evenly spaced.
std::string encode_runs(std::span<const int> ranks);
std::vector<int> decode_runs(const std::string& text);

enum class Outcome : std::uint8_t { pending, completed, aborted };

// One task: an operation, such as a collective or a send, as one rank saw it.
struct OpRecord {
  int lane = 0;  // the id of its OpLogState
  std::uint64_t sequence = 0;
  std::string operation{};
  std::uint64_t count = 0;  // of elements; of bytes if there is no detail
  std::string detail{};     // the type, and whatever else the ranks must agree on
  std::int64_t bucket = -1;
  std::int64_t step = 0;  // of the latest round to have opened, from 1
  Time queued = 0;
  Time started = 0;  // when this rank began its part
  Time ended = 0;
  Outcome outcome = Outcome::pending;
};

// Ends the detail of a task whose size need not be the same on every rank.
constexpr std::string_view uneven = ", uneven";

// "allreduce #12 (1024 x fp32, sum)".
std::string describe_call(std::string_view operation, std::uint64_t sequence, std::uint64_t count,
                          std::string_view detail);

// One ordered conversation. Its members know it by the same key, and number its tasks alike.
struct OpLogState {
  int id = 0;  // within this rank
  std::string key{};
  std::string group{};
  std::string carrier{};  // "shm", "mpi", ...
  Runs ranks{};
  bool pair = false;  // point-to-point, so its two sides make different calls
  bool closed = false;
  std::uint64_t queued = 0;  // counts of tasks
  std::uint64_t started = 0;
  std::optional<OpRecord> head{};  // the oldest task that has not completed
  double waited = 0;               // seconds for which `head` has been the oldest
  std::string error{};             // why the op log broke
  Time failed = 0;
};

// Where a reducer is.
struct RoundState {
  std::int64_t step = 0;  // the latest round to have opened, from 1
  bool open = false;
  std::int64_t bucket = -1;            // the next bucket to launch, if there is one
  std::vector<std::string> lacking{};  // the first few tensors that this bucket waits for
  std::uint64_t lacking_count = 0;
};

enum class Fate : std::uint8_t {
  alive,
  left,     // it has destroyed its groups
  exited,   // in good order
  dead,     // without posting a last state
  frozen,   // stopped by a signal or a debugger
  silent,   // it was asked, and did not answer
  unknown,  // it could not be asked, or left no dump
};

// What a rank saw of another process on its host.
struct Sighting {
  int rank = 0;
  int pid = 0;
  Fate fate = Fate::dead;
};

struct RankState {
  int rank = 0;
  std::string host{};
  int pid = 0;
  Fate fate = Fate::alive;
  Time time = 0;
  std::string last_words{};            // the exception that ended the program
  std::string inquiry{};               // the status request that this state answers
  std::vector<std::string> circles{};  // ranks that share one of these are in the same job
  Runs peers{};                        // the widest diagnosis group's ranks
  std::vector<OpLogState> lanes{};
  std::vector<RoundState> rounds{};
  std::vector<Sighting> sightings{};

  const OpLogState* op_log(const std::string& key) const;
};

// The Python stacks of all threads at one moment.
struct Stacks {
  std::string occasion;
  Time time = 0;
  std::string stacks;
};

// The state of a rank whose threads are all blocked. See deadlock.h.
struct Standstill {
  std::string id;  // differs from every other standstill's
  RankState state;
  std::map<int, std::uint64_t> ended;  // how many tasks of each op log have ended, by the log's id
};

// A RankState or a Standstill as one line of JSON.
template <class Record>
std::string encode(const Record& record);
// Throws a UsageError if the line is no such record. The ranges of its numbers are not checked: for
// a user's file, brigade/_trace/schema.py has done that.
template <class Record = RankState>
Record decode(std::string_view line);

// A dump, as docs/reference/hangs.md describes it.
std::string encode_dump(const RankState& state, std::span<const Stacks> stacks,
                        std::span<const OpRecord> tasks);
// JSON with the dump's "format" and "version", and the forms of its "state", "stacks" and "task".
// brigade/_trace/schema.py says what a form is.
std::string dump_schema();

}  // namespace brigade::trace
