// Each rank asks with a random token, and rank 0 answers under that token with its own, so no old
// answer can be taken for the new one. Rank 0 may read an old question, and therefore answers
// whatever it finds until the rank confirms. Counting restarts would not do: torchrun's count
// differs between hosts once one has restarted only because another asked to join.
#include "core/token.h"

#include <brigade/error.h>

#include <array>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <utility>

#include "core/process.h"
#include "core/rendezvous.h"
#include "core/system.h"

namespace brigade {
namespace {

std::string question_key(int rank) { return cat("brigade/asking/", rank); }
std::string key_under(const std::string& token, const std::string& name) {
  return cat("brigade/", token, "/", name);
}
std::string receipt_key(const std::string& token, int rank) {
  return key_under(token, cat("receipt/", rank));
}

// A question or an answer.
struct Call {
  std::string token;
  Process process;

  std::string encode() const { return join_fields(std::array{token, process.encode()}); }
  static Call decode(const std::string& text) {
    const auto fields = split_fields(text);
    return {fields.at(0), Process::decode(fields.at(1))};
  }
};

// The members that this one can see in /proc.
class Neighbours {
 public:
  explicit Neighbours(std::shared_ptr<Store> store) : store_(std::move(store)) {}

  void add(int global_rank, const Process& process) {
    const std::lock_guard lock(mutex_);
    if (process.space == self.space) processes_[global_rank] = process;
  }

  // Rank 0 lists the others there, as they come.
  void follow(std::string list_key) { list_key_ = std::move(list_key); }

  std::string describe_gone() {
    read_list();
    const std::lock_guard lock(mutex_);
    std::vector<int> gone;
    for (const auto& [rank, process] : processes_) {
      if (process.look() == Process::State::gone) gone.push_back(rank);
    }
    if (gone.empty()) return {};
    const auto rest = gone.size() == 1 ? cat(", pid ", processes_[gone[0]].pid, ") has") : ") have";
    return cat(describe_ranks(gone), " (host ", self.host, rest, " died or exited.");
  }

  const Process self = Process::self();

 private:
  void read_list() {
    if (list_key_.empty()) return;
    try {
      const auto list = split_fields(store_->get(list_key_).value_or(""));
      for (std::size_t i = 0; i + 1 < list.size(); i += 2) {
        add(std::stoi(list[i]), Process::decode(list[i + 1]));
      }
    } catch (const PeerError&) {  // the store has gone with its server, who may be known already
    }
  }

  std::shared_ptr<Store> store_;
  std::string list_key_;
  std::mutex mutex_;
  std::map<int, Process> processes_;
};

std::string ask(Store& store, const Membership& members, Neighbours& neighbours) {
  const Call question{random_token(), neighbours.self};
  store.set(question_key(members.rank), question.encode());
  std::optional<std::string> text;
  Fault fault;
  wait_until([&] { return (text = store.get(key_under(question.token, "answer"))).has_value(); },
             [&] { return describe_absence(members, std::array{0}); }, members.meeting_policy(),
             fault);
  const Call answer = Call::decode(*text);
  neighbours.add(members.global_ranks[0], answer.process);
  neighbours.follow(key_under(answer.token, neighbours.self.space));
  store.set(receipt_key(answer.token, members.rank), question.process.encode());
  return answer.token;
}

// Rank 0's part.
class Answerer {
 public:
  Answerer(Store& store, const Membership& members, Neighbours& neighbours)
      : store_(store),
        members_(members),
        neighbours_(neighbours),
        answer_{random_token(), neighbours.self},
        asked_(members.size()) {}

  std::string run() {
    std::vector<int> missing(members_.size() - 1);
    std::iota(missing.begin(), missing.end(), 1);
    const auto all_confirmed = [&] {
      std::erase_if(missing, [&](int rank) { return has_confirmed(rank); });
      first_look_ = false;
      for (const auto& space : std::exchange(changed_, {})) post_list(space);
      return missing.empty();
    };
    Fault fault;
    wait_until(
        all_confirmed, [&] { return describe_absence(members_, missing); },
        members_.meeting_policy(), fault);
    return answer_.token;
  }

 private:
  bool has_confirmed(int rank) {
    // The question comes first: one that is read after the receipt belongs to the next meeting.
    const auto text = store_.get(question_key(rank));
    if (const auto receipt = store_.get(receipt_key(answer_.token, rank))) {
      note(rank, Process::decode(*receipt));
      return true;
    }
    if (!text || std::exchange(asked_[rank], *text) == *text) return false;
    const Call question = Call::decode(*text);
    const std::string& token = question.token;
    const Process& process = question.process;
    // A question that was there before rank 0 came is from this run only if its asker still waits.
    const auto still_waits = [&] {
      return process.space == neighbours_.self.space && process.look() != Process::State::gone &&
             !store_.get(key_under(token, "answer"));
    };
    if (!first_look_ || still_waits()) note(rank, process);
    store_.set(key_under(token, "answer"), answer_.encode());
    return false;
  }

  void note(int rank, const Process& process) {
    const int global_rank = members_.global_ranks[rank];
    neighbours_.add(global_rank, process);
    const std::string text = process.encode();
    if (std::exchange(lists_[process.space][global_rank], text) != text) {
      changed_.insert(process.space);
    }
  }

  void post_list(const std::string& space) {
    std::vector<std::string> list;
    for (const auto& [rank, text] : lists_[space]) list.insert(list.end(), {cat(rank), text});
    store_.set(key_under(answer_.token, space), join_fields(list));
  }

  Store& store_;
  const Membership& members_;
  Neighbours& neighbours_;
  const Call answer_;
  std::vector<std::string> asked_;  // each rank's latest question
  bool first_look_ = true;
  std::map<std::string, std::map<int, std::string>> lists_;  // the processes of each space
  std::set<std::string> changed_;
};

}  // namespace

std::string agree_on_token(const std::shared_ptr<Store>& store, Membership& members) {
  const auto neighbours = std::make_shared<Neighbours>(store);
  // The watchdog knows more about a death, if there is one yet.
  members.liveness_check = [first = std::move(members.liveness_check), neighbours] {
    const std::string gone = first ? first() : "";
    return gone.empty() ? neighbours->describe_gone() : gone;
  };
  return members.while_meeting([&] {
    return members.rank == 0 ? Answerer(*store, members, *neighbours).run()
                             : ask(*store, members, *neighbours);
  });
}

std::vector<int> lacking_token(Store& store, const Membership& members, const std::string& token) {
  std::vector<int> ranks;
  for (int rank = 1; rank < members.size(); ++rank) {
    if (!store.get(receipt_key(token, rank))) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace brigade
