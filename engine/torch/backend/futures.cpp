// The futures that Python gets. They are torch's, but a callback gets a reservation in the
// group's order as it is attached (queue.h). Nothing below Python could tell a callback that runs
// at once from the code around it.
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>
#include <utility>

#include "torch/backend/cascade.h"
#include "torch/backend/work.h"
#include "torch/bindings.h"

namespace brigade::backend {

namespace py = pybind11;
using TorchFuture = torch::jit::PythonFutureWrapper;

namespace {

// What a future waits for: one work, or several that it collects. then() passes it on.
struct Family {
  struct Source {
    std::shared_ptr<Queue> queue;
    std::shared_ptr<Queue::Job> job;
  };
  std::vector<Source> sources;  // one for each group
  bool joint = false;
  pid_t process = getpid();
};

// pybind11 would find the owner of a TorchFuture with a dynamic_cast, which that class does not
// allow. A second base of the same kind keeps it from trying.
class OrderedFuture : public TorchFuture, public std::enable_shared_from_this<OrderedFuture> {
 public:
  static std::shared_ptr<OrderedFuture> make(c10::intrusive_ptr<c10::ivalue::Future> future,
                                             Family family, std::optional<UnwrapFunc> unwrap = {}) {
    TorchFuture* made = new OrderedFuture(std::move(future), std::move(family), std::move(unwrap));
    const auto destroy = [](TorchFuture* base) { delete static_cast<OrderedFuture*>(base); };
    return std::static_pointer_cast<OrderedFuture>(std::shared_ptr<TorchFuture>(made, destroy));
  }

  std::shared_ptr<OrderedFuture> then(py::function callback) {
    const auto trigger = make_trigger();
    auto child = make(trigger->then(with_reservations(std::move(callback)))->fut, family);
    fire_when_done(trigger->fut);
    return child;
  }

  void add_done_callback(py::function callback) {
    const auto trigger = make_trigger();
    trigger->add_done_callback(with_reservations(std::move(callback)));
    fire_when_done(trigger->fut);
  }

  const Family family;

 private:
  OrderedFuture(c10::intrusive_ptr<c10::ivalue::Future> future, Family family,
                std::optional<UnwrapFunc> unwrap)
      : TorchFuture(std::move(future), std::move(unwrap)), family(std::move(family)) {}

  // A callback is attached to a future of its own, so that a cascade can choose when it runs.
  static std::shared_ptr<TorchFuture> make_trigger() {
    return std::make_shared<TorchFuture>(
        c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get()));
  }

  void fire_when_done(const c10::intrusive_ptr<c10::ivalue::Future>& trigger) {
    const auto at_once_if_done = Cascade::leave();
    fut->addCallback([due = Cascade::attach([trigger] { trigger->markCompleted(); })](
                         c10::ivalue::Future&) { due(); });
  }

  py::function with_reservations(py::function callback) {
    using Reservations = std::vector<std::unique_ptr<Queue::Reservation>>;
    auto reservations = std::make_shared<Reservations>();
    for (const auto& [queue, job] : family.sources) {
      if (getpid() != family.process) break;
      reservations->push_back(std::make_unique<Queue::Reservation>(queue, job, family.joint));
    }
    return py::cpp_function([reservations, callback = std::move(callback),
                             self = py::cast(std::static_pointer_cast<OrderedFuture>(
                                 TorchFuture::shared_from_this()))](py::handle /*trigger*/) {
      const Reservations own = std::move(*reservations);
      const auto inside = Queue::enter(own);
      const auto in_script = Cascade::leave();
      return callback(self);
    });
  }
};

std::shared_ptr<OrderedFuture> future_of(QueuedWork& work) {
  return OrderedFuture::make(work.getFuture(), Family{{{work.queue(), work.job()}}});
}

// `whole` is what torch has made of the `parts`.
py::object ordered_like(py::object whole, const py::iterable& parts) {
  Family family{{}, true};
  for (const py::handle part : parts) {
    if (!py::isinstance<OrderedFuture>(part)) continue;
    for (const auto& source : part.cast<OrderedFuture&>().family.sources) {
      std::erase_if(family.sources, [&](const auto& other) { return other.queue == source.queue; });
      family.sources.push_back(source);
    }
  }
  if (family.sources.empty()) return whole;
  const auto& plain = whole.cast<TorchFuture&>();
  return py::cast(OrderedFuture::make(plain.fut, std::move(family), plain.unwrap_func));
}

}  // namespace

}  // namespace brigade::backend

void brigade::bind_futures(pybind11::module_& module) {
  using namespace backend;
  py::class_<OrderedFuture, TorchFuture, std::shared_ptr<OrderedFuture>>(module, "Future")
      .def(
          "wait",
          [](OrderedFuture& future) {
            const Communicating communicating;
            return future.wait();
          },
          py::call_guard<py::gil_scoped_release>())
      .def("then", &OrderedFuture::then, py::arg("callback"))
      .def("add_done_callback", &OrderedFuture::add_done_callback, py::arg("callback"));
  py::class_<QueuedWork, c10d::Work, c10::intrusive_ptr<QueuedWork>>(module, "Work")
      .def("get_future", &future_of);
  module.def("ordered_like", &ordered_like);
}
