// One collective's way across the hosts. schedule.h says what goes where, and defines the words.
//
// Each step goes through these stages, the last of them on every rank:
//
//   stage    every rank puts its inputs where the rails' ranks of its host can read them
//   expect   a rail's rank posts its receives for the other hosts' partials
//   offer    it combines its host's inputs into partials, and sends them to the other hosts
//   release  it waits until its partials have left, and posts receives for relayed results
//   combine  it combines the partials that it received, and relays the results if need be
//   settle   it waits for the other hosts' results
//   take     every rank copies the results out of its host's buffers
//
// For a bucket, offer, combine and take call the codec's encode, combine and decode (cells.h).
//
// In one beat (buffers.h) the stages work on different steps, so the network always has several
// messages under way. A rank that is alone on its host copies nothing: it sends from the payload's
// memory, and receives into it.
//
// Ranks are combined in order within a host and then hosts in order, so the bits depend on the
// placement alone. It throws if a rank of any host fails.
#pragma once

#include "transport/hierarchical/buffers.h"
#include "transport/hierarchical/rail.h"
#include "transport/hierarchical/schedule.h"

namespace brigade::hierarchical {

// What a rank's Buffers must hold for it.
std::size_t buffer_bytes(const Shape& shape, const Schedule& schedule, const Topology& topology);

struct Route {
  const Topology& topology;
  const Schedule& schedule;
  Buffers& buffers;  // opened for this operation
  Rail* rail;        // null on ranks beyond the size of the smallest host
  Waits for_neighbours;
  Waits for_hosts;
};

// Returns when the cells have taken their results.
void run_pass(Cells& cells, const Route& route);

}  // namespace brigade::hierarchical
