#include "kernels/cpu/kernels.h"

#include <cstring>

#include "kernels/cpu/pass.h"

namespace brigade::cpu {
namespace {

void run(const Pass& pass) {
  const std::size_t done = run_vectors(pass);
  if (done < pass.count) run_scalars(pass, done);
}

// Copies, unless `destination` is null, and measures on the way.
void copy(const void* source, void* destination, DType type, std::size_t count, Probe probe) {
  if (count == 0 || (destination == nullptr && probe.into == nullptr)) return;
  // Past a page, the pass's prefetching makes it faster than memcpy.
  if (probe.into == nullptr && count * size_of(type) <= 4096) {
    std::memcpy(destination, source, count * size_of(type));
    return;
  }
  run({.inputs = {&source, 1},
       .outputs = {&destination, destination != nullptr ? 1U : 0U},
       .input_type = type,
       .output_type = type,
       .count = count,
       .local = probe,
       .verbatim = true});
}

}  // namespace

void pack(const Pack& job) {
  const bool both_probes = job.before.into != nullptr && job.after.into != nullptr;
  if (job.source_type == job.destination_type && job.divisor == 1 && !both_probes) {
    copy(job.source, job.source == job.destination ? nullptr : job.destination, job.source_type,
         job.count, job.before.into != nullptr ? job.before : job.after);
    return;
  }
  run({.inputs = {&job.source, 1},
       .outputs = {&job.destination, 1},
       .input_type = job.source_type,
       .output_type = job.destination_type,
       .count = job.count,
       .divisor = job.divisor,
       .local = job.before,
       .reduced = job.after});
}

void sum(const Sum& job) {
  const bool lossless = job.wire == job.type || size_of(job.wire) > size_of(job.type);
  run({.inputs = job.inputs,
       .outputs = job.outputs,
       .input_type = job.type,
       .output_type = job.output_type.value_or(job.type),
       .wire = lossless ? DType::fp64 : job.wire,
       .count = job.count,
       .divisor = job.divisor,
       .own = job.own,
       .local = job.local,
       .reduced = job.reduced,
       .streaming = job.streaming});
}

void measure(const void* data, DType type, std::size_t count, Probe probe) {
  copy(data, nullptr, type, count, probe);
}

}  // namespace brigade::cpu
