// One bucket's way across the hosts.
//
// A bucket goes in chunks. Each rail owns one piece of a chunk, and each host one block of a piece:
//
//   pack     every rank copies the chunk into its bucket, which its whole host has mapped
//   scatter  a rail's rank sums its piece over its host, and sends block h to host h
//   gather   it sums the blocks that it received, divides, and sends that block to every host
//   share    it writes the piece into every bucket of its host
//
// The stages run some chunks apart, so the network always has several requests under way. A host
// sends and receives 2 (H - 1) / H of the bucket, however many ranks it has. Ranks are summed in
// order within a host and then hosts in order, so the bits depend on the placement alone.
//
// The ranks of a host meet after each pack and after the last share. Those meetings are tasks of
// the shm pipeline, whose counters order all access to the buckets.
//
// It runs on the transport's stream, and throws if a rank of any host fails.
#pragma once

#include <chrono>

#include "transport/hierarchical/rail.h"
#include "transport/shm/pipeline.h"
#include "transport/transport.h"

namespace brigade::hierarchical {

// Where a rank stands in the group.
struct Topology {
  shm::Pipeline& host;
  Rail* rail;  // null on ranks beyond the size of the smallest host
  int rails;
  int hosts;
  std::size_t block_bytes;  // the largest message
  // For a wait on this host's ranks, which may themselves be waiting for another host.
  std::chrono::milliseconds relayed_timeout;
};

// Waits until the bucket holds the result. The operation has been announced.
void reduce(const Topology& topology, const Reduction& job);

}  // namespace brigade::hierarchical
