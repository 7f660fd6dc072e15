#include "core/thread_pool.h"

#include <pthread.h>

#include "core/thread.h"

namespace brigade {

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  offered_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

// Indices are claimed one by one, so a thread that wakes late holds up nobody.
void ThreadPool::for_each(std::size_t first, std::size_t end,
                          const std::function<void(std::size_t)>& work) {
  if (end - first == 1) return work(first);
  while (threads_.size() + 1 < size_) {
    threads_.push_back(start_thread(purpose_, [this] { run_loop(); }));
  }
  std::unique_lock lock(mutex_);
  work_ = &work;
  next_ = first;
  end_ = end;
  unfinished_ = end - first;
  offered_.notify_all();
  take_part(lock);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void ThreadPool::run_loop() {
  pthread_setname_np(pthread_self(), "brigade-pool");
  std::unique_lock lock(mutex_);
  while (!closing_) {
    take_part(lock);
    offered_.wait(lock, [&] { return closing_ || next_ < end_; });
  }
}

void ThreadPool::take_part(std::unique_lock<std::mutex>& lock) {
  while (next_ < end_) {
    const std::size_t index = next_++;
    lock.unlock();
    (*work_)(index);
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

}  // namespace brigade
