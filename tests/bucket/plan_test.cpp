// Plans, the precision policy and the bucket's own state machine.
#include "bucket/plan.h"

#include <numeric>

#include "bucket/layout.h"
#include "bucket/precision.h"
#include "bucket/round.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

std::vector<TensorEntry> tensors(std::size_t number, std::size_t count = 10) {
  std::vector<TensorEntry> result(number);
  for (std::size_t i = 0; i < number; ++i) result[i] = {{cat("t", i), count}};
  return result;
}

Plan plan_of(const std::vector<TensorEntry>& entries, const Options& options) {
  std::vector<std::size_t> order(entries.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return make_plan(entries, order, options, [](DeviceId) { return 64; });
}

std::vector<std::size_t> sizes(const Plan& plan) {
  std::vector<std::size_t> result;
  for (const BucketPlan& bucket : plan) result.push_back(bucket.slots.size());
  return result;
}

template <class Call>
void require_refused(const Call& call, const std::string& words) {
  std::string message;
  try {
    call();
  } catch (const UsageError& error) {
    message = error.what();
  }
  INFO(message);
  REQUIRE(message.find(words) != std::string::npos);
}

TEST_CASE("split indices are inclusive ends, and the last part launches first") {
  const Plan plan = plan_of(tensors(50), {.bucket_splits = {{20, 35}}});
  REQUIRE(sizes(plan) == std::vector<std::size_t>{14, 15, 21});
  REQUIRE(plan[2].slots.front().tensor == 20);
}

TEST_CASE("split indices count the tensors that have no slot too") {
  auto entries = tensors(6);
  entries[1].planned = false;
  REQUIRE(sizes(plan_of(entries, {.bucket_splits = {{2}}})) == std::vector<std::size_t>{3, 2});
}

TEST_CASE("buckets are cut by count, or by bytes, where a large tensor stands alone") {
  auto entries = tensors(7);
  REQUIRE(sizes(plan_of(entries, {.bucket_tensors = 3})) == std::vector<std::size_t>{3, 3, 1});
  entries[3].count = 1000;
  REQUIRE(sizes(plan_of(entries, {.bucket_bytes = 80})) == std::vector<std::size_t>{2, 1, 1, 2, 1});
}

TEST_CASE("a bucket holds one type, and its slots are aligned in the wire type too") {
  auto entries = tensors(6, 33);
  for (const int i : {0, 2, 4}) entries[i].codec = &Codec::of(DType::bf16);
  const Plan plan = plan_of(entries, {});
  REQUIRE(sizes(plan) == std::vector<std::size_t>{3, 3});
  REQUIRE(plan[0].slots[1].offset == 48);
  REQUIRE(plan[1].codec->number_type() == DType::bf16);
  REQUIRE(plan[1].slots[1].offset == 64);
}

TEST_CASE("bad cuts and tensor lists are refused with their numbers") {
  const auto refused = [](const Options& options, const std::string& words) {
    require_refused([&] { BucketReducer::check(tensors(50), options); }, words);
  };
  refused({.bucket_bytes = 0}, "it is 0 bytes");
  refused({.bucket_bytes = -5}, "it is -5 bytes");
  refused({.bucket_tensors = 0}, "bucket_tensors must be positive");
  refused({.bucket_splits = {{35, 20}}}, "20 follows 35");
  refused({.bucket_splits = {{20, 20}}}, "20 follows 20");
  refused({.bucket_splits = {{50}}}, "holds 50, but the 50 tensors have the indices 0 to 49");
  refused({.bucket_splits = {{-1}}}, "holds -1");
  refused({.bucket_bytes = 1, .bucket_tensors = 1}, "both a bucket size and bucket_tensors");
  require_refused([] { BucketReducer::check({}, {}); }, "at least one tensor");
  require_refused([] { BucketReducer::check(std::vector(2, tensors(1)[0]), {}); }, "named \"t0\"");
  require_refused([] { BucketReducer::check(tensors(1, SIZE_MAX), {}); }, "the limit is");
}

TEST_CASE("the precision policy: allowed, denied, or the tensor's own type") {
  using enum DType;
  const auto wires = [](const Options& options) {
    std::vector<TensorEntry> entries{{{"body.weight", 1, fp32}},
                                     {{"body.norm", 1, bf16, {}, true}},
                                     {{"head[0]", 1, bf16}},
                                     {{"wide", 1, fp64}}};
    assign_wire_types(entries, options);
    std::vector<DType> types;
    types.reserve(entries.size());
    for (const TensorEntry& entry : entries) types.push_back(*entry.codec->number_type());
    return types;
  };
  REQUIRE(wires({}) == std::vector{fp32, bf16, bf16, fp64});
  REQUIRE(wires({.wire_dtype = fp16}) == std::vector{fp16, fp32, fp16, fp16});
  REQUIRE(wires({.wire_dtype = fp16, .wire_allow = {{"*.weight"}}}) ==
          std::vector{fp16, fp32, bf16, fp64});
  REQUIRE(wires({.wire_dtype = fp16, .wire_allow = {{"body.*"}}}) ==
          std::vector{fp16, fp16, bf16, fp64});
  REQUIRE(wires({.wire_dtype = fp16, .wire_deny = {"head[0]", "wide"}}) ==
          std::vector{fp16, fp32, fp32, fp64});
  REQUIRE(wires({.wire_deny = {"head*"}}) == std::vector{fp32, bf16, fp32, fp64});

  require_refused([&] { wires({.wire_dtype = fp32}); }, "must be fp16 or bf16, not fp32");
  require_refused([&] { wires({.wire_allow = {{"*"}}}); }, "without wire_dtype");
  require_refused([&] { wires({.wire_deny = {"tail*"}}); }, "\"tail*\" matches nothing");
  require_refused(
      [&] { wires({.wire_dtype = fp16, .wire_allow = {{"*"}}, .wire_deny = {"wide"}}); },
      "wide is in both");
}

TEST_CASE("a full bucket takes no more, and a partial one does not launch") {
  run(shm_platform(), 1, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({4, 4, 4, 4}), {.bucket_tensors = 2});
    for (const std::size_t t : {3, 2, 1}) reducer.ready(t, rank.gradient(Values(4, 1)));
    rank.expect(rank.releases == 2, "only the full bucket to have been reduced");
    rank.expect_error<UsageError>([&] { reducer.wait(1); }, {"bucket 1 still lacks t0"});
    reducer.ready(0, rank.gradient(Values(4, 1)));
    rank.expect_error<UsageError>([&] { reducer.ready(0, rank.gradient(Values(4, 5))); },
                                  {"t0 is already in bucket 1"});
    reducer.finish();
    rank.expect(rank.read(reducer.result(0), 4), Values(4, 1));
    rank.expect(rank.releases == 4, "each gradient to have been taken once");
  });
}

}  // namespace
}  // namespace brigade::test
