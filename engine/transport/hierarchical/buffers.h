// The memory that a collective's steps pass through. If the host has several ranks, each maps all
// the others', and a counter in it orders their accesses.
//
// A rank does its work in **beats**, and counts them there with release order. It starts a beat
// only when it has read, with acquire order, that all have finished the one before. So what one
// writes in a beat, all may read in any later one. The sleep follows shm/pipeline.h.
//
// It is for one thread at a time. A wait throws if a rank of the host has failed.
#pragma once

#include <memory>
#include <vector>

#include "transport/hierarchical/waits.h"
#include "transport/shm/node.h"

namespace brigade::hierarchical {

class Buffers {
 public:
  // `node` is null if this rank is alone.
  explicit Buffers(shm::Node* node) : node_(node) {}

  // Opens an operation: the host's ranks meet, compare their headers, and have `bytes` each.
  void open(const Waits& waits, std::size_t bytes);
  // Of the rank at that place on the host.
  std::byte* of(int place) const;
  const std::shared_ptr<std::byte>& own() const { return views_[place()]; }

  // Meanwhile it drives the `network`, if there is one: the others may be waiting for that.
  void start_beat(const Waits& waits, Network* network);
  void end_beat();

 private:
  struct Counter;
  Counter& counter(int place) const;
  int place() const { return node_ != nullptr ? node_->pipeline->members().rank : 0; }

  shm::Node* node_;
  shm::Views views_{1};
  std::size_t bytes_ = 0;
};

}  // namespace brigade::hierarchical
