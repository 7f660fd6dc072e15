// brigade::Optimizer against the textbook's formulas in float64, on every device and transport.
#include <latch>

#include "optimizer/step.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

using Algorithm = Hyperparameters::Algorithm;

const std::vector<std::size_t> sizes{1, 2300, 0, 17, 2049, 300};
const Hyperparameters adamw{.learning_rate = 0.05, .weight_decay = 0.2, .epsilon = 0.01};

Values first_weights(std::size_t t) { return integers(sizes[t], 900 + t); }
Values own_gradient(int rank, std::size_t t, int step) {
  return integers(sizes[t], rank * 1000 + t * 50 + step);
}
// No rank has a gradient for one tensor in one step.
bool is_used(std::size_t t, int step) { return t != 4 || step != 1; }

// One process. `stored` is the type that it keeps its values in.
struct Textbook {
  struct Tensor {
    Values weights, first, second, largest;
    int steps = 0;
  };

  Textbook(Hyperparameters h, DType stored) : h(h), stored(stored) {
    for (std::size_t t = 0; t < sizes.size(); ++t) {
      const Values zeros(sizes[t]);
      tensors.push_back({first_weights(t), zeros, zeros, zeros});
    }
  }

  double step(int ranks, int step, DType type, double max_norm = oracle::kInf) {
    std::vector<Values> means(sizes.size());
    double squares = 0;
    for (std::size_t t = 0; t < sizes.size(); ++t) {
      if (!is_used(t, step)) continue;
      means[t] = mean_over(
          ranks, [&](int rank) { return own_gradient(rank, t, step); }, type);
      for (const double g : means[t]) squares += g * g;
    }
    const double clip = std::min(1.0, max_norm / (std::sqrt(squares) + 1e-6));
    for (std::size_t t = 0; t < sizes.size(); ++t) {
      tensors[t].steps += is_used(t, step) ? 1 : 0;
      for (std::size_t i = 0; i < means[t].size(); ++i) update(tensors[t], i, means[t][i] * clip);
    }
    return std::sqrt(squares);
  }

  void update(Tensor& tensor, std::size_t i, double g) const {
    double w = tensor.weights[i];
    double& m = tensor.first[i];
    double& v = tensor.second[i];
    double& most = tensor.largest[i];
    if (h.maximize) g = -g;
    if (h.algorithm == Algorithm::adamw) {
      w -= h.learning_rate * h.weight_decay * w;
    } else {
      g += h.weight_decay * w;
    }
    if (h.algorithm == Algorithm::sgd) {
      m = tensor.steps == 1 ? g : h.momentum * m + (1 - h.dampening) * g;
      w -= h.learning_rate * (h.nesterov ? g + h.momentum * m : m);
    } else {
      m += (1 - h.beta1) * (g - m);
      v += (1 - h.beta2) * (g * g - v);
      most = h.amsgrad ? std::max(most, v) : v;
      w -= h.learning_rate * m / (1 - std::pow(h.beta1, tensor.steps)) /
           (std::sqrt(most / (1 - std::pow(h.beta2, tensor.steps))) + h.epsilon);
    }
    for (double* value : {&w, &m, &v, &most}) *value = oracle::round_to(stored, *value);
    tensor.weights[i] = w;
  }

  Hyperparameters h;
  DType stored;
  std::vector<Tensor> tensors;
};

// The weights of one rank. Every other tensor is not aligned.
struct Trainer {
  Trainer(Rank& rank, DType type = DType::fp32)
      : rank(rank), type(type), reducer(rank.communicator(), rank.specs(sizes, type)) {
    for (std::size_t t = 0; t < sizes.size(); ++t) {
      memory.push_back(rank.device->allocate((sizes[t] + 1) * size_of(type)));
      weights.push_back(memory.back().get() + t % 2 * size_of(type));
      rank.write(weights.back(), first_weights(t), type);
    }
  }

  void backward(int step) {
    for (std::size_t t = sizes.size(); t-- > 0;) {
      if (is_used(t, step)) reducer.ready(t, rank.gradient(own_gradient(rank.id(), t, step), type));
    }
    reducer.finish(rank.stream());
  }
  std::optional<double> step(Optimizer& optimizer, int step) {
    backward(step);
    return optimizer.step(rank.stream());
  }
  Values read(std::size_t t) const { return rank.read(weights[t], sizes[t], type); }

  Rank& rank;
  DType type;
  Reducer reducer;
  std::vector<std::shared_ptr<std::byte>> memory;
  std::vector<void*> weights;
};

void expect_close(Rank& rank, const Values& actual, const Values& expected, DType type) {
  // A few units in the last place of the largest values, which are near 8.
  const double margin = size_of(type) == 2 ? 0x1p3 : 0x1p7;
  const double limit = std::ldexp(margin, -oracle::layout_of(type).fraction_bits);
  double worst = actual.size() == expected.size() ? 0 : oracle::kInf;
  for (std::size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    const double distance = std::abs(actual[i] - expected[i]);
    if (std::isnan(distance) || distance > worst) worst = distance;
  }
  rank.expect(worst <= limit, cat("an error of ", worst, " to be within ", limit));
}

Values floats(const std::vector<std::byte>& bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(values.data()));
  return {values.begin(), values.end()};
}

struct Case {
  int ranks;
  DType type;
  Hyperparameters h;
  OptimizerOptions options{};
};

void check_training(const Platform& platform, const Case& one) {
  std::vector<Values> ends(one.ranks);
  run(platform, one.ranks, [&](Rank& rank) {
    Trainer trainer(rank, one.type);
    Optimizer optimizer(trainer.reducer, trainer.weights, one.h, one.options);
    Textbook textbook(one.h, one.options.master_weights ? DType::fp32 : one.type);
    for (int step = 0; step < 3; ++step) {
      const auto norm = trainer.step(optimizer, step);
      const auto limit = one.options.max_grad_norm;
      const double expected =
          textbook.step(one.ranks, step, one.type, limit.value_or(oracle::kInf));
      rank.expect(limit ? std::abs(norm.value_or(0) / expected - 1) < 1e-5 : !norm, "the norm");
    }
    for (std::size_t t = 0; t < sizes.size(); ++t) {
      const Values found = trainer.read(t);
      ends[rank.id()].insert(ends[rank.id()].end(), found.begin(), found.end());
      expect_close(rank, found, textbook.tensors[t].weights, one.type);
      if (!one.options.master_weights) continue;
      expect_close(rank, floats(optimizer.state(t).master), textbook.tensors[t].weights,
                   DType::fp32);
    }
  });
  for (const Values& end : ends) {
    if (one.ranks <= platform.most_ranks) oracle::require_same(end, ends[0]);
  }
}

TEST_CASE("weights follow the formulas, and are the same bits on every rank") {
  const Hyperparameters sgd{.algorithm = Algorithm::sgd, .learning_rate = 0.1, .weight_decay = 0.1};
  const auto with = [](Hyperparameters h, const auto& change) {
    change(h);
    return h;
  };
  const auto amsgrad = with(adamw, [](auto& h) {
    h.algorithm = Algorithm::adam;
    h.amsgrad = h.maximize = true;
    h.beta2 = 0.5;
  });
  const auto damped = with(sgd, [](auto& h) { h.momentum = h.dampening = 0.5; });
  const auto nesterov = with(sgd, [](auto& h) { h.momentum = 0.9, h.nesterov = true; });
  const std::vector<Case> cases{
      {1, DType::fp32, adamw, {10}}, {1, DType::fp16, amsgrad, {10, true}},
      {2, DType::fp32, adamw},       {2, DType::bf16, adamw, {10, true}},
      {2, DType::fp16, sgd},         {3, DType::fp64, amsgrad, {1e6}},
      {3, DType::bf16, damped},      {5, DType::fp32, nesterov, {10}}};
  const std::size_t index = GENERATE(range(0, 8));
  INFO("case " << index);
  for (const Platform& platform : platforms()) check_training(platform, cases.at(index));
}

TEST_CASE("one rank reads the whole state, also after its peers have gone, and others resume") {
  for (std::size_t which = 0; which < platforms().size(); ++which) {
    const int ranks = std::min(3, platforms()[which].most_ranks);
    std::vector<OptimizerState> saved;
    std::vector<Values> weights;
    Textbook textbook(adamw, DType::fp32);
    std::latch asked(1);
    std::latch gone(ranks - 1);
    run(platforms()[which], ranks, [&](Rank& rank) {
      std::optional<Trainer> trainer(std::in_place, rank);
      std::optional<Optimizer> optimizer(std::in_place, trainer->reducer, trainer->weights, adamw);
      trainer->step(*optimizer, 0);
      if (rank.id() == 0) {
        textbook.step(ranks, 0, DType::fp32);
        expect_close(rank, floats(optimizer->state(1).first), textbook.tensors[1].first,
                     DType::fp32);
        asked.count_down();
      }
      asked.wait();  // so the peers' own threads have done nothing for it
      trainer->step(*optimizer, 1);
      if (rank.id() != 0) {
        optimizer.reset();
        trainer.reset();
        return gone.count_down();
      }
      gone.wait();
      textbook.step(ranks, 1, DType::fp32);
      for (std::size_t t = 0; t < sizes.size(); ++t) {
        saved.push_back(optimizer->state(t));
        weights.push_back(trainer->read(t));
      }
      rank.expect(saved[1].steps == 2 && saved[4].steps == 1, "a count of steps for each tensor");
    });

    const int fewer = std::min(2, ranks);
    textbook.step(fewer, 2, DType::fp32);
    run(platforms()[which], fewer, [&](Rank& rank) {
      Trainer trainer(rank);
      Optimizer optimizer(trainer.reducer, trainer.weights, adamw);
      for (std::size_t t = 0; t < sizes.size(); ++t) {
        rank.write(trainer.weights[t], weights[t]);
        optimizer.load_state(t, saved[t]);
      }
      trainer.step(optimizer, 2);
      for (std::size_t t = 0; t < sizes.size(); ++t) {
        expect_close(rank, trainer.read(t), textbook.tensors[t].weights, DType::fp32);
      }
    });
  }
}

TEST_CASE("ranks that differ are told how, and can go on with nothing changed") {
  run_everywhere(3, [](Rank& rank) {
    Trainer trainer(rank);
    Optimizer optimizer(trainer.reducer, trainer.weights, adamw);
    Textbook textbook(adamw, DType::fp32);
    const bool odd = rank.id() == 1;
    const auto refused = [&](const std::vector<std::string>& words) {
      rank.expect_error<MismatchError>([&] { optimizer.step(rank.stream()); }, words);
    };

    trainer.backward(0);
    Values edited = first_weights(1);
    edited[1234] += odd ? 1 : 0;  // the first step compares every element
    rank.write(trainer.weights[1], edited);
    refused({"the value of t1", "on rank 1"});
    rank.write(trainer.weights[1], first_weights(1));
    optimizer.step(rank.stream());

    trainer.backward(1);
    if (odd) optimizer.hyperparameters(3).learning_rate = 0.25;
    refused({"the update of t3", "learning_rate 0.25", "on rank 1"});
    optimizer.hyperparameters(3) = adamw;

    const Values mean = rank.read(trainer.reducer.result(1), sizes[1]);
    if (odd) rank.write(trainer.reducer.result(1), own_gradient(1, 1, 1));
    refused({"the gradient of t1", "on rank 1"});
    rank.write(trainer.reducer.result(1), mean);

    const OptimizerState state = optimizer.state(5);
    OptimizerState other = state;
    if (odd) other.second[8] ^= std::byte{1};
    optimizer.load_state(5, other);
    refused({"the optimizer's state for t5", "on rank 1"});
    optimizer.load_state(5, state);

    optimizer.step(rank.stream());
    for (const int step : {0, 1}) textbook.step(3, step, DType::fp32);
    for (std::size_t t = 0; t < sizes.size(); ++t) {
      expect_close(rank, trainer.read(t), textbook.tensors[t].weights, DType::fp32);
    }
  });
}

TEST_CASE("a rank that skips the optimizer's step is named") {
  run_everywhere(2, [](Rank& rank) {
    Trainer trainer(rank);
    Optimizer optimizer(trainer.reducer, trainer.weights, adamw);
    trainer.step(optimizer, 0);
    trainer.backward(1);
    rank.expect_error<MismatchError>(
        [&] { rank.id() == 0 ? void(optimizer.step(rank.stream())) : trainer.backward(2); },
        {"rank 0 is in optimizer step", "rank 1 is in"});
  });
}

TEST_CASE("bad arguments to the optimizer are refused") {
  run_everywhere(1, [](Rank& rank) {
    Trainer trainer(rank);
    const auto refused = [&](const std::vector<void*>& weights, const Hyperparameters& h,
                             const OptimizerOptions& options, const char* words) {
      rank.expect_error<UsageError>([&] { Optimizer(trainer.reducer, weights, h, options); },
                                    {words});
    };
    refused({trainer.weights[0]}, {}, {}, "6 tensors");
    refused(std::vector(6, trainer.weights[1]), {}, {}, "overlap");
    refused(trainer.weights, {.beta2 = 1}, {}, "beta2");
    refused(trainer.weights, {.momentum = 0.9}, {}, "for SGD");
    refused(trainer.weights, {}, {0}, "max_grad_norm");

    std::vector<void*> some = trainer.weights;
    some[3] = nullptr;
    Optimizer optimizer(trainer.reducer, some);
    rank.expect_error<UsageError>([&] { optimizer.step(); }, {"no result"});
    rank.expect_error<UsageError>([&] { optimizer.state(3); }, {"no weights for tensor 3"});
    const std::vector<std::byte> one(4);
    rank.expect_error<UsageError>([&] { optimizer.load_state(1, {1, one, one}); }, {"2300 x fp32"});
    rank.expect_error<UsageError>([&] { optimizer.load_state(0, {1, one}); }, {"two moments"});
    trainer.step(optimizer, 0);
    rank.expect(trainer.read(3), first_weights(3));
  });
}

TEST_CASE("the update's figures add up over the ranks to those of the whole moments") {
  const int ranks = GENERATE(1, 3);
  constexpr double eps = 0.2;
  constexpr std::size_t count = 70'003;  // more than a GPU's block
  for (const Platform& platform : platforms()) {
    std::vector<MomentStatistics> parts(ranks);
    MomentStatistics expected;
    run(platform, ranks, [&](Rank& rank) {
      rank.group->chunk_bytes = rank.group->scratch_bytes = 100'000;
      optimizer::Updater updater(std::make_shared<Channel>(rank.group));
      const Values values = integers(count, 1);
      const optimizer::Settings settings{adamw, "the same"};
      void* weights = rank.gradient(integers(count, 2)).data;
      optimizer::Part part{&updater,
                           {{"w", rank.device->id(), count, DType::fp32, DType::fp32, weights,
                             rank.gradient(values).data, &settings}}};
      optimizer::step({&part, 1}, {.figures_eps = eps, .threads = 2, .stream = [&](DeviceId) {
                                     return rank.stream();
                                   }});
      parts[rank.id()] = part.tensors[0].figures;
      if (rank.id() != 0) return;
      const auto first = part.tensors[0].state->read(optimizer::first);
      const auto second = part.tensors[0].state->read(optimizer::second);
      oracle::Array gradient(DType::fp32, values);
      expected = cpu::measure({first.data(), second.data(), DType::fp32, gradient.data(),
                               DType::fp32, count, 1 - adamw.beta1, 1 - adamw.beta2, adamw.epsilon},
                              eps);
    });
    if (ranks > platform.most_ranks) continue;
    INFO(platform.name);
    MomentStatistics found;
    for (const MomentStatistics& part : parts) found.merge(part);
    CHECK(found.updates == expected.updates);
    CHECK(found.ratios == expected.ratios);
    for (std::size_t kind = 0; kind < MomentStatistics::kinds; ++kind) {
      const auto exact = [](const Statistics& s) {
        return std::tuple(s.count, s.zeros, s.nans, s.min, s.max);
      };
      CHECK(found.of[kind].count == count);
      CHECK(exact(found.of[kind]) == exact(expected.of[kind]));
      CHECK(std::abs(found.of[kind].sum_of_squares / expected.of[kind].sum_of_squares - 1) < 1e-5);
    }
  }
}

}  // namespace
}  // namespace brigade::test
