#include "torch/backend/queue.h"

#include <brigade/error.h>

#include <future>
#include <string>

#include "support/catch.h"

namespace brigade::backend {
namespace {

// Operations write to `log` with no lock, so ThreadSanitizer checks that they take turns.
struct Logged {
  Queue::Operation writes(char letter, const Queue::Callbacks& callbacks = nullptr) {
    return [this, letter, callbacks] {
      log += letter;
      return callbacks;
    };
  }
  // Holds the queue up until the promise is kept.
  void hold(std::promise<void>& gate) {
    queue->submit([open = gate.get_future().share()] { return open.wait(), nullptr; }, false);
  }

  std::shared_ptr<Queue> queue = std::make_shared<Queue>(Membership{});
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

TEST_CASE_METHOD(Logged, "what a callback issues goes ahead of the queue") {
  std::promise<void> gate;
  hold(gate);
  queue->submit(writes('a', [&] { queue->wait(queue->submit(writes('b'), false)); }), false);
  const auto last = queue->submit(writes('c'), false);
  CHECK_FALSE(queue->wait(last, Clock::now() + std::chrono::milliseconds(5)));
  gate.set_value();
  queue->close();
  CHECK(log == "abc");
}

TEST_CASE_METHOD(Logged, "a callback may wait for a later operation, through the queue or not") {
  const bool through_queue = GENERATE(true, false);
  std::promise<void> gate;
  std::promise<void> later_ended;
  std::shared_ptr<Queue::Job> later;
  hold(gate);
  const auto callback = [&] {
    through_queue ? static_cast<void>(queue->wait(later)) : later_ended.get_future().wait();
    log += 'c';
  };
  queue->submit(writes('a', callback), false);
  later = queue->submit(writes('b', [&] { later_ended.set_value(); }), false);
  gate.set_value();
  queue->close();
  CHECK(log == "abc");
}

TEST_CASE_METHOD(Logged, "a callback may close the queue") {
  std::promise<void> gate;
  hold(gate);
  const auto job = queue->submit(writes('a', [&] { queue->close(); }), false);
  queue->submit(writes('b'), false);
  gate.set_value();
  queue->wait(job, Clock::now() + std::chrono::seconds(60));
  CHECK(log == "ab");
}

}  // namespace
}  // namespace brigade::backend
