// The monitor's kernels for Python. It passes addresses, so this file needs no header of libtorch.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <tuple>

#include "core/environment.h"
#include "monitor/folder.h"
#include "monitor/round_log.h"
#include "monitor/spikes.h"
#include "monitor/stats_form.h"
#include "monitor/survey.h"
#include "torch/bindings.h"
#include "torch/gil.h"

#ifdef BRIGADE_HAS_CUDA
#include "device/cuda/device.h"
#endif

namespace brigade {
namespace {

namespace py = pybind11;
using monitor::Folder;
using monitor::RoundLog;
using monitor::SpikeDetector;
using monitor::StatsForm;
using monitor::Survey;

// Writes one row of a table, in the order of brigade._monitor.records, and returns the next row.
constexpr py::ssize_t columns = 8;
double* put(double* row, const Statistics& s) {
  for (const double figure : {s.min, s.max, s.sum, s.sum_of_squares}) *row++ = figure;
  for (const auto count : {s.count, s.zeros, s.nans, s.infs}) *row++ = static_cast<double>(count);
  return row;
}

auto without_gil(const auto& call) {
  const py::gil_scoped_release unlocked;
  return call();
}

void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Null in a build without CUDA.
std::shared_ptr<Device> open_gpu([[maybe_unused]] int index) {
#ifdef BRIGADE_HAS_CUDA
  return std::make_shared<cuda::Gpu>(index,
                                     WaitPolicy{Environment::read().timeout, python_interrupt()});
#else
  return nullptr;
#endif
}

// The device, the stream and the threads.
using Where = std::tuple<std::shared_ptr<Device>, std::uintptr_t, int>;
Survey::Where where_of(const Where& where) {
  return {std::get<0>(where), pointer(std::get<1>(where)), std::get<2>(where)};
}

// The row, address, type and count.
using Values = std::tuple<std::size_t, std::uintptr_t, std::uint8_t, std::size_t>;
void add_values(Survey& survey, const std::vector<Values>& items, double scale,
                const Where& where) {
  std::vector<Survey::Values> tensors;
  tensors.reserve(items.size());
  for (const auto& [row, data, type, count] : items) {
    tensors.push_back({row, pointer(data), DType{type}, count});
  }
  survey.add(tensors, scale, where_of(where));
}

// The row, and then the fields of Moments.
using State = std::tuple<std::size_t, std::uintptr_t, std::uintptr_t, std::uint8_t, std::uintptr_t,
                         std::uint8_t, std::size_t, double, double, double>;
void add_states(Survey& survey, const std::vector<State>& items, const Where& where) {
  std::vector<Survey::State> states;
  states.reserve(items.size());
  for (const auto& [row, m, v, type, g, g_type, count, first, second, epsilon] : items) {
    states.push_back({row,
                      {pointer(m), pointer(v), DType{type}, pointer(g), DType{g_type}, count, first,
                       second, epsilon}});
  }
  survey.add(states, where_of(where));
}

py::array_t<double> take_values(Survey& survey) {
  const auto rows = without_gil([&] { return survey.take_values(); });
  py::array_t<double> table({py::ssize_t_cast(rows.size()), columns});
  double* next = table.mutable_data();
  for (const Statistics& row : rows) next = put(next, row);
  return table;
}

// A table for each kind, and the histograms of updates and of ratios.
py::tuple take_states(Survey& survey) {
  const auto rows = without_gil([&] { return survey.take_states(); });
  const auto size = py::ssize_t_cast(rows.size());
  py::array_t<double> tables({py::ssize_t{MomentStatistics::kinds}, size, columns});
  double* next = tables.mutable_data();
  for (std::size_t kind = 0; kind < MomentStatistics::kinds; ++kind) {
    for (const MomentStatistics& row : rows) next = put(next, row.of[kind]);
  }
  py::array_t<double> histograms({py::ssize_t{2}, size, py::ssize_t{kBins}});
  next = histograms.mutable_data();
  for (const auto bins : {&MomentStatistics::updates, &MomentStatistics::ratios}) {
    for (const MomentStatistics& row : rows) next = std::ranges::copy(row.*bins, next).out;
  }
  return py::make_tuple(tables, histograms);
}

// The reduced and the local table, the rows that are absent from both, and the rows whose local
// figures lack a late part.
py::object take_rounds(RoundLog& log, double scale) {
  const auto rows = without_gil([&] { return log.take(); });
  if (rows.empty()) return py::none();
  py::array_t<double> reduced({py::ssize_t_cast(rows.size()), columns});
  py::array_t<double> local({py::ssize_t_cast(rows.size()), columns});
  py::list absent;
  py::list late;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    put(reduced.mutable_data(row), monitor::unscaled(rows[row].reduced, scale));
    put(local.mutable_data(row), monitor::unscaled(rows[row].local, scale));
    if (!rows[row].present) absent.append(row);
    if (rows[row].late) late.append(row);
  }
  return py::make_tuple(reduced, local, absent, late);
}

py::object origin(const RoundLog& log) {
  const auto found = log.origin();
  return found ? py::object(py::make_tuple(found->arrival, found->row)) : py::none();
}

using Numbers = py::array_t<double, py::array::c_style | py::array::forcecast>;
std::span<const double> span_of(const Numbers& numbers) {
  return {numbers.data(), static_cast<std::size_t>(numbers.size())};
}

py::list observe(SpikeDetector& detector, const Numbers& values) {
  py::list found;
  for (const auto& [series, value, mean] : detector.observe(span_of(values))) {
    found.append(py::make_tuple(series, value, mean));
  }
  return found;
}

// Paths travel as bytes, which need not be UTF-8.
void bind_folder(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::dict headers;
  for (const auto& table : monitor::all_tables()) headers[table.stem.c_str()] = table.header;
  module.attr("TABLE_HEADERS") = headers;
  module.attr("STEP_LIMIT") = monitor::step_limit;
  module.def("text_cell", &monitor::text_cell);
  module.def("check_folder",
             [](const std::string& folder) { return monitor::read_run(folder).version; });
  module.def("table_parts", [](const std::string& folder, std::string_view stem) {
    py::list parts;
    for (const auto& part : monitor::parts_of(folder, monitor::table_named(stem))) {
      parts.append(py::bytes(part.filename().string()));
    }
    return parts;
  });
  py::class_<Folder>(module, "Folder")
      .def(py::init<const std::string&>(), no_gil)
      .def("stored",
           [](const Folder& folder) {
             const auto& run = folder.stored();
             return std::tuple(run.step, run.optimizer_steps, run.has_checksums);
           })
      .def("steps_with", &Folder::steps_with, no_gil)
      .def("begin", &Folder::begin, no_gil)
      .def("reach", &Folder::reach)
      .def("append", &Folder::append, no_gil)
      .def("append_events", &Folder::append_events, no_gil)
      .def(
          "add_error",
          [](Folder& folder, const std::string& text, int rank) {
            folder.add_trouble({"error", text, {rank}});
          },
          no_gil)
      .def("finish", &Folder::finish, no_gil)
      .def("flush", &Folder::flush, no_gil)
      .def("close", &Folder::close, no_gil)
      .def("take_warnings", [](Folder& folder) {
        py::list warnings;
        for (const std::string& text : folder.take_warnings()) warnings.append(py::bytes(text));
        return warnings;
      });
}

}  // namespace

void bind_monitor(py::module_& module) {
  bind_folder(module);
  const py::call_guard<py::gil_scoped_release> no_gil;
  module.attr("HISTOGRAM_BINS") = kBins;
  const py::class_<Device, std::shared_ptr<Device>> device(module, "Device");
  module.def("open_gpu", &open_gpu);
  const py::class_<MomentStatistics> figures(module, "MomentStatistics");
  py::class_<Survey>(module, "Survey")
      .def(py::init<std::size_t, double>())
      .def("add_values", &add_values, no_gil)
      .def("add_states", &add_states, no_gil)
      .def("add_figures", py::overload_cast<std::size_t, const MomentStatistics&>(&Survey::add))
      .def("clear", &Survey::clear, no_gil)
      .def("grow", &Survey::grow, no_gil)
      .def("take_values", &take_values)
      .def("take_states", &take_states);
  py::class_<RoundLog, std::shared_ptr<RoundLog>>(module, "RoundLog")
      .def(py::init<const std::vector<std::string>&>())
      .def("set_rows", &RoundLog::set_rows)
      .def("empty", &RoundLog::empty)
      .def("detach", &RoundLog::detach)
      .def("absent", &RoundLog::absent)
      .def("take", &take_rounds)
      .def("origin", &origin)
      .def("backwards", &RoundLog::backwards)
      .def("own_norm", &RoundLog::own_norm);
  py::class_<StatsForm>(module, "StatsForm")
      .def(py::init<StatsForm::Texts>())
      .def("fill", [](const StatsForm& form, std::uint64_t step, const Numbers& figures) {
        return form.fill(step, span_of(figures));
      });
  py::class_<SpikeDetector>(module, "SpikeDetector")
      .def(py::init<std::size_t, double>())
      .def("observe", &observe)
      .def("renumber", &SpikeDetector::renumber);
}

}  // namespace brigade
