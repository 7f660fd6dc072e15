// Fits a linear model on the GPUs of all ranks, with no Python and no call to MPI.
//
//   mpirun -np 2 build/bin/example-train-cuda
//
// The gradient's kernel, brigade's reductions and the update are all queued on one stream.
#include <brigade/brigade.h>

#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <vector>

namespace {

constexpr int width = 1 << 16;
constexpr int threads = 256;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

__global__ void initialize(float* weights, int seed) {
  const int i = blockIdx.x * threads + threadIdx.x;
  weights[i] = cosf(i + seed);
}

// Of (weight - sample)^2 / 2. Each rank's sample is off the truth, sin(i), by its own `error`.
__global__ void backward(const float* weights, float error, float* gradient, float* loss) {
  const int i = blockIdx.x * threads + threadIdx.x;
  gradient[i] = weights[i] - (sinf(i) + error);
  atomicAdd(loss, gradient[i] * gradient[i] / (2 * width));
}

// Returns the largest distance from the truth.
double train() {
  const brigade::Communicator world = brigade::init();
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  // A launcher may show each rank only its own.
  const auto gpu = brigade::DeviceId::cuda(gpus == 1 ? 0 : world.local_rank());
  brigade::Reducer reducer(world, {{"weights", width, brigade::DType::fp32, gpu}});
  check(cudaSetDevice(gpu.index));
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  float* weights = nullptr;
  float* loss = nullptr;
  check(cudaMalloc(&weights, width * sizeof(float)));
  check(cudaMalloc(&loss, sizeof(float)));

  initialize<<<width / threads, threads, 0, stream>>>(weights, world.rank());
  world.broadcast({weights, width, gpu}, 0, stream);
  brigade::Optimizer optimizer(
      reducer, {weights},
      {.algorithm = brigade::Hyperparameters::Algorithm::sgd, .learning_rate = 0.2},
      {.max_grad_norm = 100});

  // The errors cancel over the ranks, so only the mean gradient leads to the truth.
  const float error = world.rank() - (world.size() - 1) / 2.0F;
  for (int step = 1; step <= 100; ++step) {
    float* gradient = nullptr;
    check(cudaMallocAsync(&gradient, width * sizeof(float), stream));
    check(cudaMemsetAsync(loss, 0, sizeof(float), stream));
    backward<<<width / threads, threads, 0, stream>>>(weights, error, gradient, loss);
    check(cudaGetLastError());
    reducer.ready(0, {.data = gradient, .count = width, .stream = stream, .release = [=] {
                        cudaFreeAsync(gradient, stream);
                      }});
    reducer.finish(stream);  // the stream waits for the mean, and the host does not
    optimizer.step(stream);

    if (step != 1 && step % 20 != 0) continue;
    world.allreduce({loss, 1, gpu}, brigade::Reduce::mean, stream);
    float mean = 0;
    check(cudaStreamSynchronize(stream));
    check(cudaMemcpy(&mean, loss, sizeof mean, cudaMemcpyDeviceToHost));
    if (world.rank() == 0) std::printf("step %3d  loss %.5f\n", step, mean);
  }

  std::vector<float> learned(width);
  check(cudaStreamSynchronize(stream));
  check(cudaMemcpy(learned.data(), weights, width * sizeof(float), cudaMemcpyDeviceToHost));
  check(cudaFree(weights));
  check(cudaFree(loss));
  check(cudaStreamDestroy(stream));
  double worst = 0;
  for (int i = 0; i < width; ++i) {
    const double distance = std::abs(learned[i] - std::sin(i));
    if (std::isnan(distance) || distance > worst) worst = distance;
  }
  if (world.rank() == 0) std::printf("largest error %.1e\n", worst);
  return worst;
}

}  // namespace

int main() {
  try {
    return train() < 1e-4 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;  // and the launcher ends the other ranks
  }
}
