// One tensor's optimizer state: a count of steps, and up to four arrays of the tensor's size.
//
// It is for one thread at a time. Reading throws only if the Arena does.
#pragma once

#include <array>
#include <bitset>
#include <memory>
#include <vector>

#include "optimizer/arena.h"

namespace brigade::optimizer {

// As the fields of an Update.
enum Array : std::uint8_t { first, second, largest, master };
constexpr std::array all_arrays{first, second, largest, master};

// Tells whether two runs of host memory hold the same bytes.
std::uint64_t checksum_of_bytes(const void* data, std::size_t bytes);

struct Form {
  std::size_t count = 0;
  DType type{};
  std::bitset<all_arrays.size()> has{};

  std::size_t bytes(Slice slice) const { return slice.size() * size_of(type); }
  std::size_t all_bytes() const { return has.count() * bytes(whole()); }
  Slice whole() const { return {0, count}; }
};

class State {
 public:
  State(Form form, double steps) : form(form), steps(steps) {}
  virtual ~State() = default;

  // Copies elements of an array that it has into host memory. No peer takes part.
  virtual void read(Array array, Slice slice, void* values) const = 0;
  std::vector<std::byte> read(Array array) const;

  const Form form;
  double steps;                      // for other formulas than Adam: 1 once `first` has values
  std::int64_t weights_version = 0;  // for a caller that counts writes: as the last step left it
};

// Whole arrays on the host, as they come from a checkpoint. The next step makes a Share of it.
class WholeState final : public State {
 public:
  using Arrays = std::array<const void*, all_arrays.size()>;

  // `owner` keeps the arrays alive.
  WholeState(Form form, double steps, Arrays arrays, std::shared_ptr<void> owner);
  static std::shared_ptr<WholeState> copy_of(const State& state);

  void read(Array array, Slice slice, void* values) const override;
  std::uint64_t checksum() const;

 private:
  Arrays arrays_;
  std::shared_ptr<void> owner_;
};

// A state that is cut into a slice for each rank of an arena. This rank's slice is its share.
class Share final : public State {
 public:
  // Who made it, and for what. It serves for as long as a step asks for the same.
  struct Purpose {
    std::uint64_t updater = 0;
    DeviceId device{};
    bool whole = false;  // every rank was to have all of it

    bool operator==(const Purpose&) const = default;
  };

  // `ends` has the bytes that each rank's block holds so far, and grows by this state's.
  Share(Form form, Purpose purpose, std::uint64_t serial, std::vector<Slice> slices,
        std::span<std::size_t> ends);
  // Takes its place in the arena, which is zeroed, and this rank's values from `source`, if any.
  void fill(std::shared_ptr<Arena> arena, const State* source);
  // Goes on in the place of `copy`, which has the same slices and was filled from this.
  void move_to(const Share& copy);

  void read(Array array, Slice slice, void* values) const override;
  Arena& arena() const { return *arena_; }
  Slice own() const { return slices[arena_->rank()]; }
  // Of an element in the slice of `rank`, where Arena::start() has that.
  void* address(int rank, Array array, std::size_t element) const;

  const Purpose purpose;
  const std::uint64_t serial;       // tells it from its updater's other shares, alike on all ranks
  const std::vector<Slice> slices;  // by rank

 private:
  std::size_t offset(int rank, std::size_t array) const;

  std::vector<std::size_t> starts_;  // by rank
  std::shared_ptr<Arena> arena_;
};

}  // namespace brigade::optimizer
