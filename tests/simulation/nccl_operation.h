// NCCL's kernels: work on a stream that holds the stream until the peers have done their parts.
// The machine's lock guards all of it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "simulation/board.h"
#include "simulation/machine.h"

namespace brigade::simulation {

// One rank's end of a communicator.
struct Member {
  std::shared_ptr<Board> board;
  int rank = 0;
  int gpu = 0;
  bool aborted = false;
  std::uint64_t collectives = 0;  // that have been called
  std::shared_ptr<Point> last{};  // a communicator's operations follow each other
};

struct Call {
  Header header;
  const char* send = nullptr;
  char* receive = nullptr;
  std::string factor{};  // the bytes of a value, for a sum of scaled terms
};

std::size_t size_of_type(int type);
const char* name_of(Kind kind);

// Queues one collective, or a group's sends and receives, which go on side by side.
void launch(Locked& machine, const std::shared_ptr<Member>& member, CUstream_st& stream,
            std::vector<Call> calls);

// to = the reduction of the ranks' terms. It rounds after each term, as a ring does.
void reduce(const Call& call, const std::vector<const char*>& terms, char* to, std::size_t bytes);

}  // namespace brigade::simulation
