#include "optimizer/state.h"

#include <cstring>
#include <utility>

#include "kernels/checksum.h"

namespace brigade::optimizer {
namespace {

Form form_of(std::size_t count, DType type, const WholeState::Arrays& arrays) {
  Form form{count, type};
  for (const Array array : all_arrays) form.has[array] = arrays[array] != nullptr;
  return form;
}

}  // namespace

std::vector<std::byte> State::read(Array array) const {
  std::vector<std::byte> values(form.has[array] ? form.bytes(form.whole()) : 0);
  if (!values.empty()) read(array, form.whole(), values.data());
  return values;
}

WholeState::WholeState(std::size_t count, DType type, double steps, Arrays arrays,
                       std::shared_ptr<void> owner)
    : State(form_of(count, type, arrays), steps), arrays_(arrays), owner_(std::move(owner)) {}

std::shared_ptr<WholeState> WholeState::copy_of(const State& state) {
  const auto copies = std::make_shared<std::array<std::vector<std::byte>, all_arrays.size()>>();
  Arrays arrays{};
  for (const Array array : all_arrays) {
    const auto& copy = (*copies)[array] = state.read(array);
    if (!copy.empty()) arrays[array] = copy.data();
  }
  return std::make_shared<WholeState>(state.form.count, state.form.type, state.steps, arrays,
                                      copies);
}

void WholeState::read(Array array, Slice slice, void* values) const {
  const auto* start = static_cast<const std::byte*>(arrays_[array]) + form.bytes({0, slice.begin});
  std::memcpy(values, start, form.bytes(slice));
}

std::uint64_t WholeState::checksum() const {
  std::uint64_t sum = 1;
  for (const void* array : arrays_) {
    sum = mix(sum, array != nullptr ? brigade::checksum({array, form.type}, 0, form.count) : 0);
  }
  return sum;
}

Share::Share(Form form, Purpose purpose, std::vector<Slice> slices, std::span<std::size_t> ends)
    : State(form, 0),
      purpose(purpose),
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
  if (source == nullptr) return;
  steps = source->steps;
  std::vector<std::byte> values(form.bytes(own()));
  for (const Array array : all_arrays) {
    if (values.empty() || !source->form.has[array]) continue;
    source->read(array, own(), values.data());
    arena_->write({offset(arena_->rank(), array), values.size()}, values.data());
  }
}

void* Share::own(Array array) const {
  return form.has[array] ? arena_->own() + offset(arena_->rank(), array) : nullptr;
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
