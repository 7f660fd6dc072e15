#include "support/rig.h"

#include <thread>

#include "device/host.h"
#include "support/memory_store.h"
#include "support/thread_network.h"

namespace brigade::test {

Platform shm_platform(int helper_threads) {
  return {helper_threads > 0 ? "shm with a helper thread" : "shm", [=](Group& group) {
            group.environment.transport = TransportChoice::shm;
            group.environment.threads = helper_threads;
            return std::make_shared<HostDevice>(group.members.wait_policy);
          }};
}

Platform network_platform(const std::shared_ptr<PostOffice>& post) {
  return {"network", [post = post ? post : std::make_shared<PostOffice>()](Group& group) {
            group.environment.transport = TransportChoice::mpi;
            group.connect_mpi = [post, channel = 0](Group& whole,
                                                    std::span<const int> part) mutable {
              channel += whole.members.size();
              return std::make_unique<ThreadNetwork>(post, channel + part.front(),
                                                     whole.members.part(part).rank);
            };
            return std::make_shared<HostDevice>(group.members.wait_policy);
          }};
}

Platform hosts_platform(const std::string& hosts, const std::shared_ptr<PostOffice>& post) {
  return {"hosts " + hosts, [hosts, network = network_platform(post)](Group& group) {
            auto device = network.prepare(group);
            const bool alone = group.members.size() == 1;
            group.environment.transport =
                alone ? TransportChoice::shm : TransportChoice::hierarchical;
            group.host =
                hosts.at(group.members.size() == 2 ? 2 * group.members.rank : group.members.rank);
            return device;
          }};
}

Rank::Rank(std::shared_ptr<Group> group, std::shared_ptr<Device> device)
    : group(std::move(group)), device(std::move(device)) {
  if (this->device->id().kind != DeviceId::Kind::host) stream_ = this->device->make_stream();
}

std::vector<TensorSpec> Rank::specs(const std::vector<std::size_t>& counts, DType type) const {
  std::vector<TensorSpec> result(counts.size());
  for (std::size_t i = 0; i < counts.size(); ++i) {
    result[i] = {cat("t", i), counts[i], type, device->id()};
  }
  return result;
}

Gradient Rank::gradient(const Values& values, DType type) {
  // One element in, so that no source is aligned.
  const auto block = device->allocate((values.size() + 1) * size_of(type));
  memory_.push_back(block);
  void* data = block.get() + size_of(type);
  write(data, values, type);
  return {data, values.size(), type, stream(), [this, data, type, count = values.size()] {
            write(data, Values(count, oracle::kNan), type);
            ++releases;
          }};
}

// It goes by way of a second device buffer, as a copy from pageable memory might wait for the
// stream.
void Rank::write(void* destination, const Values& values, DType type) {
  const std::size_t bytes = values.size() * size_of(type);
  const auto staged = device->allocate(bytes);
  memory_.push_back(staged);
  oracle::Array array(type, values);
  device->copy(nullptr, staged.get(), array.data(), bytes);
  device->record(nullptr)->synchronize();
  device->copy(stream(), destination, staged.get(), bytes);
}

Values Rank::read(const void* source, std::size_t count, DType type) {
  oracle::Array array(type, Values(count));
  device->copy(stream(), array.data(), source, count * size_of(type));
  device->record(stream())->synchronize();
  return array.values();
}

void Rank::expect(bool holds, const std::string& what) {
  check([=] {
    INFO("expected " << what);
    REQUIRE(holds);
  });
}

void Rank::expect(Values actual, Values expected) {
  check([actual = std::move(actual), expected = std::move(expected), number = checks_.size()] {
    INFO("check " << number);
    oracle::require_same(actual, expected);
  });
}

void run(const Platform& platform, int ranks, const std::function<void(Rank&)>& body,
         Timeout timeout) {
  if (ranks > platform.most_ranks) {
    WARN("skipped: " << ranks << " ranks are too many for " << platform.name);
    return;
  }
  const auto store = std::make_shared<MemoryStore>();
  std::vector<std::vector<std::function<void()>>> checks(ranks);
  std::vector<std::string> errors(ranks);
  const auto live = [&](int id) {
    try {
      auto group = std::make_shared<Group>("world", id, first_ranks(ranks), timeout);
      group->rendezvous = store_rendezvous(store, group->members);
      group->environment.trace_folder.clear();
      group->on_broken_gradients = [] {};
      group->chunk_bytes = 512;
      group->scratch_bytes = 2048;
      Rank rank(group, platform.prepare(*group));
      body(rank);
      checks[id] = std::move(rank.checks_);
    } catch (const std::exception& error) {
      errors[id] = cat("rank ", id, " threw: ", error.what(), "\n");
    }
  };
  std::vector<std::jthread> threads(ranks);
  for (int id = 0; id < ranks; ++id) threads[id] = std::jthread(live, id);
  threads.clear();

  INFO(platform.name << ", " << ranks << " ranks");
  std::string thrown;
  for (const auto& error : errors) thrown += error;
  if (!thrown.empty()) FAIL(thrown);
  for (int id = 0; id < ranks; ++id) {
    INFO("rank " << id);
    for (const auto& check : checks[id]) check();
  }
}

void run_everywhere(int ranks, const std::function<void(Rank&)>& body, Timeout timeout) {
  for (const Platform& platform : platforms()) run(platform, ranks, body, timeout);
}

Values integers(std::size_t count, std::size_t seed) {
  std::minstd_rand random(static_cast<unsigned>(seed) + 1);
  random.discard(3);
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % 15) - 7;
  return values;
}

Values mean_over(int ranks, const std::function<Values(int)>& part, DType type) {
  std::vector<Values> parts(ranks);
  for (int rank = 0; rank < ranks; ++rank) parts[rank] = part(rank);
  return oracle::mean(parts, type, type, ranks);
}

}  // namespace brigade::test
