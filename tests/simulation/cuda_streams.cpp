// CUDA's streams, events and graphs.
#include "simulation/machine.h"

using namespace brigade::simulation;

// As on a GPU, one that was never recorded has passed, and a wait holds the record of its time.
struct CUevent_st {
  int gpu = 0;
  bool timed = false;
  std::shared_ptr<Point> point{};
};

namespace {

// A host that keeps asking is as good as one that waits.
constexpr int patient_polls = 4;

cudaError_t poll(Machine& machine, Point& point) {
  if (point.graph != nullptr) return noted(cudaErrorCapturedEvent);
  if (!point.passed && machine.frozen == 0 && ++point.polls >= patient_polls) {
    machine.run_until([&] { return point.passed; });
  }
  if (!point.passed) return cudaErrorNotReady;
  machine.host.join(point.clock);
  return noted(machine.sticky);
}

}  // namespace

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  SIMULATION_ENTER(machine);
  machine->gpu();
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  SIMULATION_ENTER(machine);
  *stream = &machine->make_stream(machine->gpu());
  (*stream)->priority = priority;
  (*stream)->blocking = flags != cudaStreamNonBlocking;
  if ((*stream)->blocking) ++machine->counts().blocking_streams;
  ++machine->live_objects;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

// Its work goes on.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  SIMULATION_ENTER(machine);
  --machine->live_objects;
  stream->destroyed = true;
  if (!stream->lane) machine->streams.remove_if([&](auto& other) { return &other == stream; });
  return cudaSuccess;
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  SIMULATION_ENTER(machine);
  *priority = machine->stream(stream).priority;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  SIMULATION_ENTER(machine);
  ++machine->counts().waits;
  return machine.wait(machine->record(machine->stream(stream)));
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  SIMULATION_ENTER(machine);
  const CUstream_st& stream = machine->stream(handle);
  if (!stream.queue.empty()) return cudaErrorNotReady;
  machine->host.join(stream.clock);
  return noted(machine->sticky);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  SIMULATION_ENTER(machine);
  CUstream_st& stream = machine->stream(handle);
  if (!event->point) return cudaSuccess;
  if (stream.graph != nullptr && event->point->graph == nullptr) {
    return noted(cudaErrorStreamCaptureIsolation);
  }
  machine->wait_for(stream, event->point);
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  SIMULATION_ENTER(machine);
  *event = new CUevent_st{machine->gpu(), (flags & cudaEventDisableTiming) == 0};
  ++machine->counts().events;
  ++machine->live_objects;
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  SIMULATION_ENTER(machine);
  delete event;
  --machine->live_objects;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  SIMULATION_ENTER(machine);
  CUstream_st& stream = machine->stream(handle);
  if (event->gpu != stream.gpu) return noted(cudaErrorInvalidResourceHandle);
  event->point = machine->record(stream);
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  SIMULATION_ENTER(machine);
  return event->point ? poll(*machine, *event->point) : cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  SIMULATION_ENTER(machine);
  ++machine->gpus[event->gpu].counts.waits;
  return event->point ? machine.wait(std::shared_ptr(event->point)) : cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  SIMULATION_ENTER(machine);
  if (!start->timed || !end->timed || !start->point || !end->point) {
    return noted(cudaErrorInvalidResourceHandle);
  }
  if (!start->point->passed || !end->point->passed) return cudaErrorNotReady;
  const auto between = end->point->time - start->point->time;
  *milliseconds = std::chrono::duration<float, std::milli>(between).count();
  return cudaSuccess;
}

// Graphs. One replays on a single stream, and is never freed.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode mine = cudaStreamCaptureModeGlobal;
  std::swap(mine, *mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  SIMULATION_ENTER(machine);
  static auto* graphs = new std::deque<CUgraph_st>;
  machine->stream(stream).graph = &graphs->emplace_back(CUgraph_st{{}, graphs->size() + 1});
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  SIMULATION_ENTER(machine);
  *graph = machine->stream(stream).graph;
  for (CUstream_st& joined : machine->streams) {
    if (joined.graph == *graph) joined.graph = nullptr;
  }
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  SIMULATION_ENTER(machine);
  const bool captured = machine->stream(stream).graph != nullptr;
  *status = captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* count) {
  if (const cudaError_t error = cudaStreamIsCapturing(stream, status)) return error;
  CUgraph_st* captured = Locked()->stream(stream).graph;
  if (id != nullptr && captured != nullptr) *id = captured->id;
  if (graph != nullptr) *graph = captured;
  if (nodes != nullptr) *nodes = nullptr;
  if (count != nullptr) *count = 0;
  return cudaSuccess;
}
#endif
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, std::size_t* count) {
  *count = graph->tasks.size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *instance = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  SIMULATION_ENTER(machine);
  for (const Task& task : reinterpret_cast<cudaGraph_t>(instance)->tasks) {
    machine->push(machine->stream(stream), task);
  }
  return noted(machine->sticky);
}
cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t /*instance*/) { return cudaSuccess; }
