#include "optimizer/tensor.h"

#include <cmath>

namespace brigade::optimizer {

using Algorithm = Hyperparameters::Algorithm;

bool Tensor::is_adam() const { return !custom && settings->values.algorithm != Algorithm::sgd; }

Form Tensor::form() const {
  const bool has_master = master_weights && size_of(type) == 2;
  Form form{count, has_master ? DType::fp32 : type};
  form.has[first] = custom || is_adam() || settings->values.momentum != 0;
  form.has[second] = is_adam();
  form.has[largest] = is_adam() && settings->values.amsgrad;
  form.has[master] = has_master;
  return form;
}

Update Tensor::update(double factor) const {
  const Hyperparameters& values = settings->values;
  const Formula formula = custom ? Formula::muon : is_adam() ? Formula::adam : Formula::sgd;
  Update job{formula, type, gradient_type, state->form.type, count, weights, gradient};
  job.second = direction.get();
  job.copies_direction = sends_direction();

  UpdateTerms<double>& terms = job.terms;
  terms.factor = values.maximize ? -factor : factor;
  terms.rate = values.learning_rate;
  if (custom || values.algorithm == Algorithm::adamw) {
    terms.decay = 1 - values.learning_rate * values.weight_decay;
  } else {
    terms.l2 = values.weight_decay;
  }
  if (custom) {
    terms.first_gain = 1 - values.momentum;
    terms.rate = -1;  // the direction has the learning rate in it
    return job;
  }
  if (!is_adam()) {
    terms.first_keep = values.momentum;
    terms.first_gain = state->steps == 0 ? 1 : 1 - values.dampening;
    terms.nesterov = values.nesterov;
    return job;
  }
  terms.first_gain = 1 - values.beta1;
  terms.second_keep = values.beta2;
  terms.second_gain = 1 - values.beta2;
  terms.adam = Moments{.first_correction = 1 - std::pow(values.beta1, state->steps + 1),
                       .second_correction = 1 - std::pow(values.beta2, state->steps + 1),
                       .epsilon = values.epsilon}
                   .terms<double>();
  return job;
}

void Tensor::count_step() {
  stepped = true;
  if (form().has[first]) state->steps = is_adam() ? state->steps + 1 : 1;
}

}  // namespace brigade::optimizer
