// A rank of a job that knows only the public headers.
//
//   library-rank sum                                    prints its place, after a large sum
//   library-rank own-mpi                                the same, but it starts and ends MPI itself
//   library-rank forks                                  the same, after a child has tried to
//   library-rank sleeps|returns|differs RANK            what that rank does in place of the sum
//   library-rank record FOLDER STEPS_TAKEN LAST NAME    records the steps up to LAST
#include <brigade/brigade.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <thread>

namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

// The array is longer than the collectives' own memory.
void sum(const brigade::Communicator& world) {
  std::vector<double> values(600'001, world.rank() + 1);
  world.allreduce(values);
  const auto [least, most] = std::ranges::minmax(values);
  std::printf("rank %d of %d, local %d, sum %g to %g\n", world.rank(), world.size(),
              world.local_rank(), least, most);
}

// The mean gradient of NAME is step * (1.5, -3, 0) on two ranks. That of "b" is NaN in step 2.
void record(const brigade::Communicator& world, const Words& words) {
  const std::uint64_t taken = std::stoull(words.at(3));
  const std::string& name = words.at(5);
  brigade::Reducer reducer(world, {{name, 3}, {"b", 1, brigade::DType::fp64}, {"unused", 2}},
                           {.statistics_eps = 1e-8});
  brigade::Monitor monitor(reducer, words.at(2), taken);
  for (std::uint64_t step = taken + 1; step <= std::stoull(words.at(4)); ++step) {
    const auto scale = static_cast<float>(step * (world.rank() + 1));
    float gradient[] = {scale, -2 * scale, 0};
    double b = step == 2 ? NAN : 4;
    reducer.ready(0, {gradient, 3});
    reducer.ready(1, {&b, 1, brigade::DType::fp64});
    reducer.finish();
    monitor.record(step);
    monitor.log(step, name, scale / 4);
  }
}

void run(const Words& words) {
  const std::string& task = words.at(1);
#ifdef BRIGADE_HAS_MPI
  int level = 0;
  if (task == "own-mpi") MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
#endif
  const brigade::Communicator world = brigade::init();
  if (task == "record") return record(world, words);
  brigade::init().barrier();
  if (words.size() > 2 && world.rank() == std::stoi(words[2])) {
    if (task == "sleeps") std::this_thread::sleep_for(10min);
    if (task == "differs") world.barrier();
    return;
  }
  if (task == "forks" && fork() != 0) wait(nullptr);
  sum(world);
#ifdef BRIGADE_HAS_MPI
  if (task == "own-mpi") MPI_Finalize();
#endif
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv, argv + argc});
    return 0;
  } catch (const brigade::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
