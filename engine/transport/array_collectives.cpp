#include "transport/array_collectives.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

namespace brigade {
namespace {

constexpr std::size_t most_elements = std::size_t{1} << 44;

constexpr std::array all_types{DType::fp32, DType::fp64, DType::fp16, DType::bf16};

bool is_floating(Buffer::Type type) {
  return std::ranges::count(all_types, type, Buffer::type_for) > 0;
}
std::size_t size_of(Buffer::Type type) { return reduce_kernel(type, Operator::sum).element_bytes; }

const char* name_of(Buffer::Type type) {
  constexpr std::array names{"fp32",  "fp64",   "fp16",   "bf16", "int32",
                             "int64", "uint32", "uint64", "bytes"};
  return names.at(static_cast<std::size_t>(type));
}

bool on_gpu(const Buffer& buffer) { return buffer.device.kind != DeviceId::Kind::host; }
std::size_t bytes_of(const Buffer& buffer) { return buffer.count * size_of(buffer.type); }
std::byte* start_of(const Buffer& buffer) {
  return static_cast<std::byte*>(const_cast<void*>(buffer.data));
}

std::string describe(const Buffer& buffer) {
  return cat(buffer.count, " x ", name_of(buffer.type), " on ", name_of(buffer.device));
}

void check_buffer(const char* call, const Buffer& buffer, bool written, Stream stream) {
  const auto refuse = [&](const char* why) {
    throw UsageError(cat(call, " was given ", describe(buffer), why));
  };
  if (buffer.count > most_elements) refuse(", and takes at most 2^44. Is the count negative?");
  if (buffer.count > 0 && buffer.data == nullptr) refuse(" at a null pointer.");
  if (reinterpret_cast<std::uintptr_t>(buffer.data) % size_of(buffer.type) != 0) {
    refuse(" at an address that is not aligned for that type.");
  }
  if (written && !buffer.writable) refuse(" to write to, but they are const.");
  if (stream != nullptr && !on_gpu(buffer)) {
    refuse(", with a stream. If they are on a GPU, give the buffer its DeviceId::cuda.");
  }
}

}  // namespace

void ArrayCollectives::broadcast(const Buffer& data, int root, Stream stream) {
  const Membership& members = group_.members;
  if (root < 0 || root >= members.size()) {
    throw UsageError(cat("the root of a broadcast must be from 0 to ", members.size() - 1,
                         ", but it is ", root, "."));
  }
  check_buffer("broadcast", data, true, stream);
  const auto detail = cat(name_of(data.type), " from ", members.global_ranks[root]);
  run({OpKind::broadcast, detail, data, data, stream}, [&](Transport& /*transport*/) {
    channel_->run(broadcast_header(members, bytes_of(data), root),
                  Arrays::broadcast(start_of(data), bytes_of(data), root), data.device, stream);
  });
}

void ArrayCollectives::allreduce(const Buffer& data, Reduce reduce, Stream stream) {
  check_buffer("allreduce", data, true, stream);
  if (data.type == Buffer::Type::bytes) {
    throw UsageError(
        "allreduce takes float, double, and integers of 32 or 64 bits. For 16-bit numbers, give "
        "the buffer their DType.");
  }
  if (reduce == Reduce::mean && !is_floating(data.type)) {
    throw UsageError(cat("the mean of ", name_of(data.type),
                         " values would be rounded. Take their sum, and divide that."));
  }
  constexpr std::array names{"sum", "mean", "min", "max"};
  constexpr std::array operators{Operator::sum, Operator::avg, Operator::min, Operator::max};
  const auto detail = cat(name_of(data.type), ", ", names.at(static_cast<std::size_t>(reduce)));
  const auto kernel = reduce_kernel(data.type, operators.at(static_cast<std::size_t>(reduce)));
  run({OpKind::allreduce, detail, data, data, stream}, [&](Transport& transport) {
    if (is_floating(data.type) && (reduce == Reduce::sum || reduce == Reduce::mean)) {
      return sum(transport, data, reduce == Reduce::mean ? group_.members.size() : 1, stream);
    }
    channel_->run({OpKind::allreduce, data.count, detail},
                  Arrays::allreduce(start_of(data), data.count, kernel), data.device, stream);
  });
}

void ArrayCollectives::allgather(const Buffer& mine, const Buffer& all, Stream stream) {
  const Membership& members = group_.members;
  check_buffer("allgather", mine, false, stream);
  check_buffer("allgather", all, true, stream);
  Buffer needed = mine;
  needed.count *= members.size();
  if (all.count != needed.count || all.type != needed.type || all.device != needed.device) {
    throw UsageError(cat("allgather needs ", describe(needed), " for the result, as each rank has ",
                         mine.count, ", but it was given ", describe(all), "."));
  }
  const std::size_t bytes = bytes_of(mine);
  std::byte* const own = start_of(all) + members.rank * bytes;
  const bool apart = !std::less()(start_of(mine), start_of(all) + bytes_of(all)) ||
                     !std::less()(start_of(all), start_of(mine) + bytes);
  if (!apart && mine.data != own) {
    throw UsageError(cat("the input of allgather overlaps its result, but is not part ",
                         members.rank, " of it, which is this rank's."));
  }
  run({OpKind::allgather, name_of(mine.type), mine, all, stream}, [&](Transport& transport) {
    if (apart) transport.device().copy(stream, own, mine.data, bytes);
    channel_->run({OpKind::allgather, bytes}, Arrays::all_gather(start_of(all), bytes, members),
                  all.device, stream);
  });
}

void ArrayCollectives::barrier() {
  const auto lock = enter();
  if (gpu_done_) channel_->guarded([&] { gpu_done_->synchronize(); });
  meet({OpKind::barrier, 0});
}

std::unique_lock<std::mutex> ArrayCollectives::enter() {
  if (getpid() != process_) {
    throw UsageError("a forked child cannot use its parent's communicator.");
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    throw UsageError(
        "two threads are in collectives of one communicator, so the ranks cannot tell their order. "
        "Make the calls from one thread at a time.");
  }
  if (closed_) std::rethrow_exception(closed_);
  if (channel_) channel_->check();
  return lock;
}

void ArrayCollectives::run(const Call& call, const std::function<void(Transport&)>& move) {
  const auto lock = enter();
  const bool gpu = on_gpu(call.input);
  const Header header(call.kind, call.input.count, call.detail + (gpu ? ", on a GPU" : ""));
  if (call.input.count == 0) return meet(header);
  if (gpu) check_gpu(call, header);
  meet(header);
  channel_->guarded([&] {
    Transport& transport = channel_->transport(call.input.device);
    // The last call may have been on another stream, and may still be using the bucket.
    if (gpu && gpu_done_) gpu_done_->block(call.stream);
    move(transport);
    if (!gpu) return;
    gpu_done_ = transport.device().record(call.stream);
    transport.ops().take_unchecked();  // the meeting has compared all that they follow from
  });
}

// Only an open GPU can check an address. So the first call meets twice: the ranks open their GPUs
// in between, and one that then refuses its arguments is still in step with the others.
void ArrayCollectives::check_gpu(const Call& call, const Header& header) {
  const char* name = call_of(header).operation;
  const DeviceId device = call.input.device;
  if (gpu_rounds_ > 0) {
    throw UsageError(
        cat(name, " on a GPU could deadlock with the buckets of a round that is under ",
            "way. Call it before the first ready() or after finish(), or use host ", "memory."));
  }
  if (gpu_.value_or(device) != device) {
    throw UsageError(cat(name, " was given memory on ", name_of(device),
                         ", but this rank's GPU is ", name_of(*gpu_),
                         ", as in its first collective."));
  }
  if (!gpu_) {
    meet(header);
    channel_->transport(device);
    gpu_ = device;
    close_at_exit();
  }
  Device& gpu = channel_->transport(device).device();
  for (const Buffer* buffer : {&call.input, &call.output}) {
    const DeviceId found = gpu.locate(buffer->data);
    if (found == device) continue;
    throw UsageError(cat(name, " was given ", describe(*buffer), ", but that memory is on ",
                         name_of(found), "."));
  }
  gpu.record(call.stream);  // which refuses a stream that is being captured
}

void ArrayCollectives::meet(const Header& header) {
  try {
    // The group owns this, so the channel must not own the group.
    const std::shared_ptr<Group> unowned(std::shared_ptr<void>(), &group_);
    if (!channel_) channel_ = std::make_unique<Channel>(unowned);
  } catch (const std::exception&) {
    closed_ = std::current_exception();
    throw;
  }
  channel_->run(header, {});
}

void ArrayCollectives::sum(Transport& transport, const Buffer& data, int divisor, Stream stream) {
  const std::size_t room = group_.scratch_bytes / 4;
  auto& bucket = buckets_[data.device];
  if (!bucket) {
    const BucketShape shape{room / size_of(DType::fp32), 1, DType::fp32};
    bucket = std::move(transport.allocate({&shape, 1}).front());
  }
  const std::byte* result = bucket->block().get();
  const DType type = *std::ranges::find(all_types, data.type, Buffer::type_for);
  for (std::size_t done = 0; done < bytes_of(data); done += room) {
    std::byte* const piece = start_of(data) + done;
    const std::size_t bytes = std::min(room, bytes_of(data) - done);
    const Reduction job{.memory = bucket.get(),
                        .spans = {{piece, 0, bytes / size_of(type)}},
                        .type = type,
                        .accumulate = Accumulate::fp32,
                        .divisor = divisor,
                        .pre = {transport.device().record(stream)}};
    transport.run(job.header(), job)->block(stream);
    transport.device().copy(stream, piece, result, bytes);
  }
}

// The group of init() is never destroyed, and the thread that watches NCCL would take the end of
// the CUDA runtime for a failure. That has registered its own handler by now, so this one runs
// first. A rank that fails must not wait for its GPU, which may be stuck.
void ArrayCollectives::close_at_exit() {
  using Weak = std::weak_ptr<ArrayCollectives>;
  const auto close = [](int status, void* pointer) {
    const auto self = std::unique_ptr<Weak>(static_cast<Weak*>(pointer))->lock();
    if (!self || status != 0 || getpid() != self->process_) return;
    const std::unique_lock lock(self->mutex_, std::try_to_lock);
    if (!lock) return;
    self->closed_ = std::make_exception_ptr(
        UsageError("the communicator has been closed, as the process is exiting."));
    self->gpu_done_.reset();
    self->buckets_.clear();
    self->channel_.reset();
  };
  on_exit(close, new Weak(weak_from_this()));
}

}  // namespace brigade
