#include "transport/shm/node.h"

#include <brigade/error.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "core/system.h"
#include "transport/shm/collectives.h"
#include "transport/shm/placement.h"

namespace brigade::shm {
namespace {

// The pass waits for memory, whose bandwidth a few cores of each rank use up.
constexpr int most_threads_unasked = 4;
// With smaller files a segment would not hold a gigabyte, so a network serves better.
constexpr std::size_t least_file_bytes = 4 << 20;

cpu_set_t mask_of(const PeerInfo& info) {
  cpu_set_t result{};
  std::memcpy(&result, info.cores.data(), std::min(info.cores.size(), sizeof result));
  return result;
}

PeerInfo own_info(const Group& group, const FdExchange* fd_exchange) {
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  std::string cores(reinterpret_cast<const char*>(&mask), sizeof mask);
  cores.erase(cores.find_last_not_of('\0') + 1);
  return {name_of(group.environment.transport),
          group.host.empty() ? host_name() : group.host,
          boot_id(),
          cat(getuid(), " ", network.st_ino),
          fd_exchange != nullptr ? fd_exchange->address() : "",
          std::to_string(std::random_device()()),
          cores};
}

// Ranks whose affinity masks overlap are taken to divide those cores evenly.
int spare_cores(const Group& group, const PeerInfo& own, const std::vector<PeerInfo>& peers) {
  const cpu_set_t mine = mask_of(own);
  const auto rivals = std::count_if(peers.begin(), peers.end(), [&](const PeerInfo& other) {
    cpu_set_t common = mask_of(other);
    CPU_AND(&common, &common, &mine);
    return CPU_COUNT(&common) > 0;
  });
  return rivals > 0 ? CPU_COUNT(&mine) / static_cast<int>(rivals) - group.compute_threads : 0;
}

// Runs `step`, and returns the first rank's trouble, or nothing if all went well. Collective.
template <class Step>
std::string try_together(Group& group, std::string trouble, const Step& step) {
  try {
    if (trouble.empty()) step();
  } catch (const Error& error) {
    trouble = error.what();
  }
  return group.rendezvous->consult(trouble, [&](std::span<const std::string> troubles) {
    std::string first;
    for (int rank = 0; rank < group.members.size() && first.empty(); ++rank) {
      if (!troubles[rank].empty()) first = cat(group.members.describe(rank), ": ", troubles[rank]);
    }
    return std::vector(troubles.size(), first);
  });
}

// Gives the node its pipeline, or returns why some host cannot have one. Collective.
std::string open_pipeline(Group& group, const Placement& placement, Node& node,
                          std::string trouble) {
  Membership members = group.members.part(placement.neighbours);
  // With several hosts its tasks are parts of larger operations, which are traced as a whole.
  if (placement.hosts > 1) members.watch = nullptr;
  std::vector<std::string> addresses;
  for (const PeerInfo& one : placement.peers) addresses.push_back(one.address);

  // Every rank must have a cache line in each stage.
  const std::size_t stage_bytes =
      std::max(group.chunk_bytes / 64, static_cast<std::size_t>(members.size())) * 64;
  const std::size_t bytes = Pipeline::control_bytes(stage_bytes);
  Segment segment;
  std::shared_ptr<Helper> helper;
  Views doorbells;
  trouble = try_together(group, trouble, [&] {
    segment = create_segment(bytes);
    helper = Helper::of(members.global_ranks[members.rank]);
    node.fd_exchange->meet(members, addresses);
  });
  if (!trouble.empty()) return trouble;
  trouble = try_together(group, {}, [&] {
    doorbells = node.fd_exchange->exchange(helper->segment, sizeof(Doorbell));
    for (auto& view : doorbells) view = view ? helper->one_view(view) : helper->view;
  });
  if (!trouble.empty()) return trouble;
  return try_together(group, {}, [&] {
    node.pipeline = std::make_unique<Pipeline>(
        members, std::stoull(placement.peers.front().channel),
        node.fd_exchange->share(segment, bytes), doorbells, stage_bytes, std::max(node.threads, 1));
  });
}

// An error if shared memory was demanded, and otherwise a warning.
void report(const Group& group, const std::string& trouble) {
  const TransportChoice choice = group.environment.transport;
  const auto cause = cat("ranks of group \"", group.members.name,
                         "\" are on one host but cannot share memory (", trouble, ")");
  if (choice != TransportChoice::automatic) {
    throw Error(cat("BRIGADE_TRANSPORT=", name_of(choice), ", and ", cause, "."));
  }
  if (group.members.rank != 0) return;
  group.members.log.warning(cause, ". They will use the network, which is slower. To cure that, ",
                            "run them as one user in one network namespace, with memory to spare.");
}

}  // namespace

void Node::meet(const Header& header, const WaitPolicy& wait_policy) const {
  const auto barrier = make_task(*pipeline, header, {});
  pipeline->submit(barrier, Driver::caller);
  barrier->synchronize(wait_policy);
}

// A shortage shows before the meeting, where the peers learn of it.
Views Node::share_memory(std::size_t bytes, const Header& header,
                         const WaitPolicy& wait_policy) const {
  const Segment segment = create_segment(bytes);
  meet(header, wait_policy);
  return fd_exchange->share(segment, bytes);
}

std::unique_ptr<Node> Node::as_group(const Membership& members) const {
  const std::size_t stage_bytes = pipeline->stage_bytes();
  Views controls =
      share_memory(Pipeline::control_bytes(stage_bytes), {OpKind::barrier, 0}, members.wait_policy);
  auto node = std::make_unique<Node>(
      Node{fd_exchange, std::make_unique<Pipeline>(members, 0, std::move(controls),
                                                   pipeline->doorbells(), stage_bytes)});
  // A peer that has failed to make its pipeline can say why only on this one.
  meet({OpKind::barrier, 0}, members.wait_policy);
  return node;
}

std::unique_ptr<Node> connect(Group& group) {
  const TransportChoice choice = group.environment.transport;
  auto node = std::make_unique<Node>();
  std::string trouble;
  try {
    node->fd_exchange = std::make_shared<FdExchange>();
  } catch (const Error& error) {
    trouble = error.what();
  }
  if (choice == TransportChoice::automatic && (group.connect_gloo || group.connect_mpi) &&
      file_size_limit() < least_file_bytes) {
    trouble = cat("`ulimit -f` allows files of only ", describe_bytes(file_size_limit()),
                  ", and shared memory needs ", describe_bytes(least_file_bytes));
  }

  const PeerInfo mine = own_info(group, node->fd_exchange.get());
  const Placement placement = Placement::decode(group.rendezvous->consult(
      mine.encode(),
      [&](std::span<const std::string> all) { return place_ranks(group.members, all); }));
  if (choice == TransportChoice::mpi || choice == TransportChoice::gloo) return nullptr;
  const bool demanded = choice == TransportChoice::hierarchical;
  if (!placement.division.empty() && !demanded) report(group, placement.division);
  if (placement.hosts > 1 && placement.all_alone && !demanded) return nullptr;

  node->threads = group.environment.threads.value_or(
      std::clamp(spare_cores(group, mine, placement.peers), 0, most_threads_unasked));
  const bool was_able = trouble.empty();
  trouble = open_pipeline(group, placement, *node, trouble);
  if (!trouble.empty()) {
    if (was_able) group.members.suspect_death();
    report(group, trouble);
    return nullptr;
  }
  node->neighbours = placement.neighbours;
  node->hosts = placement.hosts;
  node->rails = placement.rails;
  node->rail = placement.rail;
  return node;
}

}  // namespace brigade::shm
