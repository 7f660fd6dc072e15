#include "optimizer/state.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/checksum.h"

namespace brigade::optimizer {

// Four sums in turn, so that the multiplications overlap and the memory sets the pace.
std::uint64_t checksum_of_bytes(const void* data, std::size_t bytes) {
  std::array<std::uint64_t, 4> sums{};
  const auto add = [&](std::size_t at, std::size_t size) {
    std::array<std::uint64_t, 4> words{};
    std::memcpy(words.data(), static_cast<const std::byte*>(data) + at, size);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += mix(at, words[i]);
  };
  const std::size_t rest = bytes % sizeof sums;
  for (std::size_t at = 0; at < bytes - rest; at += sizeof sums) add(at, sizeof sums);
  if (rest > 0) add(bytes - rest, rest);
  return std::accumulate(sums.begin(), sums.end(), std::uint64_t{bytes}, mix);
}

std::vector<std::byte> State::read(Array array) const {
  std::vector<std::byte> values(form.has[array] ? form.bytes(form.whole()) : 0);
  if (!values.empty()) read(array, form.whole(), values.data());
  return values;
}

WholeState::WholeState(Form form, double steps, Arrays arrays, std::shared_ptr<void> owner)
    : State(form, steps), arrays_(arrays), owner_(std::move(owner)) {}

std::shared_ptr<WholeState> WholeState::copy_of(const State& state) {
  const auto copies = std::make_shared<std::array<std::vector<std::byte>, all_arrays.size()>>();
  Arrays arrays{};
  for (const Array array : all_arrays) {
    arrays[array] = ((*copies)[array] = state.read(array)).data();
  }
  return std::make_shared<WholeState>(state.form, state.steps, arrays, copies);
}

void WholeState::read(Array array, Slice slice, void* values) const {
  if (slice.size() == 0) return;
  const auto* start = static_cast<const std::byte*>(arrays_[array]) + form.bytes({0, slice.begin});
  std::memcpy(values, start, form.bytes(slice));
}

std::uint64_t WholeState::checksum() const {
  std::uint64_t sum = 1;
  for (const Array array : all_arrays) {
    sum =
        mix(sum, form.has[array] ? checksum_of_bytes(arrays_[array], form.bytes(form.whole())) : 0);
  }
  return form.has.any() ? sum : 1;
}

Share::Share(Form form, Purpose purpose, std::uint64_t serial, std::vector<Slice> slices,
             std::span<std::size_t> ends)
    : State(form, 0),
      purpose(purpose),
      serial(serial),
      slices(std::move(slices)),
      starts_(ends.begin(), ends.end()) {
  for (int rank = 0; rank < std::ssize(ends); ++rank) ends[rank] = offset(rank, all_arrays.size());
}

// The arrays that it has lie in a row, each in whole cache lines.
std::size_t Share::offset(int rank, std::size_t array) const {
  const std::size_t before = (form.has << (all_arrays.size() - array)).count();
  return starts_[rank] + before * ((form.bytes(slices[rank]) + 63) / 64 * 64);
}

void Share::fill(std::shared_ptr<Arena> arena, const State* source) {
  arena_ = std::move(arena);
  arena_->placed_bytes += form.all_bytes();
  if (source == nullptr) return;
  steps = source->steps;
  std::vector<std::byte> values(form.bytes(own()));
  for (const Array array : all_arrays) {
    if (values.empty() || !source->form.has[array]) continue;
    source->read(array, own(), values.data());
    arena_->write({offset(arena_->rank(), array), values.size()}, values.data());
  }
}

void Share::move_to(const Share& copy) {
  starts_ = copy.starts_;
  arena_ = copy.arena_;
}

void* Share::address(int rank, Array array, std::size_t element) const {
  return arena_->start(rank) + offset(rank, array) + form.bytes({slices[rank].begin, element});
}

void Share::read(Array array, Slice slice, void* values) const {
  for (int rank = 0; rank < std::ssize(slices); ++rank) {
    const Slice common{std::max(slice.begin, slices[rank].begin),
                       std::min(slice.end, slices[rank].end)};
    if (common.begin >= common.end) continue;
    const std::size_t from = offset(rank, array) + form.bytes({slices[rank].begin, common.begin});
    arena_->read(rank, {from, form.bytes(common)},
                 static_cast<std::byte*>(values) + form.bytes({slice.begin, common.begin}));
  }
}

}  // namespace brigade::optimizer
