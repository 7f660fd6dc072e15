#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace brigade {

// Threads that share a loop with their caller. They start with the first loop that has work for
// them, in the caller's affinity mask, and sleep between loops. For one caller at a time.
class ThreadPool {
 public:
  // `size` counts the caller. `purpose` is for the Error if a thread cannot start.
  ThreadPool(std::size_t size, const char* purpose) : size_(size), purpose_(purpose) {}
  ~ThreadPool();

  std::size_t size() const { return size_; }
  // Calls `work`, which must not throw, once for each index from `first` to before `end`.
  void for_each(std::size_t first, std::size_t end, const std::function<void(std::size_t)>& work);

 private:
  void run_loop();
  void take_part(std::unique_lock<std::mutex>& lock);

  const std::size_t size_;
  const char* purpose_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable finished_;
  const std::function<void(std::size_t)>* work_ = nullptr;
  std::size_t next_ = 0;
  std::size_t end_ = 0;
  std::size_t unfinished_ = 0;
  bool closing_ = false;
};

}  // namespace brigade
