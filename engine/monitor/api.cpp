// brigade::Monitor: checks its arguments, and makes rows out of a reducer's statistics.
#include <brigade/monitor.h>

#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "bucket/reducer.h"
#include "monitor/folder.h"
#include "monitor/stats_form.h"

namespace brigade {
namespace {

constexpr const char* whole_model = "(all)";
using monitor::step_limit;

// As torch has it.
std::string_view dtype_cell(DType type) {
  constexpr std::array names{"float32", "float64", "float16", "bfloat16"};
  return names.at(static_cast<std::size_t>(type));
}

class GradientRows {
 public:
  void add(std::string_view name, std::string_view dtype, const Statistics& of) {
    texts_.emplace_back(monitor::text_cell(name) + ",grad,",
                        cat("[", std::to_string(of.count), "],", dtype));
    const auto real = [](std::uint64_t count) { return static_cast<double>(count); };
    const double finite = real(of.count - of.nans - of.infs);
    figures_.insert(figures_.end(),
                    {finite > 0 ? of.min : NAN, finite > 0 ? of.max : NAN, of.sum / finite,
                     std::sqrt(of.sum_of_squares), real(of.zeros) / real(of.count), real(of.nans),
                     real(of.infs)});
  }

  std::string text(std::uint64_t step) && {
    return monitor::StatsForm(std::move(texts_)).fill(step, figures_);
  }

 private:
  monitor::StatsForm::Texts texts_;
  std::vector<double> figures_;
};

}  // namespace

struct Monitor::Parts {
  void check(std::uint64_t step) const {
    if (step > steps_taken && step < step_limit) return;
    throw UsageError(cat("the monitor was given step ", step, ", but this run's steps count from ",
                         steps_taken + 1, ", and stay below 10^18."));
  }

  void append(const char* table, std::uint64_t step, std::string_view rows) {
    folder->append(table, rows);
    folder->reach(step);
    warn();
  }

  void warn() {
    for (const std::string& warning : folder->take_warnings()) log.warning(warning);
  }

  const Reducer& reducer;
  const std::uint64_t steps_taken;
  std::optional<monitor::Folder> folder{};  // on rank 0
  const Log log = reducer.engine().channel()->members().log.named("monitor");
  const int exceptions = std::uncaught_exceptions();
};

Monitor::Monitor(const Reducer& reducer, const std::string& folder, std::uint64_t steps_taken)
    : parts_(new Parts{reducer, steps_taken}) {
  if (!reducer.engine().planner().options().statistics_eps) {
    throw UsageError(
        "a monitor needs a reducer that takes statistics. Set Options::statistics_eps.");
  }
  if (folder.empty() || folder.find('\0') != folder.npos) {
    throw UsageError("a monitor needs the path of a folder.");
  }
  if (steps_taken >= step_limit) {
    throw UsageError(cat("steps_taken must be below 10^18, but it is ", steps_taken, "."));
  }
  for (const TensorEntry& tensor : reducer.engine().tensors()) {
    if (tensor.name != whole_model) continue;
    throw UsageError(cat("a monitor calls the whole model ", whole_model, ". Rename that tensor."));
  }

  Channel& channel = *reducer.engine().channel();
  std::string trouble;
  try {
    if (channel.members().rank == 0) {
      parts_->folder.emplace(folder).begin(steps_taken);
      parts_->warn();
    }
  } catch (const UsageError& error) {
    trouble = error.what();
  }
  trouble = channel.broadcast(trouble, 0);
  if (!trouble.empty()) throw UsageError(trouble);
}

Monitor::Monitor(Monitor&& other) noexcept = default;
Monitor& Monitor::operator=(Monitor&& other) noexcept = default;

Monitor::~Monitor() {
  if (!parts_ || !parts_->folder || std::uncaught_exceptions() <= parts_->exceptions) return;
  parts_->folder->add_trouble({"error", "rank 0 ended the run with an exception.", {0}});
}

void Monitor::record(std::uint64_t step) {
  parts_->check(step);
  const auto tensors = parts_->reducer.engine().tensors();
  GradientRows rows;
  Statistics whole;
  std::string_view whole_dtype;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    // Every rank asks for the result, so that a call before finish() throws on all.
    const bool has_values = parts_->reducer.result(index) != nullptr && tensors[index].count > 0;
    if (!has_values || !parts_->folder) continue;
    const Statistics statistics = parts_->reducer.statistics(index).reduced;
    const std::string_view dtype = dtype_cell(tensors[index].type);
    rows.add(tensors[index].name, dtype, statistics);
    whole.merge(statistics);
    whole_dtype = whole_dtype.empty() || whole_dtype == dtype ? dtype : "mixed";
  }
  if (whole.count == 0) return;
  rows.add(whole_model, whole_dtype, whole);
  parts_->append("stats", step, std::move(rows).text(step));
}

void Monitor::log(std::uint64_t step, const std::string& name, double value) {
  parts_->check(step);
  if (name.empty()) throw UsageError("a number that is logged needs a name.");
  if (!parts_->folder) return;
  std::array<char, 32> number{};
  std::to_chars(number.begin(), number.end(), std::isnan(value) ? NAN : value,
                std::chars_format::general, 9);
  parts_->append(
      "scalars", step,
      cat(std::to_string(step), ",", monitor::text_cell(name), ",", number.data(), "\n"));
}

}  // namespace brigade
