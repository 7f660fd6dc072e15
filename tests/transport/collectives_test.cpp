// Each pattern of collective between hosts, at sizes on both sides of every limit.
#include "support/rig.h"
#include "support/thread_network.h"
#include "transport/channel.h"

namespace brigade::test {
namespace {

using Numbers = std::vector<std::int16_t>;

Numbers numbers(std::size_t count, int rank, int row = 0) {
  const Values values = integers(count, rank * 10 + row);
  return {values.begin(), values.end()};
}

Numbers sum_over(int ranks, std::size_t count, int row = 0) {
  Numbers total(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(total, numbers(count, rank, row), total.begin(), std::plus());
  }
  return total;
}

template <class In, class Out>
void add(ReduceKernel::Inputs inputs, ReduceKernel::Outputs outputs, std::size_t count,
         std::size_t /*ranks*/) {
  for (std::size_t i = 0; i < count; ++i) {
    int total = 0;
    for (const void* input : inputs) total += static_cast<const In*>(input)[i];
    static_cast<Out*>(outputs[0])[i] = static_cast<Out>(total);
  }
}

// With partials that are wider than the inputs, or with none.
Arrays sum(Pattern pattern, std::size_t count, std::vector<const void*> inputs,
           std::vector<void*> outputs, bool wide) {
  using std::int16_t;
  const auto plain = add<int16_t, int16_t>;
  return {pattern,
          count,
          std::move(inputs),
          std::move(outputs),
          0,
          wide ? ReduceKernel{plain, add<int16_t, int>, add<int, int16_t>, 2, 4}
               : ReduceKernel{plain, plain, plain, 2, 2}};
}

struct HostsRig {
  explicit HostsRig(Rank& rank) : channel(rank.group) {}

  void run(Arrays arrays) {
    const Header header(OpKind::barrier, arrays.count);
    channel.run(header, std::move(arrays));
  }

  Channel channel;
};

void run_on(const std::string& hosts, const std::shared_ptr<PostOffice>& post,
            const std::function<void(Rank&, HostsRig&)>& body) {
  run(hosts_platform(hosts.size() == 2 ? "a b" : hosts, post), static_cast<int>(hosts.size()),
      [&](Rank& rank) {
        rank.group->scratch_bytes = 16 << 10;
        HostsRig rig(rank);
        body(rank, rig);
      });
}

TEST_CASE("every collective between hosts is right, whatever the placement and the size") {
  const std::string hosts = GENERATE("ab", "abc", "abb", "abba", "abcabcaa", "abcdeb");
  const auto post = std::make_shared<PostOffice>();
  post->can_cancel = GENERATE(false, true);
  run_on(hosts, post, [](Rank& rank, HostsRig& rig) {
    const int n = rank.size();
    const int me = rank.id();
    for (const std::size_t count : {0, 1, 33, 150, 700, 2100, 30001, 5}) {
      const bool wide = count % 2 == 1;
      Numbers data = numbers(count, me);
      rig.run(sum(Pattern::allreduce, count, {data.data()}, {data.data()}, wide));
      rank.expect(data == sum_over(n, count), cat("the allreduce of ", count));

      const int root = static_cast<int>(count % n);
      data = numbers(count, me);
      rig.run(Arrays::broadcast(data.data(), 2 * count, root));
      rank.expect(data == numbers(count, root), cat("the broadcast of ", count));

      std::vector<Numbers> rows(n);
      std::vector<const void*> inputs(n);
      std::vector<void*> outputs(n);
      for (int r = 0; r < n; ++r) inputs[r] = (rows[r] = numbers(count, me, r)).data();
      rig.run(sum(Pattern::reduce_scatter, count, inputs, {rows[me].data()}, !wide));
      rank.expect(rows[me] == sum_over(n, count, me), cat("the reduce-scatter of ", count));

      for (int r = 0; r < n; ++r) outputs[r] = rows[r].data();
      rig.run({Pattern::all_gather,
               2 * count,
               {wide ? outputs[me] : (data = rows[me]).data()},
               outputs});
      for (int r = 0; r < n; ++r) {
        rank.expect(rows[r] == sum_over(n, count, r), cat("the all-gather of ", count));
      }
    }
  });
}

// docs/scaling.md counts on these.
TEST_CASE("a small allreduce takes one trip, and a large one moves 2 (H - 1) / H of its bytes") {
  const auto traffic = [](std::size_t count) {
    auto post = std::make_shared<PostOffice>();
    post->can_cancel = true;
    run_on("abcd", post, [&](Rank& /*rank*/, HostsRig& rig) {
      Numbers data(count);
      rig.run(sum(Pattern::allreduce, count, {data.data()}, {data.data()}, false));
    });
    return post;
  };
  const auto none = traffic(0);
  const auto small = traffic(64);
  CHECK(small->messages == none->messages);
  CHECK(small->messages.size() == 1);
  CHECK(small->bytes - none->bytes == 4 * 3 * 128);
  const auto large = traffic(1 << 16);
  CHECK(large->messages[Tag::notice] == none->messages[Tag::notice]);
  CHECK(large->bytes - none->bytes == 4 * (2 * 3 * (1U << 17) / 4));
}

TEST_CASE("memory that was lent to a network that cannot cancel is kept after a failure") {
  const auto post = std::make_shared<PostOffice>();
  post->can_cancel = GENERATE(false, true);
  run_on("ab", post, [&](Rank& rank, HostsRig& rig) {
    auto data = std::make_shared<Numbers>(5000 + rank.id());
    const std::weak_ptr<Numbers> watched = data;
    const auto lend = [&] {
      Arrays arrays = sum(Pattern::allreduce, data->size(), {data->data()}, {data->data()}, false);
      arrays.owner = std::exchange(data, nullptr);
      rig.run(std::move(arrays));
    };
    rank.expect_error<MismatchError>(lend, {"out of step"});
    rank.expect(watched.expired() == post->can_cancel, "it is freed only if that is safe");
  });
}

}  // namespace
}  // namespace brigade::test
