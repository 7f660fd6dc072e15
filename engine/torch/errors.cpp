#include <brigade/error.h>

#include "torch/bindings.h"

namespace brigade {
namespace {

namespace py = pybind11;

template <class Kind>
py::handle bind_error(py::module_& module, const char* name, py::handle bases, const char* doc) {
  const py::handle type = py::register_exception<Kind>(module, name, bases);
  type.attr("__module__") = "brigade";
  type.attr("__doc__") = doc;
  return type;
}

}  // namespace

// pybind11 tries the latest registration first, so the base class leads.
void bind_errors(py::module_& module) {
  const auto base = bind_error<Error>(module, "Error", PyExc_RuntimeError,
                                      "Everything that brigade raises is an Error.");
  bind_error<UsageError>(module, "UsageError", py::make_tuple(base, py::handle(PyExc_ValueError)),
                         "A bad argument or call on this rank. Nothing was sent.");
  bind_error<MismatchError>(module, "MismatchError", base,
                            "The ranks disagree about their tensors, options or operation.");
  bind_error<TimeoutError>(module, "TimeoutError", base, "A peer did not arrive in time.");
  bind_error<PeerError>(module, "PeerError", base, "A peer died, left or gave up.");
  bind_error<RoundAborted>(module, "RoundAborted", base,
                           "Some rank abandoned this backward. The next one is sound.");
}

}  // namespace brigade
