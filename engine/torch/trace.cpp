#include "torch/trace.h"

#include <pybind11/stl.h>

#include <atomic>
#include <thread>
#include <utility>

#include "core/thread.h"
#include "torch/bindings.h"
#include "trace/diagnosis.h"
#include "trace/dump_request.h"

namespace brigade {
namespace {

// A thread that asks for the GIL while the interpreter shuts down is ended by force.
struct StackReaders {
  std::atomic<bool> barred{false};
  std::atomic<int> active{0};
};

StackReaders& stack_readers() {
  static StackReaders readers;
  return readers;
}

// Reading frames without the GIL could crash a job that is only slow.
std::string python_stacks() {
  if (stack_readers().barred || PyGILState_Check() != 0) return {};
  auto stacks = run_with_timeout<std::string>(
      [] {
        std::string text;
        ++stack_readers().active;
        if (!stack_readers().barred) {
          const pybind11::gil_scoped_acquire gil;
          try {
            text = pybind11::module_::import("brigade._hangs").attr("stacks")().cast<std::string>();
          } catch (const std::exception& error) {
            text = cat("The stacks could not be read: ", error.what());
          }
        }
        --stack_readers().active;
        return text;
      },
      std::chrono::seconds(1));
  return is_ready(stacks) ? stacks.get() : "No stacks: a thread held the GIL for over 1 s.";
}

void end_python(const std::string& exit_error) {
  stack_readers().barred = true;
  trace::note_exit_error(exit_error);
  const auto deadline = Clock::now() + std::chrono::seconds(2);
  while (stack_readers().active > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// The same method, but the time in it is not the rank's own work (monitor/laps.h).
pybind11::object counted_as_waiting(const pybind11::object& method) {
  namespace py = pybind11;
  const py::cpp_function timed([method](const py::args& args, const py::kwargs& kwargs) {
    const Communicating communicating;
    return method(*args, **kwargs);
  });
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(timed.ptr()));
}

}  // namespace

trace::Surroundings python_surroundings(TorchStore store) {
  return {[store = std::move(store)] { return own_connection(store); }, python_stacks};
}

void bind_trace(pybind11::module_& module) {
  module.def("end_python", &end_python, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("counted_as_waiting", &counted_as_waiting);
  module.def("request_dumps", &trace::request_dumps);
  module.def("dump_schema", &trace::dump_schema);
  module.def("check_state", [](const std::string& state) { trace::decode(state); });
  module.def("diagnose", [](const std::vector<std::string>& lines) {
    std::vector<trace::RankState> states;
    states.reserve(lines.size());
    for (const auto& line : lines) states.push_back(trace::decode(line));
    auto [text, culprits] = trace::diagnose(std::move(states));
    return std::pair(std::move(text), std::move(culprits));
  });
  module.def("describe_ranks", [](const std::vector<int>& ranks) { return describe_ranks(ranks); });
  module.def("log_settings", [] {
    const Environment environment = Environment::read();
    const auto level = environment.log_level;
    return std::tuple(level ? std::optional(name_of(*level)) : std::nullopt,
                      environment.log_all_ranks, environment.log_file);
  });
}

}  // namespace brigade
