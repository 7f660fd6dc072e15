#include "simulation/torch/on_cpu.h"

#include <ATen/CPUGeneratorImpl.h>

#include <map>
#include <numeric>

namespace brigade::simulation {
namespace {

using at::Tensor;

// The arguments of an operator that torch has only for CUDA. The first is a batch of channels.
struct Arguments {
  Tensor operator[](int index) const {
    return stack[index].isTensor() ? stack[index].toTensor() : Tensor();
  }
  double number(int index) const { return stack[index].toDouble(); }

  // One value for each channel, shaped to broadcast over the batch.
  Tensor channels(int index, double if_absent = 0) const {
    const Tensor batch = (*this)[0];
    if (!(*this)[index].defined()) return at::scalar_tensor(if_absent, batch.options());
    std::vector<std::int64_t> shape(batch.dim(), 1);
    shape[1] = -1;
    return (*this)[index].view(shape);
  }
  std::vector<std::int64_t> other_dimensions() const {
    std::vector<std::int64_t> others{0};
    for (int dimension = 2; dimension < (*this)[0].dim(); ++dimension) others.push_back(dimension);
    return others;
  }

  const Stack& stack;
  const std::optional<at::Generator>& generator;
};

// The CPU's own takes no generator.
Stack dropout(const Arguments& given) {
  const bool trains = given.stack[2].isNone() || given.stack[2].toBool();
  const double dropped = trains ? given.number(1) : 0;
  const Tensor mask = at::empty_like(given[0]).bernoulli_(1 - dropped, given.generator);
  return {given[0] * mask * (dropped == 1 ? 0 : 1 / (1 - dropped)), mask.to(at::kBool)};
}

Stack rms_norm_gradients(const Arguments& given) {
  const auto shape = given.stack[2].toIntVector();
  std::vector<std::int64_t> last(shape.size());
  std::iota(last.begin(), last.end(), -std::ssize(shape));
  const Tensor normal = given[1] * given[3];
  const Tensor weighted = given[4].defined() ? given[0] * given[4] : given[0];
  return {(weighted - normal * (weighted * normal).mean(last, true)) * given[3],
          (given[0] * normal).sum_to_size(shape)};
}

// The parts of SyncBatchNorm.

Stack batch_statistics(const Arguments& given) {
  const auto others = given.other_dimensions();
  return {given[0].mean(others), (given[0].var(others, false) + given.number(1)).rsqrt()};
}

Stack merge_statistics(const Arguments& given) {
  const Tensor means = given[1];
  const Tensor inverse_deviations = given[2];
  const double momentum = given.number(5);
  const double eps = given.number(6);
  const Tensor counts = given[7].view({-1, 1});
  const Tensor count = counts.sum();
  const Tensor mean = (means * counts).sum(0) / count;
  const Tensor variances = inverse_deviations.pow(-2) - eps;
  const Tensor squares = ((variances + (means - mean).square()) * counts).sum(0);
  if (given[3].defined()) given[3].mul_(1 - momentum).add_(mean, momentum);
  if (given[4].defined()) given[4].mul_(1 - momentum).add_(squares / (count - 1), momentum);
  return {mean, (squares / count + eps).rsqrt()};
}

Stack normalize(const Arguments& given) {
  const Tensor normal = (given[0] - given.channels(3)) * given.channels(4);
  return {normal * given.channels(1, 1) + given.channels(2)};
}

Stack sum_gradients(const Arguments& given) {
  const Tensor sum = given[0].sum(given.other_dimensions());
  const Tensor centred = (given[0] * (given[1] - given.channels(2))).sum(given.other_dimensions());
  return {sum, centred, centred * given[3], sum};
}

Stack input_gradient(const Arguments& given) {
  const Tensor count = given[7].sum();
  const Tensor inverse_deviation = given.channels(3);
  const Tensor slope = inverse_deviation.square() * given.channels(6) / count;
  const Tensor own = given[0] - given.channels(5) / count - (given[1] - given.channels(2)) * slope;
  return {own * inverse_deviation * given.channels(4, 1)};
}

const std::map<std::string, Stack (*)(const Arguments&)> bodies{
    {"aten::native_dropout", dropout},
    {"aten::_fused_rms_norm_backward", rms_norm_gradients},
    {"aten::batch_norm_stats", batch_statistics},
    {"aten::batch_norm_gather_stats_with_counts", merge_statistics},
    {"aten::batch_norm_elemt", normalize},
    {"aten::batch_norm_backward_reduce", sum_gradients},
    {"aten::batch_norm_backward_elemt", input_gradient}};

}  // namespace

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const auto list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// As on a GPU, 16-bit values are worked on in fp32.
Stack compute_on_cpu(const c10::OperatorHandle& op, Stack stack,
                     std::optional<std::uint64_t> seed) {
  const std::string& name = op.schema().name();
  std::optional<at::Generator> generator;
  if (seed) generator = at::detail::createCPUGenerator(*seed);
  const bool widens =
      name != "aten::copy_" && name != "aten::cat" && name != "aten::_foreach_copy_";
  std::vector<std::pair<Tensor, Tensor>> widened;
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    c10::IValue& value = stack[i];
    if (argument.name() == "generator") value = generator;
    if (argument.name() == "half_to_float") value = false;
    if (value.isDevice()) value = at::Device(at::kCPU);
    if (!widens) continue;
    if (argument.name().ends_with("dtype") && value.isInt() && is_narrow(value.toScalarType())) {
      value = at::kFloat;
    }
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (!is_narrow(tensor.scalar_type())) return tensor;
      Tensor wide = tensor.to(at::kFloat);
      if (is_written(argument)) widened.emplace_back(tensor, wide);
      return wide;
    });
  }
  if (const auto body = bodies.find(name); body != bodies.end()) {
    stack = body->second({stack, generator});
  } else {
    op.callBoxed(stack);
  }
  for (const auto& [tensor, wide] : widened) {
    (tensor.sizes() == wide.sizes() ? tensor : tensor.resize_as_(wide)).copy_(wide);
  }
  return stack;
}

}  // namespace brigade::simulation
