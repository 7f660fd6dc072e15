// The CPU as a device. A stream is a thread with a queue; the null stream is the calling thread.
#pragma once

#include <functional>
#include <memory>
#include <shared_mutex>

#include "core/wait.h"
#include "device/device.h"

namespace brigade {

class HostDevice final : public Device {
 public:
  explicit HostDevice(const WaitPolicy& wait_policy);

  // Once the fault is set, streams skip their work and events throw the fault. Work that throws
  // sets the fault.
  Fault& fault() { return state_->fault; }
  // Sets the fault, and waits until no stream is at work.
  void halt(std::exception_ptr error);
  // Work that waits for a peer must have a deadline of its own, and heed the fault.
  void enqueue(Stream stream, std::function<void()> work);

  DeviceId id() const override { return {}; }
  std::size_t alignment() const override { return 64; }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override;
  std::shared_ptr<Statistics> allocate_statistics(std::size_t count) override;
  std::shared_ptr<void> make_stream() override;
  EventPtr record(Stream stream) override;
  void sum(Stream stream, SumJob job) override;
  void measure(Stream stream, MeasureJob job) override;
  void derive(Stream stream, const DeriveJob& job) override;
  void copy(Stream stream, void* destination, const void* source, std::size_t bytes) override;
  void zero(Stream stream, void* destination, std::size_t bytes) override;

 private:
  struct State {
    WaitPolicy wait_policy;
    Fault fault;
    std::shared_mutex working;  // each stream holds a shared lock while it works
  };
  class Queue;
  class Mark;

  std::shared_ptr<State> state_;  // events may outlive the device
  EventPtr passed_;               // the calling thread's work is always done
};

}  // namespace brigade
