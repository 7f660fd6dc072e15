// The simulation's own rules: each is broken on purpose, beside a program that keeps it.
#include <thread>

#include "cuda/support.h"

namespace brigade::test {
namespace {

// Two streams of GPU 0, and some of its memory.
struct Card {
  Card() {
    cudaSetDevice(0);
    for (cudaStream_t& stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaMalloc(reinterpret_cast<void**>(&data), 64);
  }
  ~Card() {
    for (cudaStream_t stream : streams) cudaStreamDestroy(stream);
    cudaEventDestroy(event);
    cudaFree(data);
  }
  void write(int stream, int at = 0) const { cudaMemsetAsync(data + at, 1, 8, streams.at(stream)); }
  void read(int stream) const {
    cudaMemcpyAsync(data + 32 + 8 * static_cast<std::ptrdiff_t>(stream), data, 8, cudaMemcpyDefault,
                    streams.at(stream));
  }

  std::array<cudaStream_t, 2> streams{};
  cudaEvent_t event = nullptr;
  char* data = nullptr;
};

std::string reports_of(const std::function<void(Card&)>& program) {
  const simulation::Reports reports;
  std::jthread([&] {
    Card card;
    program(card);
  }).join();
  return reports.text();
}

void expect_report(const std::function<void(Card&)>& program,
                   const std::vector<std::string>& words) {
  const std::string text = reports_of(program);
  INFO(text);
  for (const std::string& word : words) CHECK(text.find(word) != std::string::npos);
}

TEST_CASE("accesses that no wait orders are reported with both sides, whatever has run") {
  expect_report([](Card& card) { card.write(0), card.read(1); },
                {"race", "cudaMemcpyAsync on stream", "reads what cudaMemsetAsync on stream"});
  expect_report([](Card& card) { card.read(0), card.write(1, 7); },
                {"race", "writes what cudaMemcpyAsync on stream"});
  expect_report(
      [](Card& card) {
        cudaEventRecord(card.event, card.streams[0]);  // too early
        card.write(0);
        cudaStreamWaitEvent(card.streams[1], card.event, 0);
        card.write(1);
      },
      {"race"});
}

TEST_CASE("reads, disjoint writes, events and the host's waits make no race") {
  CHECK(reports_of([](Card& card) { card.read(0), card.read(1); }).empty());
  CHECK(reports_of([](Card& card) { card.write(0), card.write(1, 8); }).empty());
  CHECK(reports_of([](Card& card) {
          card.write(0);
          cudaEventRecord(card.event, card.streams[0]);
          cudaStreamWaitEvent(card.streams[1], card.event, 0);
          card.read(1);
          cudaStreamSynchronize(card.streams[1]);
          card.write(0);
        }).empty());
}

TEST_CASE("an address that a kernel may not use is reported with its owner") {
  expect_report([](Card& card) { card.write(0, 60); }, {"writes memory beyond its allocation"});
  expect_report(
      [](Card& card) {
        cudaFree(card.data);
        card.read(0);
      },
      {"cudaMemcpyAsync", "reads memory that cudaFree has freed"});
  expect_report(
      [](Card& card) {
        card.read(0);
        cudaFreeAsync(card.data, card.streams[1]);
      },
      {"race", "cudaFreeAsync", "writes what cudaMemcpyAsync"});
  expect_report(
      [](Card& card) {
        cudaSetDevice(1);
        cudaMemsetAsync(card.data, 0, 8, nullptr);
      },
      {"of GPU 1 writes memory of GPU 0"});
}

TEST_CASE("memory starts as NaN, and work waits for the host to ask") {
  std::array<float, 2> seen{};
  reports_of([&](Card& card) {
    float* pinned = nullptr;
    cudaHostAlloc(reinterpret_cast<void**>(&pinned), sizeof(float), 0);
    *pinned = 1;
    cudaMemcpyAsync(pinned, card.data, sizeof(float), cudaMemcpyDefault, card.streams[0]);
    seen[0] = *pinned;
    cudaStreamSynchronize(card.streams[0]);
    seen[1] = *pinned;
    cudaFreeHost(pinned);
  });
  CHECK(seen[0] == 1);
  CHECK(std::isnan(seen[1]));
}

}  // namespace
}  // namespace brigade::test
