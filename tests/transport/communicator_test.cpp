// A communicator's collectives, the same on every device and transport.
#include <latch>
#include <thread>
#include <utility>

#include "support/rig.h"

namespace brigade::test {
namespace {

// The longest is several times the rig's scratch memory, in any type.
constexpr std::array<std::size_t, 4> lengths{0, 1, 77, 2501};

// An array on the rank's device, with one more element behind it that no call may touch.
class Guarded {
 public:
  Guarded(Rank& rank, Values values, DType type = DType::fp32)
      : rank_(rank), count_(values.size()), type_(type) {
    values.push_back(guard);
    data_ = static_cast<std::byte*>(rank.gradient(values, type).data);
  }

  Buffer part(std::size_t first, std::size_t count) const {
    return {data_ + first * size_of(type_), count, type_, rank_.device->id()};
  }
  Buffer all() const { return part(0, count_); }

  void expect(Values values) const {
    values.push_back(guard);
    rank_.expect(rank_.read(data_, count_ + 1, type_), values);
  }

 private:
  static constexpr double guard = 96;
  Rank& rank_;
  std::size_t count_;
  DType type_;
  std::byte* data_;
};

// What the ranks' values come to, before any rounding.
template <class T, class Make>
std::vector<T> combined(int ranks, Reduce reduce, const Make& values_of) {
  std::vector<T> result = values_of(0);
  for (int rank = 1; rank < ranks; ++rank) {
    const std::vector<T> values = values_of(rank);
    for (std::size_t i = 0; i < result.size(); ++i) {
      if (reduce == Reduce::min) result[i] = std::min(result[i], values[i]);
      if (reduce == Reduce::max) result[i] = std::max(result[i], values[i]);
      if (reduce != Reduce::sum) continue;
      if constexpr (std::is_integral_v<T>) {
        __builtin_add_overflow(result[i], values[i], &result[i]);
      } else {
        result[i] += values[i];
      }
    }
  }
  return result;
}

void check_floats(Rank& rank, DType type, std::size_t length) {
  const auto values_of = [&](int id) { return integers(length, id); };
  for (const Reduce reduce : {Reduce::sum, Reduce::mean, Reduce::min, Reduce::max}) {
    const Guarded array(rank, values_of(rank.id()), type);
    rank.communicator().allreduce(array.all(), reduce, rank.stream());
    array.expect(reduce == Reduce::mean ? mean_over(rank.size(), values_of, type)
                                        : combined<double>(rank.size(), reduce, values_of));
  }
}

// The values use every bit, so sums wrap around, and a detour through doubles would show.
template <class T>
void check_integers(Rank& rank, std::size_t length) {
  const auto values_of = [&](int id) {
    std::vector<T> values(length);
    std::uint64_t bits = id;
    for (T& value : values) value = static_cast<T>(bits = (bits + 1) * 0x9e3779b97f4a7c15);
    return values;
  };
  const std::size_t bytes = length * sizeof(T);
  const auto block = rank.device->allocate(bytes);
  for (const Reduce reduce : {Reduce::sum, Reduce::min, Reduce::max}) {
    std::vector<T> values = values_of(rank.id());
    rank.device->copy(rank.stream(), block.get(), values.data(), bytes);
    rank.communicator().allreduce({reinterpret_cast<T*>(block.get()), length, rank.device->id()},
                                  reduce, rank.stream());
    rank.device->copy(rank.stream(), values.data(), block.get(), bytes);
    rank.device->record(rank.stream())->synchronize();
    rank.expect(values == combined<T>(rank.size(), reduce, values_of),
                cat("reduction ", static_cast<int>(reduce), " of ", length, " integers of ",
                    sizeof(T), " bytes"));
  }
}

void check_broadcast(Rank& rank, DType type, std::size_t length) {
  for (int root = 0; root < rank.size(); ++root) {
    const Guarded array(rank, integers(length, rank.id()), type);
    rank.communicator().broadcast(array.all(), root, rank.stream());
    array.expect(integers(length, root));
  }
}

// The input of one lies outside its result, and that of the other inside.
void check_allgather(Rank& rank, DType type, std::size_t length) {
  const Values mine = integers(length, rank.id());
  Values all;
  for (int id = 0; id < rank.size(); ++id) {
    for (const double value : integers(length, id)) all.push_back(value);
  }
  Values start(all.size());
  const Guarded input(rank, mine, type);
  const Guarded apart(rank, start, type);
  std::copy_n(mine.data(), length, start.data() + rank.id() * length);
  const Guarded in_place(rank, start, type);

  const Communicator world = rank.communicator();
  world.allgather(input.all(), apart.all(), rank.stream());
  world.allgather(in_place.part(rank.id() * length, length), in_place.all(), rank.stream());
  input.expect(mine);
  apart.expect(all);
  in_place.expect(all);
}

TEST_CASE("collectives give every rank the exact result, for each type and length") {
  run_everywhere(GENERATE(1, 2, 3), [](Rank& rank) {
    for (const std::size_t length : lengths) {
      for (const DType type : oracle::kTypes) check_floats(rank, type, length);
      check_integers<std::int32_t>(rank, length);
      check_integers<std::int64_t>(rank, length);
      check_integers<std::uint32_t>(rank, length);
      check_integers<std::uint64_t>(rank, length);
      for (const DType type : {DType::fp64, DType::bf16}) {
        check_broadcast(rank, type, length);
        check_allgather(rank, type, length);
      }
    }
  });
}

// In bf16, 256 + 1 is 256. In fp16, 40000 + 40000 is infinite.
TEST_CASE("a collective adds 16-bit values in fp32, and doubles as doubles") {
  run_everywhere(3, [](Rank& rank) {
    const Guarded fine(rank, Values(300, 1 + 0x1p-40), DType::fp64);
    rank.communicator().allreduce(fine.all(), Reduce::sum, rank.stream());
    fine.expect(Values(300, 3 + 0x3p-40));
    const Guarded small(rank, Values(300, rank.id() == 0 ? 256 : 1), DType::bf16);
    rank.communicator().allreduce(small.all(), Reduce::sum, rank.stream());
    small.expect(Values(300, 258));
    const Guarded large(rank, Values(300, 40000), DType::fp16);
    rank.communicator().allreduce(large.all(), Reduce::mean, rank.stream());
    large.expect(Values(300, 40000));
  });
}

TEST_CASE("collectives take the host's containers and structs, and there a NaN is never lost") {
  run_everywhere(3, [](Rank& rank) {
    const Communicator world = rank.communicator();
    struct Triple {
      char letters[3];
    };
    const Triple mine{{'a', static_cast<char>('0' + rank.id()), 'z'}};
    std::array<Triple, 3> all{};
    world.allgather({&mine, 1}, all);
    rank.expect(std::string(reinterpret_cast<char*>(all.data()), 9) == "a0za1za2z", "all structs");

    for (const Reduce reduce : {Reduce::sum, Reduce::min, Reduce::max}) {
      Values values(3, 1);
      values[rank.id()] = oracle::kNan;
      world.allreduce(std::span(values), reduce);
      rank.expect(values, Values(3, oracle::kNan));
    }
  });
}

TEST_CASE("a collective's barrier holds every rank until the last has come") {
  for (const Platform& platform : platforms()) {
    std::atomic<int> arrivals = 0;
    run(platform, 3, [&](Rank& rank) {
      for (int late = 0; late < 3; ++late) {
        if (rank.id() == late) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        ++arrivals;
        rank.communicator().barrier();
        rank.expect(arrivals >= 3 * (late + 1), "every rank to have come");
      }
    });
  }
}

// Each rank has launched another number of buckets, and rank 0 waits for one first.
TEST_CASE("collectives on the host may come anywhere in a round") {
  run_everywhere(3, [](Rank& rank) {
    const Communicator world = rank.communicator();
    Reducer reducer(world, rank.specs({900, 900, 900}), {.bucket_tensors = 1});
    for (int step = 0; step < 3; ++step) {
      const auto values_of = [&](int id) { return integers(900, step * 3 + id); };
      for (int t = 2; t >= 0; --t) {
        reducer.ready(t, rank.gradient(values_of(rank.id())));
        if (t == 2 && rank.id() == 0) reducer.wait(2, rank.stream());
        if (t != (rank.id() + step) % 3) continue;
        Values sums = values_of(rank.id());
        world.allreduce(sums);
        rank.expect(sums, combined<double>(3, Reduce::sum, values_of));
      }
      reducer.finish(rank.stream());
      check_floats(rank, DType::fp32, 900);
      for (int t = 0; t < 3; ++t) {
        rank.expect(rank.read(reducer.result(t), 900), mean_over(3, values_of));
      }
    }
  });
}

TEST_CASE("a collective refuses bad arguments, and the communicator goes on") {
  run_everywhere(2, [](Rank& rank) {
    const Communicator world = rank.communicator();
    const auto refused = [&](const std::string& words, const std::function<void()>& call) {
      rank.expect_error<UsageError>(call, {words});
    };
    std::array<float, 4> floats{};
    std::array<double, 4> doubles{};
    std::array<std::int16_t, 4> shorts{};
    std::array<int, 4> ints{};
    float* const data = floats.data();
    if (rank.id() == 1) {
      refused("from 0 to 1, but it is 2", [&] { world.broadcast(floats, 2); });
      refused("but it is -1", [&] { world.broadcast(floats, -1); });
      refused("4 x fp32 on cpu at a null", [&] { world.broadcast({(float*)nullptr, 4}); });
      refused("count negative", [&] { world.broadcast({data, ~std::size_t{0}}); });
      refused("not aligned", [&] { world.broadcast({(char*)data + 1, 1, DType::fp32}); });
      refused("are const", [&] { world.broadcast(std::as_const(floats)); });
      refused("with a stream", [&] { world.broadcast(floats, 0, data); });
      refused("bf16 was given a pointer", [&] { world.broadcast({data, 4, DType::bf16}); });
      refused("fp32 was given a pointer", [&] { world.broadcast({ints.data(), 4, DType::fp32}); });
      refused("fp64 was given", [&] { world.broadcast({shorts.data(), 4, DType::fp64}); });
      refused("integers of 32 or 64 bits", [&] { world.allreduce(shorts); });
      refused("mean of int32", [&] { world.allreduce(ints, Reduce::mean); });
      refused("needs 2 x fp32", [&] { world.allgather({data, 1}, {data + 1, 3}); });
      refused("given 4 x fp64", [&] { world.allgather({data, 2}, doubles); });
      refused("is not part 1", [&] { world.allgather({data, 2}, floats); });
      refused("is not part 1", [&] { world.allgather({data + 1, 2}, floats); });
    }
    check_floats(rank, DType::fp32, 4);
  });
}

TEST_CASE("ranks in different collectives are all told both sides, and no data moves") {
  using Call = std::function<void(const Communicator&, float*)>;
  const auto differ = [](const std::string& words, const Call& odd_call) {
    run(platforms().front(), 3, [&](Rank& rank) {
      const Communicator world = rank.communicator();
      std::vector<float> data(6, static_cast<float>(rank.id()));
      const auto call = [&] {
        rank.id() == 1 ? odd_call(world, data.data()) : world.broadcast({data.data(), 2});
      };
      rank.expect_error<MismatchError>(call, {"broadcast #0 (2 x fp32 from 0)", words});
      rank.expect(Values(data.begin(), data.end()), Values(6, rank.id()));
      rank.expect_error<MismatchError>([&] { world.barrier(); }, {words});
    });
  };
  differ("(3 x fp32 from 0)", [](auto& world, float* data) { world.broadcast({data, 3}); });
  differ("from 2)", [](auto& world, float* data) { world.broadcast({data, 2}, 2); });
  differ("(2 x int32", [](auto& world, float* data) { world.broadcast({(int*)data, 2}); });
  differ("rank 1 is in broadcast", [](auto& world, float* data) { world.broadcast({data, 0}); });
  differ("(2 x fp32, sum)", [](auto& world, float* data) { world.allreduce({data, 2}); });
  differ("is in barrier", [](auto& world, float*) { world.barrier(); });
  differ("on a GPU", [](auto& world, float* data) {
    world.broadcast({data, 2, DeviceId::cuda(1)});
  });

  // The last platform has the longest way: within hosts, and between them.
  run(platforms().back(), 3, [](Rank& rank) {
    const Guarded array(rank, {1});
    const Reduce reduce = rank.id() == 0 ? Reduce::min : Reduce::max;
    rank.expect_error<MismatchError>(
        [&] { rank.communicator().allreduce(array.all(), reduce, rank.stream()); },
        {"fp32, min", "fp32, max"});
  });
}

TEST_CASE("a rank that skips the first collective and makes its reducer is out of step") {
  run(platforms().front(), 2, [](Rank& rank) {
    const auto call = [&] {
      if (rank.id() == 0) rank.communicator().barrier();
      Reducer(rank.communicator(), rank.specs({1}));
    };
    rank.expect_error<MismatchError>(call, {"rank 0 is in barrier"});
  });
}

// Whichever of rank 0's threads comes first stays in its barrier, as rank 1 has yet to come.
TEST_CASE("a second thread is refused while one is in a collective") {
  std::latch refused(1);
  run(platforms().front(), 2, [&](Rank& rank) {
    const Communicator world = rank.communicator();
    if (rank.id() == 1) {
      refused.wait();
      return world.barrier();
    }
    std::string message;
    const auto call = [&] {
      try {
        world.barrier();
      } catch (const Error& error) {
        message = error.what();
        refused.count_down();
      }
    };
    std::thread second(call);
    call();
    second.join();
    rank.expect(message.starts_with("two threads are in collectives"), message);
  });
}

}  // namespace
}  // namespace brigade::test
