#include "transport/shm/node.h"

#include <brigade/error.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <random>

namespace brigade::shm {
namespace {

// What each rank tells the others at the start.
struct Greeting {
  std::string transport;
  std::string host;
  std::string boot;     // tells apart machines with one name
  std::string address;  // of its courier; empty if it has none
  std::string channel;  // rank 0's becomes the channel's number
  std::string cores;    // its affinity mask

  std::string encode() const {
    return join_fields(std::array{transport, host, boot, address, channel, cores});
  }
  static Greeting decode(const std::string& text) {
    const auto fields = split_fields(text);
    return {fields.at(0), fields.at(1), fields.at(2), fields.at(3), fields.at(4), fields.at(5)};
  }
  cpu_set_t mask() const {
    cpu_set_t result{};
    std::memcpy(&result, cores.data(), std::min(cores.size(), sizeof result));
    return result;
  }
};

Greeting greeting(const Group& group, const Courier* courier) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  std::string cores(reinterpret_cast<const char*>(&mask), sizeof mask);
  cores.erase(cores.find_last_not_of('\0') + 1);
  return {name_of(group.environment.transport),
          host.data(),
          boot,
          courier != nullptr ? courier->address() : "",
          std::to_string(std::random_device()()),
          cores};
}

// Ranks whose affinity masks overlap are taken to divide those cores evenly.
bool has_spare_core(const Group& group, const std::vector<Greeting>& greetings) {
  const cpu_set_t mine = greetings[group.members.rank].mask();
  const auto rivals = std::count_if(greetings.begin(), greetings.end(), [&](const Greeting& other) {
    cpu_set_t common = other.mask();
    CPU_AND(&common, &common, &mine);
    return CPU_COUNT(&common) > 0;
  });
  return rivals > 0 && CPU_COUNT(&mine) / rivals > group.compute_threads;
}

// Runs `step`, and returns the first rank's trouble, or nothing if all went well. Collective.
template <class Step>
std::string try_together(Group& group, std::string trouble, const Step& step) {
  try {
    if (trouble.empty()) step();
  } catch (const Error& error) {
    trouble = error.what();
  }
  const auto troubles = group.rendezvous->all_gather(trouble);
  for (int rank = 0; rank < group.members.size(); ++rank) {
    if (!troubles[rank].empty()) return cat(group.members.describe(rank), ": ", troubles[rank]);
  }
  return {};
}

}  // namespace

std::unique_ptr<Node> connect(Group& group) {
  const Membership& members = group.members;
  const TransportChoice choice = group.environment.transport;
  auto node = std::make_unique<Node>();
  std::string trouble;
  try {
    node->courier = std::make_unique<Courier>(members);
  } catch (const Error& error) {
    trouble = error.what();
  }

  std::vector<Greeting> greetings;
  std::vector<std::string> addresses;
  for (const auto& text :
       group.rendezvous->all_gather(greeting(group, node->courier.get()).encode())) {
    addresses.push_back(greetings.emplace_back(Greeting::decode(text)).address);
  }
  const Greeting& first = greetings.front();
  for (int rank = 0; rank < members.size(); ++rank) {
    if (greetings[rank].transport == first.transport) continue;
    throw MismatchError(cat("BRIGADE_TRANSPORT is ", first.transport, " on ", members.describe(0),
                            " but ", greetings[rank].transport, " on ", members.describe(rank),
                            ". Give all ranks the same value."));
  }
  if (choice != TransportChoice::automatic && choice != TransportChoice::shm) return nullptr;
  for (int rank = 0; rank < members.size(); ++rank) {
    if (greetings[rank].host == first.host && greetings[rank].boot == first.boot) continue;
    if (choice == TransportChoice::automatic) return nullptr;
    throw UsageError(cat("BRIGADE_TRANSPORT=shm needs all ranks on one host, but ",
                         members.describe(0), " is on ", first.host, " and ",
                         members.describe(rank), " is on another, ", greetings[rank].host, "."));
  }

  // Every rank must have a cache line in each stage.
  const std::size_t stage_bytes =
      std::max(group.chunk_bytes / 64, static_cast<std::size_t>(members.size())) * 64;
  const std::size_t bytes = Pipeline::board_bytes(stage_bytes);
  Descriptor segment;
  trouble = try_together(group, trouble, [&] {
    segment = create_segment(bytes);
    node->courier->meet(addresses);
  });
  if (trouble.empty()) {
    trouble = try_together(group, {}, [&] {
      auto boards = node->courier->exchange(segment, bytes);
      boards[members.rank] = map_segment(segment, bytes);
      node->pipeline = std::make_unique<Pipeline>(members, std::stoull(first.channel),
                                                  std::move(boards), stage_bytes);
    });
  }
  if (!trouble.empty()) {
    const auto cause = cat("the ranks of group \"", members.name,
                           "\" are on one host but cannot share memory (", trouble, ")");
    if (choice == TransportChoice::shm) throw Error(cat("BRIGADE_TRANSPORT=shm, and ", cause, "."));
    if (members.rank == 0) {
      members.log.warning(cause, ". They will use the network, which is slower. To cure that, run ",
                          "them as one user in one network namespace, with memory to spare.");
    }
    return nullptr;
  }

  const auto threads = group.environment.threads;
  if (threads ? *threads > 0 : has_spare_core(group, greetings)) node->driver = Driver::helper;
  return node;
}

}  // namespace brigade::shm
