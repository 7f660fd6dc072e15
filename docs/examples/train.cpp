// Trains a small network on all ranks, with no Python and no call to MPI.
//
//   build/bin/example-train                        one rank
//   mpirun -np 2 build/bin/example-train runs/a    two, which record a run for `brigade report`
//
// The network, y = w2 . tanh(w1 x + b1) + b2, learns sin(3x). Each rank draws its own samples and
// makes two micro-batches a step.
#include <brigade/brigade.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <optional>
#include <random>
#include <vector>

namespace {

constexpr std::size_t hidden = 32;
constexpr int micro_batches = 2;
constexpr int batch = 16;
constexpr int steps = 3000;

enum Tensor : std::uint8_t { w1, b1, w2, b2 };
using Tensors = std::array<std::vector<float>, 4>;

Tensors zeros() {
  const std::vector<float> row(hidden);
  return {row, row, row, {0}};
}

// Returns the loss on fresh samples, and fills `gradients`.
float backward(const Tensors& weights, Tensors& gradients, std::mt19937& random) {
  gradients = zeros();
  float loss = 0;
  for (int sample = 0; sample < batch; ++sample) {
    const float x = std::uniform_real_distribution<float>(-1, 1)(random);
    std::array<float, hidden> h{};
    float error = weights[b2][0] - std::sin(3 * x);
    for (std::size_t j = 0; j < hidden; ++j) {
      h[j] = std::tanh(weights[w1][j] * x + weights[b1][j]);
      error += weights[w2][j] * h[j];
    }
    loss += error * error / batch;

    const float dy = 2 * error / (batch * micro_batches);
    gradients[b2][0] += dy;
    for (std::size_t j = 0; j < hidden; ++j) {
      const float dh = dy * weights[w2][j] * (1 - h[j] * h[j]);
      gradients[w2][j] += dy * h[j];
      gradients[b1][j] += dh;
      gradients[w1][j] += dh * x;
    }
  }
  return loss;
}

// Returns the last loss. `folder` may be null.
float train(const char* folder) {
  const brigade::Communicator world = brigade::init();
  brigade::Reducer reducer(world, {{"w1", hidden}, {"b1", hidden}, {"w2", hidden}, {"b2", 1}},
                           {.bucket_tensors = 2, .statistics_eps = 1e-8});
  std::optional<brigade::Monitor> monitor;
  if (folder != nullptr) monitor.emplace(reducer, folder);

  // Each rank has random numbers of its own, and all start from rank 0's weights.
  std::mt19937 random(world.rank());
  Tensors weights = zeros();
  for (float& w : weights[w1]) w = std::normal_distribution<float>(0, 2)(random);
  for (std::vector<float>& tensor : weights) world.broadcast(tensor);

  // It clips the gradients. Each rank of a host then updates a share of the weights, and gives the
  // others the result.
  brigade::Optimizer optimizer(
      reducer, {weights[w1].data(), weights[b1].data(), weights[w2].data(), weights[b2].data()},
      {.learning_rate = 0.01}, {.max_grad_norm = 1});

  float loss = 0;
  Tensors gradients;
  for (int step = 1; step <= steps; ++step) {
    loss = 0;
    for (int micro = 1; micro <= micro_batches; ++micro) {
      loss += backward(weights, gradients, random) / micro_batches;
      for (const Tensor t : {b2, w2, b1, w1}) {
        const brigade::Gradient gradient{gradients[t].data(), gradients[t].size()};
        if (micro < micro_batches) {
          reducer.accumulate(t, gradient);
        } else {
          reducer.ready(t, gradient);  // a bucket leaves as soon as it is full
        }
      }
    }
    reducer.finish();
    optimizer.step();

    if (step != 1 && step % 20 != 0) continue;
    world.allreduce({&loss, 1}, brigade::Reduce::mean);
    if (monitor) {
      monitor->record(step);
      monitor->log(step, "loss", loss);
    }
    if (world.rank() == 0 && (step == 1 || step % 500 == 0)) {
      std::printf("step %4d  loss %.5f\n", step, loss);
    }
  }
  return loss;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return train(argc > 1 ? argv[1] : nullptr) < 0.05F ? 0 : 1;
  } catch (const brigade::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;  // and the launcher ends the other ranks
  }
}
