// A transport carries the collectives of one channel, for one device.
#pragma once

#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "transport/op_tracker.h"
#include "transport/payload.h"

namespace brigade {

struct BucketShape {
  std::size_t count = 0;  // of elements, padding included
  std::size_t slots = 0;
  DType type{};
  const Codec* codec = &Codec::of(type);

  std::size_t bytes() const { return count * size_of(type); }
};

// Every rank makes the same calls in the same order, from one thread at a time. Any thread may call
// abort().
class Transport {
 public:
  virtual ~Transport() = default;
  virtual std::string name() const = 0;
  virtual Device& device() = 0;
  // run() passes every operation through this tracker.
  virtual OpTracker& ops() = 0;

  // Starts a collective, and returns its post event. The ranks compare their headers. If the
  // collective fails, this call or its event throws, and so does every later one.
  virtual EventPtr run(const Header& header, Payload payload) = 0;
  // Fails every pending and later collective with this error. Once it returns, the host no longer
  // uses their memory.
  virtual void abort(std::exception_ptr error) = 0;

  // Zeroed memory for a whole plan, by default memory that only this rank uses. It may wait for the
  // peers. Nothing may be in flight.
  virtual std::vector<std::unique_ptr<BucketMemory>> allocate(std::span<const BucketShape> shapes);
  // False if a collective is done in the caller's own time. progress() then lends more of that time
  // to the collectives that are pending. It never waits.
  virtual bool overlaps() const { return true; }
  virtual void progress() {}
  // After abort(): has a GPU's `stream` wait for the kernels that may still use a payload's memory.
  virtual void hold_back(Stream /*stream*/) {}
};

}  // namespace brigade
