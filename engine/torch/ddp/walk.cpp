#include "torch/ddp/walk.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <string>

namespace brigade::ddp {
namespace {

pybind11::dict members_of(pybind11::handle module, pybind11::handle attribute) {
  pybind11::object members = module.attr(attribute);
  // TorchScript's only look like dictionaries.
  if (!PyDict_Check(members.ptr())) members = members.attr("items")();
  return members;
}

class Walker {
 public:
  explicit Walker(const pybind11::set& ignored) : ignored_(ignored) {}

  ModuleState state;

  void visit(pybind11::handle module) {
    each(module, parameters_, [&](auto tensor) { add(state.parameters, tensor); });
    each(module, buffers_, [&](auto tensor) { add(state.buffers, tensor); });
    each(module, modules_, [&](auto child) {
      path_ += '.';
      visit(child);
    });
  }

 private:
  // One of a module's three dictionaries, and what has been met in such so far.
  struct Kind {
    explicit Kind(const char* name)
        : attribute(pybind11::reinterpret_steal<pybind11::str>(PyUnicode_InternFromString(name))) {}
    pybind11::str attribute;
    ska::flat_hash_map<PyObject*, pybind11::object> met;
  };

  // Calls `take` for each member that is new, with its name in `path_`.
  template <class Take>
  void each(pybind11::handle module, Kind& kind, const Take& take) {
    const std::size_t prefix = path_.size();
    for (const auto& [name, member] : members_of(module, kind.attribute)) {
      if (member.is_none()) continue;
      if (!kind.met.emplace(member.ptr(), pybind11::reinterpret_borrow<pybind11::object>(member))
               .second)
        continue;
      path_ += name.template cast<std::string_view>();
      take(member);
      path_.resize(prefix);
    }
  }

  void add(std::vector<NamedTensor>& list, pybind11::handle tensor) const {
    if (!THPVariable_Check(tensor.ptr()) || (!ignored_.empty() && ignored_.contains(path_))) return;
    list.push_back({path_, THPVariable_Unpack(tensor.ptr())});
  }

  const pybind11::set& ignored_;
  Kind parameters_{internals::module_parameters};
  Kind buffers_{internals::module_buffers};
  Kind modules_{internals::module_children};
  std::string path_;
};

}  // namespace

std::string fingerprint(pybind11::handle module) {
  static PyObject* const parameters = PyUnicode_InternFromString(internals::module_parameters);
  static PyObject* const children = PyUnicode_InternFromString(internals::module_children);
  std::string bytes;
  const auto add = [&](auto number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  };
  std::vector modules{pybind11::reinterpret_borrow<pybind11::object>(module)};
  ska::flat_hash_set<PyObject*> met{module.ptr()};
  for (std::size_t next = 0; next < modules.size(); ++next) {
    for (const auto& [name, member] : members_of(modules[next], parameters)) {
      if (!THPVariable_Check(member.ptr())) continue;
      const at::Tensor& tensor = THPVariable_Unpack(member.ptr());
      add(next);
      add(pybind11::hash(name));
      add(reinterpret_cast<std::uintptr_t>(identity_of(tensor)));
      add(tensor.scalar_type());
      add(tensor.dim());
      for (const std::int64_t size : tensor.sizes()) add(size);
    }
    for (const auto& [name, child] : members_of(modules[next], children)) {
      if (child.is_none() || !met.insert(child.ptr()).second) continue;
      add(next);
      add(pybind11::hash(name));
      modules.push_back(pybind11::reinterpret_borrow<pybind11::object>(child));
    }
  }
  return bytes;
}

ModuleState walk(pybind11::handle module, const pybind11::set& ignored) {
  Walker walker(ignored);
  walker.visit(module);
  std::ranges::sort(walker.state.buffers, {}, &NamedTensor::name);
  return std::move(walker.state);
}

}  // namespace brigade::ddp
