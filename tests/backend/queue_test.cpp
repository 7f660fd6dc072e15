#include "torch/backend/queue.h"

#include <brigade/error.h>

#include <array>
#include <future>
#include <string>

#include "support/catch.h"
#include "support/memory_store.h"

namespace brigade::backend {
namespace {

using namespace std::chrono_literals;
using JobPtr = std::shared_ptr<Queue::Job>;

// One rank's queue. Operations write to `log` with no lock, so ThreadSanitizer checks that they
// take turns.
struct Logged {
  explicit Logged(int rank = 0, std::vector<int> ranks = {0},
                  std::shared_ptr<Store> store = std::make_shared<test::MemoryStore>())
      : queue(std::make_shared<Queue>(
            Membership{.rank = rank, .global_ranks = std::move(ranks), .wait_policy = {60s}},
            trace::job_status_store(std::move(store), "order"))) {}

  Queue::Body writes(char letter, const Queue::Callbacks& callbacks = nullptr) {
    return [this, letter, callbacks] {
      log += letter;
      return callbacks;
    };
  }
  // Holds the queue up until the promise is kept.
  void hold(std::promise<void>& gate) {
    queue->submit([open = gate.get_future().share()] { return open.wait(), nullptr; }, false);
  }
  // Submits an operation, and attaches a callback as a future does. The queue must be held up.
  JobPtr submit_then(char letter, const std::function<void()>& callback) {
    const auto reservations = std::make_shared<std::vector<std::unique_ptr<Queue::Reservation>>>();
    const auto with_reservations = [reservations, callback] {
      const auto own = std::move(*reservations);
      const auto inside = Queue::enter(own);
      callback();
    };
    auto job = queue->submit(writes(letter, with_reservations), false);
    reservations->push_back(std::make_unique<Queue::Reservation>(queue, job, false));
    return job;
  }

  std::shared_ptr<Queue> queue;
  std::string log;
};

TEST_CASE_METHOD(Logged, "a synchronous operation runs on the caller's thread") {
  std::thread::id runner;
  queue->submit([&] { return runner = std::this_thread::get_id(), nullptr; }, true);
  CHECK(runner == std::this_thread::get_id());
  queue->close();
  CHECK_THROWS_AS(queue->submit(writes('a'), true), UsageError);
}

TEST_CASE_METHOD(Logged, "operations keep their order, whoever runs them") {
  std::string expected;
  for (int i = 0; i < 3000; ++i) {
    expected += static_cast<char>('a' + i % 26);
    const auto job = queue->submit(writes(expected.back(), [] {}), i % 7 == 0);
    if (i % 7 == 0 || i % 5 == 0) queue->wait(job);
  }
  queue->close();
  CHECK(log == expected);
}

TEST_CASE_METHOD(Logged, "what a callback issues goes where the callback was attached") {
  std::promise<void> gate;
  hold(gate);
  submit_then('a', [&] { queue->wait(queue->submit(writes('b'), false)); });
  const auto last = queue->submit(writes('c'), false);
  CHECK_FALSE(queue->wait(last, 5ms));
  gate.set_value();
  queue->close();
  CHECK(log == "abc");
}

TEST_CASE_METHOD(Logged, "a callback may wait for a later operation, through the queue or not") {
  const bool through_queue = GENERATE(true, false);
  std::promise<void> gate;
  std::promise<void> later_ended;
  JobPtr later;
  hold(gate);
  submit_then('a', [&] {
    through_queue ? static_cast<void>(queue->wait(later)) : later_ended.get_future().wait();
    log += 'c';
  });
  later = queue->submit(writes('b', [&] { later_ended.set_value(); }), false);
  gate.set_value();
  queue->close();
  CHECK(log == "abc");
}

TEST_CASE("ranks keep one order, however long their callbacks take") {
  const auto pauses = GENERATE(std::array{400ms, 0ms}, std::array{0ms, 400ms},
                               std::array{400ms, 600ms}, std::array{250ms, 251ms});
  const auto store = std::make_shared<test::MemoryStore>();
  std::array ranks{Logged(0, {0, 1}, store), Logged(1, {0, 1}, store)};
  std::array<std::promise<void>, 2> gates;
  std::array<std::atomic<std::size_t>, 2> started{};
  for (int rank = 0; rank < 2; ++rank) {
    Logged& own = ranks[rank];
    // Like a collective, it waits until the peer has started as many.
    const auto collective = [&, rank](char letter) -> Queue::Body {
      return [&, rank, letter] {
        ranks[rank].log += letter;
        for (++started[rank]; started[1 - rank] < started[rank]; std::this_thread::sleep_for(1ms)) {
          ranks[rank].queue->still_waiting();
        }
        return nullptr;
      };
    };
    own.hold(gates[rank]);
    own.submit_then('a', [&own, collective, pause = pauses[rank]] {
      std::this_thread::sleep_for(pause);
      own.queue->wait(own.queue->submit(collective('b'), true));
    });
    own.queue->submit(collective('c'), false);
  }
  for (auto& gate : gates) gate.set_value();
  for (auto& rank : ranks) rank.queue->close();
  CHECK(ranks[0].log.size() == 3);
  CHECK(ranks[0].log == ranks[1].log);
}

TEST_CASE_METHOD(Logged, "a callback may close the queue") {
  std::promise<void> gate;
  hold(gate);
  const auto job = submit_then('a', [&] { queue->close(); });
  queue->submit(writes('b'), false);
  gate.set_value();
  queue->wait(job, 60s);
  CHECK(log == "ab");
}

}  // namespace
}  // namespace brigade::backend
