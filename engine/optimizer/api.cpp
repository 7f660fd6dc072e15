// brigade::Optimizer: checks its arguments, and makes a step's tensors out of a reducer's results.
#include <brigade/optimizer.h>

#include <cmath>
#include <deque>
#include <iomanip>
#include <numeric>
#include <tuple>
#include <utility>

#include "bucket/reducer.h"
#include "optimizer/step.h"

namespace brigade {
namespace {

using Algorithm = Hyperparameters::Algorithm;

void check(const Hyperparameters& values) {
  const auto require = [](const char* name, double value, double below = INFINITY) {
    if (value >= 0 && value < below) return;
    throw UsageError(cat(name, " must be at least 0 and below ", below, ", but is ", value, "."));
  };
  require("learning_rate", values.learning_rate);
  require("weight_decay", values.weight_decay);
  require("beta1", values.beta1, 1);
  require("beta2", values.beta2, 1);
  require("epsilon", values.epsilon);
  require("momentum", values.momentum);
  require("dampening", values.dampening);
  if (values.nesterov && (values.momentum == 0 || values.dampening != 0)) {
    throw UsageError("nesterov needs a momentum, and no dampening.");
  }
  const Hyperparameters usual;
  const auto of_adam = [](const auto& h) {
    return std::tie(h.beta1, h.beta2, h.epsilon, h.amsgrad);
  };
  const auto of_sgd = [](const auto& h) { return std::tie(h.momentum, h.dampening); };
  if (values.algorithm == Algorithm::sgd && of_adam(values) != of_adam(usual)) {
    throw UsageError(
        "beta1, beta2, epsilon and amsgrad are for Adam, and would do nothing in SGD.");
  }
  if (values.algorithm != Algorithm::sgd && of_sgd(values) != of_sgd(usual)) {
    throw UsageError(
        "momentum and dampening are for SGD, and would do nothing in Adam. Set beta1.");
  }
}

std::string describe(const Hyperparameters& h) {
  constexpr std::array names{"AdamW", "Adam", "SGD"};
  return cat(std::setprecision(17), names.at(static_cast<std::size_t>(h.algorithm)),
             ", learning_rate ", h.learning_rate, ", weight_decay ", h.weight_decay,
             h.maximize ? ", maximize" : "",
             h.algorithm == Algorithm::sgd
                 ? cat(std::setprecision(17), ", momentum ", h.momentum, ", dampening ",
                       h.dampening, h.nesterov ? ", nesterov" : "")
                 : cat(std::setprecision(17), ", beta1 ", h.beta1, ", beta2 ", h.beta2,
                       ", epsilon ", h.epsilon, h.amsgrad ? ", amsgrad" : ""));
}

}  // namespace

struct Optimizer::Parts {
  // With no gradient or settings.
  optimizer::Tensor& tensor(std::size_t index) {
    if (index < tensors.size() && tensors[index].weights != nullptr) return tensors[index];
    throw UsageError(cat("the optimizer was given no weights for tensor ", index, "."));
  }

  const Reducer& reducer;
  const OptimizerOptions options;
  const Algorithm algorithm;
  optimizer::Updater updater;
  std::vector<Hyperparameters> hyperparameters;
  std::vector<optimizer::Tensor> tensors{};
  std::vector<std::size_t> order{};  // of those with weights, by name
  const pid_t process = getpid();
};

Optimizer::Optimizer(const Reducer& reducer, std::vector<void*> weights,
                     const Hyperparameters& hyperparameters, const OptimizerOptions& options)
    : parts_(new Parts{reducer, options, hyperparameters.algorithm,
                       optimizer::Updater(reducer.engine().channel()),
                       std::vector(weights.size(), hyperparameters)}) {
  const auto entries = reducer.engine().tensors();
  if (weights.size() != entries.size()) {
    throw UsageError(cat("the reducer has ", entries.size(),
                         " tensors, but the optimizer was given ", weights.size(),
                         " addresses. Give null for those that it leaves alone."));
  }
  if (!(options.max_grad_norm.value_or(1) > 0)) {
    throw UsageError(cat("max_grad_norm must be positive, but is ", *options.max_grad_norm, "."));
  }
  check(hyperparameters);
  auto& tensors = parts_->tensors;
  auto& order = parts_->order;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const TensorEntry& entry = entries[i];
    tensors.push_back({entry.name, entry.device, entry.count, entry.type, entry.type, weights[i]});
    tensors.back().master_weights = options.master_weights;
    if (weights[i] == nullptr || entry.count == 0) continue;
    const DeviceId found =
        parts_->updater.channel()->transport(entry.device).device().locate(weights[i]);
    if (found != entry.device) {
      throw UsageError(cat("the weights of ", entry.name, " are on ", name_of(found),
                           ", but its gradient is on ", name_of(entry.device), "."));
    }
    order.push_back(i);
  }
  const auto start = [&](std::size_t i) { return reinterpret_cast<std::uintptr_t>(weights[i]); };
  std::ranges::sort(order, {}, start);
  const auto overlap = std::ranges::adjacent_find(order, [&](std::size_t a, std::size_t b) {
    return start(a) + tensors[a].count * size_of(tensors[a].type) > start(b);
  });
  if (overlap != order.end()) {
    throw UsageError(cat("the weights of ", tensors[overlap[0]].name, " and ",
                         tensors[overlap[1]].name,
                         " overlap. Make tied weights one tensor, and accumulate() into that."));
  }
  std::ranges::sort(order, {}, [&](std::size_t i) { return tensors[i].name; });
}

Optimizer::Optimizer(Optimizer&& other) noexcept = default;

Optimizer& Optimizer::operator=(Optimizer&& other) noexcept {
  Optimizer(std::move(other)).parts_.swap(parts_);
  return *this;
}

// A forked child has none of its threads, and leaves it be.
Optimizer::~Optimizer() {
  if (parts_ && parts_->process != getpid()) std::ignore = parts_.release();
}

Hyperparameters& Optimizer::hyperparameters(std::size_t index) {
  parts_->tensor(index);
  return parts_->hyperparameters[index];
}

std::optional<double> Optimizer::step(Stream stream) {
  optimizer::Part part{&parts_->updater};
  std::vector<std::size_t> indices;
  std::deque<optimizer::Settings> settings;
  std::vector<std::shared_ptr<optimizer::State>> idle;
  for (const std::size_t index : parts_->order) {
    const void* gradient = parts_->reducer.result(index);
    if (gradient == nullptr) {
      idle.push_back(parts_->tensors[index].state);
      continue;
    }
    const Hyperparameters& values = parts_->hyperparameters[index];
    if (settings.empty() || settings.back().values != values) {
      check(values);
      if (values.algorithm != parts_->algorithm) {
        throw UsageError("an optimizer has one algorithm. Make another for those tensors.");
      }
      settings.push_back({values, describe(values)});
    }
    optimizer::Tensor& tensor = part.tensors.emplace_back(parts_->tensors[index]);
    tensor.gradient = gradient;
    tensor.settings = &settings.back();
    indices.push_back(index);
  }
  part.idle = idle;
  const auto keep_states = [&] {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (part.tensors[i].stepped) parts_->tensors[indices[i]].state = part.tensors[i].state;
    }
  };
  try {
    const auto norm =
        optimizer::step({&part, 1}, {.max_grad_norm = parts_->options.max_grad_norm,
                                     .threads = parts_->updater.channel()->group().compute_threads,
                                     .stream = [stream](DeviceId) { return stream; }});
    keep_states();
    return norm;
  } catch (const std::exception&) {
    keep_states();
    throw;
  }
}

OptimizerState Optimizer::state(std::size_t index) const {
  using enum optimizer::Array;
  const auto& state = parts_->tensor(index).state;
  if (!state) return {};
  return {parts_->algorithm == Algorithm::sgd ? 0 : static_cast<std::uint64_t>(state->steps),
          state->read(first), state->read(second), state->read(largest), state->read(master)};
}

void Optimizer::load_state(std::size_t index, OptimizerState state) {
  optimizer::Tensor tensor = parts_->tensor(index);
  const optimizer::Settings settings{parts_->hyperparameters[index], {}};
  tensor.settings = &settings;
  optimizer::Form form = tensor.form();
  const auto kept = std::make_shared<OptimizerState>(std::move(state));
  optimizer::WholeState::Arrays arrays{};
  std::size_t next = 0;
  for (const auto* array : {&kept->first, &kept->second, &kept->largest, &kept->master}) {
    if (!array->empty() && array->size() != form.bytes(form.whole())) {
      throw UsageError(cat("an array of the state for ", tensor.name, " has ", array->size(),
                           " bytes, where ", form.count, " x ", name_of(form.type),
                           " are needed."));
    }
    form.has[next] = !array->empty();
    arrays.at(next++) = array->data();
  }
  const bool moments = !kept->first.empty();
  if (tensor.is_adam() ? moments != (kept->steps > 0) || moments == kept->second.empty()
                       : !kept->second.empty()) {
    throw UsageError(cat("the state for ", tensor.name, " is not one of ",
                         tensor.is_adam() ? "Adam, which has steps and two moments." : "SGD."));
  }
  const double steps = tensor.is_adam() ? static_cast<double>(kept->steps) : moments ? 1 : 0;
  parts_->tensors[index].state = std::make_shared<optimizer::WholeState>(form, steps, arrays, kept);
}

}  // namespace brigade
