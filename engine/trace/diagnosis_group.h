// Ranks that can ask after each other when their transport is stuck.
//
// A rank that wants a diagnosis posts a status request, unless one is open already. Every rank's
// watchdog polls for status requests, and answers by posting its state. If several ranks ask at
// once the last to post leads: it alone reads all the states, and posts the verdict, which is all
// that the others read. So a status request costs the leader and the store a number of requests
// that is linear in the ranks, and every other rank a constant number.
//
// The watchdog's thread answers requests, and any thread whose wait has failed may ask. A store
// that is out of reach is no error: the finding then says who could not be asked.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/process.h"
#include "core/rendezvous.h"
#include "trace/deadlock_search.h"
#include "trace/diagnosis.h"
#include "trace/state.h"
#include "trace/status_store.h"

namespace brigade::trace {

// Opens a connection to the job's store that nothing else uses.
using StoreOpener = std::function<std::shared_ptr<Store>()>;

// A connection has closed, so the error is certain, and must not wait for ranks that are silent.
struct Loss {
  std::optional<int> peer;  // the global rank that closed it, if that is known
};

class DiagnosisGroup {
 public:
  struct Finding {
    Verdict verdict;
    bool led = false;  // whether this rank led the status request
  };
  // Answers any open status request and sleeps for that long. Returning false ends the caller's
  // own status request.
  using Pause = std::function<bool(Clock::duration)>;

  // Collective. All pass the same `token`. The store is opened only if the ranks do not all share
  // a host's status store.
  DiagnosisGroup(const Membership& members, Rendezvous& rendezvous, std::string token,
                 const StoreOpener& open_store);

  const std::string& token() const { return token_; }
  const std::vector<int>& ranks() const { return ranks_; }  // global, in ascending order
  std::size_t neighbour_count() const { return host_.members.size(); }

  // One step of the search, in the store that reaches most members. For the watchdog's thread.
  void search_for_deadlock(const Recorder& recorder, const DeadlockSearch::Report& report);

  // A status request that has not been returned before. The store is asked only now and then.
  std::optional<std::string> new_request();
  // The verdict on the request that new_request() returned last. It is returned only once.
  std::optional<Verdict> new_verdict();
  void post(const RankState& state);
  // Asks all members that can be reached for their states, and returns the diagnosis.
  Finding ask_why(const std::function<RankState()>& own_state, const Pause& pause,
                  std::optional<Loss> loss);

  // The processes on this host that are dead or frozen.
  std::vector<Sighting> sightings() const;
  // What is known, without asking them, of those of `ranks` (ascending) that are on this host.
  std::vector<RankState> neighbours(std::span<const int> ranks);

 private:
  struct Member {
    int rank = 0;
    Process process;
  };
  // A status store, and the members that use it.
  struct Scope {
    std::unique_ptr<StatusStore> statuses;
    std::vector<int> members;
    Clock::duration period{};  // between two polls
    Clock::time_point last_poll{};
    std::string request{};      // the latest status request
    int polls_for_verdict = 0;  // how many more polls will look for its verdict
    std::optional<Verdict> verdict{};
  };
  class StatusRequest;

  static void poll_for_verdict(Scope& scope);
  RankState blank_state(int member, Fate fate) const;
  Fate fate_of(int member) const;

  std::string token_;
  std::vector<Member> members_;  // those of other hosts are known by their rank alone
  std::vector<int> ranks_;
  int self_;
  std::mutex mutex_;  // for what the scopes have seen
  Scope host_;
  Scope job_;
  std::optional<DeadlockSearch> search_;
};

}  // namespace brigade::trace
