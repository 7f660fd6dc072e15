#include "optimizer/neighbours.h"

#include <utility>

#include "transport/nccl/transport.h"
#include "transport/shm/collectives.h"

namespace brigade::optimizer {

std::unique_ptr<Neighbours> Neighbours::connect(Channel& channel, int threads) {
  // A stage must give each thread several times the work that it takes to wake it.
  const int chunks = threads > 1 ? 2 * threads : 1;
  auto node = shm::connect(channel.group(), shm::Reach::each_host, chunks);
  if (!node || node->neighbours.size() == 1) return nullptr;
  return std::make_unique<Neighbours>(channel, std::move(node));
}

Neighbours::Neighbours(Channel& channel, std::unique_ptr<shm::Node> node)
    : channel_(channel), node_(std::move(node)) {}

void Neighbours::run(const std::shared_ptr<shm::Task>& task) const {
  pipeline().submit(task, shm::Driver::caller);
  task->synchronize();
}

void Neighbours::meet() const { run(shm::barrier({OpKind::optimizer_update, 0})); }

Arena::Views Neighbours::share_memory(std::size_t bytes) const {
  const shm::Segment segment = shm::create_segment(bytes);
  meet();  // which the exchange needs, and where a peer's failure shows
  auto views = node_->fd_exchange->exchange(segment, bytes);
  views[members().rank] = shm::map_segment(segment, bytes);
  return views;
}

Transport& Neighbours::transport(DeviceId device) {
  if (node_->hosts == 1) return channel_.transport(device);
#ifdef BRIGADE_HAS_CUDA
  if (!gpus_.contains(device)) {
    Group host(members().name, members().rank, members().global_ranks, {});
    host.members = members();
    host.scratch_bytes = group().scratch_bytes;
    host.gpu_allocator = group().gpu_allocator;
    host.nccl_settings = group().nccl_settings;
    host.launch_order = group().launch_order;
    host.on_broken_gradients = group().on_broken_gradients;
    gpus_.emplace(device, nccl::make_transport(host, device, 0, [this](const std::string& mine) {
                    std::string blocks;
                    return all_gather_texts(members(), mine, blocks, [&](std::size_t bytes) {
                      run(shm::allgather_blocks(pipeline(), blocks.data(), bytes,
                                                first_ranks(members().size())));
                    });
                  }));
  }
#endif
  Transport& transport = *gpus_.at(device);
  transport.ops().take_unchecked();  // the step's agreement has settled what they are
  return transport;
}

void Neighbours::abort(const std::exception_ptr& error) {
  pipeline().abort(error);
  for (const auto& [device, gpu] : gpus_) gpu->abort(error);
}

}  // namespace brigade::optimizer
