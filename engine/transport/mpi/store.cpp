#include "transport/mpi/store.h"

#include <brigade/error.h>

#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "core/thread.h"
#include "transport/mpi/network.h"

namespace brigade::mpi {
namespace {

constexpr int server_rank = 0;
constexpr int question_tag = 0;
constexpr int answer_tag = 1;
constexpr std::chrono::milliseconds longest_nap{20};

// A question is a key to get, or a key and a value to set. Its answer is the key's value, if it was
// asked for and there is one.
using Fields = std::vector<std::string>;

// Messages of any length. No call waits, so a frozen peer holds up only its own. It is for one
// thread at a time.
class Messages {
 public:
  Messages(MPI_Comm comm, int send_tag, int receive_tag)
      : comm_(comm), send_tag_(send_tag), receive_tag_(receive_tag) {}

  void send(int peer, const Fields& fields) {
    const auto lock = enter_mpi();
    Message& message = outgoing_.emplace_back(Message{peer, join_fields(fields)});
    check(MPI_Isend(message.text.data(), static_cast<int>(message.text.size()), MPI_BYTE, peer,
                    send_tag_, comm_, &message.request));
  }

  // One that has arrived whole, with its sender.
  std::optional<std::pair<int, Fields>> receive() {
    const auto lock = enter_mpi();
    outgoing_.remove_if(is_done);
    accept();
    const auto message = std::ranges::find_if(incoming_, is_done);
    if (message == incoming_.end()) return std::nullopt;
    std::pair whole(message->peer, split_fields(message->text));
    incoming_.erase(message);
    return whole;
  }

 private:
  struct Message {
    int peer;
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  static bool is_done(Message& message) {
    int done = 0;
    check(MPI_Test(&message.request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  void accept() {
    int found = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, receive_tag_, comm_, &found, &status));
    if (found == 0) return;
    int bytes = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &bytes));
    Message& message = incoming_.emplace_back(Message{status.MPI_SOURCE, std::string(bytes, '\0')});
    check(MPI_Irecv(message.text.data(), bytes, MPI_BYTE, message.peer, receive_tag_, comm_,
                    &message.request));
  }

  MPI_Comm comm_;
  const int send_tag_;
  const int receive_tag_;
  std::list<Message> outgoing_;
  std::list<Message> incoming_;
};

class WorldStore final : public Store {
 public:
  explicit WorldStore(const Membership& members)
      : context_(MPI_COMM_WORLD, members), log_(members.log), policy_{members.wait_policy.timeout} {
    if (members.rank != server_rank) return;
    thread_ = start_thread<std::jthread>("the job's store",
                                         [this](const std::stop_token& stop) { serve(stop); });
  }

  void set(const std::string& key, const std::string& value) override { ask({key, value}); }

  std::optional<std::string> get(const std::string& key) override {
    const Fields answer = ask({key});
    return answer.empty() ? std::nullopt : std::optional(answer.front());
  }

  // A rank that has ended early is often what the others wait for, so the store serves until all
  // have come here. After the second meeting no message is under way.
  void close() {
    try {
      meet();
      {
        const std::lock_guard lock(asking_);
        fault_.set(std::make_exception_ptr(Error("MPI is being finalized")));
      }
      meet();
    } catch (const Error& error) {
      fault_.set(std::current_exception());
      log_.debug("the ranks could not close the job's store together: ", error.what());
    }
    thread_ = {};
  }

 private:
  Fields ask(const Fields& question) {
    const std::lock_guard lock(asking_);
    fault_.check();
    client_.send(server_rank, question);
    std::optional<std::pair<int, Fields>> answer;
    wait_until([&] { return (answer = client_.receive()).has_value(); },
               [] { return "the job's store did not answer"; }, policy_, fault_);
    return answer->second;
  }

  void serve(const std::stop_token& stop) {
    std::map<std::string, std::string> values;
    try {
      for (auto last = Clock::now(); !stop.stop_requested();) {
        const auto question = server_.receive();
        if (!question) {
          nap(Clock::now() - last, longest_nap);
          continue;
        }
        const auto& [peer, fields] = *question;
        Fields answer;
        if (fields.size() == 2) {
          values[fields[0]] = fields[1];
        } else if (const auto found = values.find(fields.at(0)); found != values.end()) {
          answer.push_back(found->second);
        }
        server_.send(peer, answer);
        last = Clock::now();
      }
      server_.receive();  // which also ends the last sends
    } catch (const Error& error) {
      log_.debug("the job's store has stopped: ", error.what());
    }
  }

  // It is part of MPI_Finalize, and like that has no deadline: a peer may work on for hours.
  void meet() {
    MPI_Request request = MPI_REQUEST_NULL;
    const auto start = Clock::now();
    auto lock = enter_mpi();
    check(MPI_Ibarrier(context_.comm(), &request));
    for (int done = 0; done == 0;) {
      lock.unlock();
      nap(Clock::now() - start, longest_nap);
      lock.lock();
      check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    }
  }

  const Context context_;
  const Log log_;
  const WaitPolicy policy_;  // with no diagnosis, which would come back here
  std::mutex asking_;
  Fault fault_;
  Messages client_{context_.comm(), question_tag, answer_tag};
  Messages server_{context_.comm(), answer_tag, question_tag};
  std::jthread thread_;
};

}  // namespace

// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, whoever has called it.
std::shared_ptr<Store> open_world_store(const Membership& members) {
  auto* store = new WorldStore(members);  // never destroyed, as MPI may hold its messages
  const auto close = [](MPI_Comm /*comm*/, int /*key*/, void* self, void* /*state*/) {
    static_cast<WorldStore*>(self)->close();
    return MPI_SUCCESS;
  };
  const auto lock = enter_mpi();
  int key = MPI_KEYVAL_INVALID;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, close, &key, nullptr));
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, store));
  check(MPI_Comm_free_keyval(&key));
  return {std::shared_ptr<void>(), store};
}

}  // namespace brigade::mpi
