// The futures that Python gets. They are torch's, but a callback reserves its place in the group's
// order as it is attached (queue.h). Nothing below Python could tell a callback that runs at once
// from the code around it.
#include "torch/backend/futures.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>
#include <utility>

#include "torch/backend/work.h"

namespace brigade::backend {

namespace py = pybind11;
using TorchFuture = torch::jit::PythonFutureWrapper;

// A work's future, or one that collects several, and all that then() makes of it. Under the GIL.
struct Family {
  struct Source {
    std::shared_ptr<Queue> queue;
    std::shared_ptr<Queue::Job> job;
  };
  std::vector<Source> sources;  // one for each group
  bool joint = false;
  pid_t process = getpid();
  // What the latest then() that had to wait has returned.
  c10::weak_intrusive_ptr<c10::ivalue::Future> last{c10::intrusive_ptr<c10::ivalue::Future>()};
};

namespace {

// pybind11 would find the owner of a TorchFuture with a dynamic_cast, which that class does not
// allow. A second base of the same kind keeps it from trying.
class OrderedFuture : public TorchFuture, public std::enable_shared_from_this<OrderedFuture> {
 public:
  static std::shared_ptr<OrderedFuture> make(c10::intrusive_ptr<c10::ivalue::Future> future,
                                             std::shared_ptr<Family> family,
                                             std::optional<UnwrapFunc> unwrap = {}) {
    TorchFuture* made = new OrderedFuture(std::move(future), std::move(family), std::move(unwrap));
    const auto destroy = [](TorchFuture* base) { delete static_cast<OrderedFuture*>(base); };
    return std::static_pointer_cast<OrderedFuture>(std::shared_ptr<TorchFuture>(made, destroy));
  }

  std::shared_ptr<OrderedFuture> then(py::function callback) {
    const auto placed = in_place(std::move(callback));
    const auto child = trigger()->then(placed)->fut;
    if (!child->completed()) family->last = c10::weak_intrusive_ptr(child);
    return make(child, family);
  }

  void add_done_callback(py::function callback) {
    const auto placed = in_place(std::move(callback));
    trigger()->add_done_callback(placed);
  }

  const std::shared_ptr<Family> family;

 private:
  OrderedFuture(c10::intrusive_ptr<c10::ivalue::Future> future, std::shared_ptr<Family> family,
                std::optional<UnwrapFunc> unwrap)
      : TorchFuture(std::move(future), std::move(unwrap)), family(std::move(family)) {}

  // A family's callbacks run in the order of their places. torch would go depth first, and one
  // could then be held up by the place of another that starts only when it has returned.
  std::shared_ptr<TorchFuture> trigger() const {
    const auto last = family->last.lock();
    const bool follows = last && !last->completed() && !fut->completed();
    return std::make_shared<TorchFuture>(follows ? last : fut);
  }

  py::function in_place(py::function callback) {
    using Places = std::vector<std::unique_ptr<Queue::Place>>;
    auto places = std::make_shared<Places>();
    for (const auto& [queue, job] : family->sources) {
      if (getpid() != family->process) break;
      places->push_back(std::make_unique<Queue::Place>(queue, job, family->joint));
    }
    return py::cpp_function([places, callback = std::move(callback),
                             self = py::cast(std::static_pointer_cast<OrderedFuture>(
                                 TorchFuture::shared_from_this()))](py::handle /*trigger*/) {
      const Places own = std::move(*places);
      const Queue::InPlaces inside(own);
      return callback(self);
    });
  }
};

std::shared_ptr<OrderedFuture> future_of(QueuedWork& work) {
  auto future = work.getFuture();
  if (!work.family) work.family = std::make_shared<Family>(Family{{{work.queue(), work.job()}}});
  return OrderedFuture::make(std::move(future), work.family);
}

// `whole` is what torch has made of the `parts`.
py::object ordered_like(py::object whole, const py::iterable& parts) {
  Family family{{}, true};
  for (const py::handle part : parts) {
    if (!py::isinstance<OrderedFuture>(part)) continue;
    for (const auto& source : part.cast<OrderedFuture&>().family->sources) {
      std::erase_if(family.sources, [&](const auto& other) { return other.queue == source.queue; });
      family.sources.push_back(source);
    }
  }
  if (family.sources.empty()) return whole;
  const auto& plain = whole.cast<TorchFuture&>();
  return py::cast(OrderedFuture::make(plain.fut, std::make_shared<Family>(std::move(family)),
                                      plain.unwrap_func));
}

}  // namespace

void bind_futures(py::module_& module) {
  py::class_<OrderedFuture, TorchFuture, std::shared_ptr<OrderedFuture>>(module, "Future")
      .def("then", &OrderedFuture::then, py::arg("callback"))
      .def("add_done_callback", &OrderedFuture::add_done_callback, py::arg("callback"));
  py::class_<QueuedWork, c10d::Work, c10::intrusive_ptr<QueuedWork>>(module, "Work")
      .def("get_future", &future_of);
  module.def("ordered_like", &ordered_like);
}

}  // namespace brigade::backend
