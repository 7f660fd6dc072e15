// Fits a linear model on the GPUs of all ranks, with no Python.
//
//   mpirun -np 2 build/bin/example-train-cuda
//
// A step only queues work: the gradient's kernel, brigade's reduction, and then the update.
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

// Of (weight - sample)^2 / 2. Each rank's sample is off the truth, sin(i), by its own `error`.
__global__ void backward(const float* weights, float error, float* gradient) {
  const int i = blockIdx.x * threads + threadIdx.x;
  gradient[i] = weights[i] - (sinf(i) + error);
}

__global__ void update(float* weights, const float* gradient) {
  const int i = blockIdx.x * threads + threadIdx.x;
  weights[i] -= 0.2F * gradient[i];
}

// The GPU of this rank's place on its host, or the only one that it sees.
int choose_gpu() {
  MPI_Comm host;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  int local_rank = 0;
  MPI_Comm_rank(host, &local_rank);
  MPI_Comm_free(&host);
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  return gpus == 1 ? 0 : local_rank;
}

// Returns the largest distance from the truth.
double train() {
  const brigade::Communicator world = brigade::mpi_communicator(MPI_COMM_WORLD);
  const int gpu = choose_gpu();
  brigade::Reducer reducer(
      world, {{"weights", width, brigade::DType::fp32, brigade::DeviceId::cuda(gpu)}});
  check(cudaSetDevice(gpu));
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  float* weights = nullptr;
  check(cudaMalloc(&weights, width * sizeof(float)));
  check(cudaMemsetAsync(weights, 0, width * sizeof(float), stream));

  // The errors cancel over the ranks, so only the mean gradient leads to the truth.
  const float error = world.rank() - (world.size() - 1) / 2.0F;
  for (int step = 0; step < 100; ++step) {
    float* gradient = nullptr;
    check(cudaMallocAsync(&gradient, width * sizeof(float), stream));
    backward<<<width / threads, threads, 0, stream>>>(weights, error, gradient);
    reducer.ready(0, {.data = gradient, .count = width, .stream = stream, .release = [=] {
                        cudaFreeAsync(gradient, stream);
                      }});
    reducer.finish(stream);  // the stream waits for the mean, and the host does not
    update<<<width / threads, threads, 0, stream>>>(weights,
                                                    static_cast<float*>(reducer.result(0)));
    check(cudaGetLastError());
  }

  std::vector<float> learned(width);
  check(cudaStreamSynchronize(stream));
  check(cudaMemcpy(learned.data(), weights, width * sizeof(float), cudaMemcpyDeviceToHost));
  check(cudaFree(weights));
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

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  try {
    const bool learned = train() < 1e-4;
    MPI_Finalize();
    return learned ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return MPI_Abort(MPI_COMM_WORLD, 1);
  }
}
