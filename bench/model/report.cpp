#include "report.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "core/text.h"

namespace brigade::bench {
namespace {

constexpr int format_version = 1;

template <class... Values>
std::string printed(const char* format, Values... values) {
  std::array<char, 256> text{};
  std::snprintf(text.data(), text.size(), format, values...);
  return text.data();
}

std::string label(const SizeResult& result) {
  return result.size ? describe_bytes(*result.size) : "auto";
}

double mebibytes(std::size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

// As nccl-tests defines it for an allreduce, in GB/s.
double bus_bandwidth(const Report& report, double seconds) {
  return static_cast<double>(report.replay.wire_bytes) / seconds / 1e9 * 2 * (report.ranks - 1) /
         report.ranks;
}

std::string advice(const Replay& replay) {
  const auto best = leaders(replay);
  const std::string argument = best[0]->size ? cat(mebibytes(*best[0]->size)) : "\"auto\"";
  if (best.size() == 1) return cat("Use bucket_cap_mb=", argument, ": it is the fastest.");
  std::string names = label(*best[0]);
  for (std::size_t i = 1; i < best.size(); ++i) {
    names += (i + 1 < best.size() ? ", " : " and ") + label(*best[i]);
  }
  return cat(names, " tie, within the spread. Use any, such as bucket_cap_mb=", argument, ".");
}

}  // namespace

std::vector<const SizeResult*> leaders(const Replay& replay) {
  std::vector<const SizeResult*> best;
  for (const SizeResult& result : replay.results) best.push_back(&result);
  std::ranges::stable_sort(best, {}, [](const SizeResult* one) { return one->step.median; });
  const Quartiles first = best.front()->step;
  std::erase_if(best, [&](const SizeResult* one) {
    return one->step.median - first.median >
           std::max({first.spread(), one->step.spread(), first.median / 100});
  });
  return best;
}

std::string as_table(const Report& report) {
  const double backward = report.profile.backward();
  const TransportCost& cost = report.replay.cost;
  std::string text =
      cat(report.model, ": ", report.profile.tensors.size(), " gradients, ",
          describe_bytes(report.profile.bytes()),
          report.options.wire ? cat(" sent as ", name_of(*report.options.wire)) : "",
          printed(", backward %.1f ms with the core ", backward * 1e3),
          report.options.busy ? "busy" : "idle", ".\n", report.ranks, " ranks, ", report.device,
          ". Medians of ", report.options.rounds, " rounds; results verified.\n\n",
          printed("%10s %8s | %9s %7s %11s | %9s %7s | %13s\n", "bucket", "buckets", "step ms",
                  "spread", "exposed ms", "bus GB/s", "spread", "predicted ms"));
  for (const SizeResult& result : report.replay.results) {
    const auto& [size, buckets, step, transfer, predicted] = result;
    text += printed("%10s %8zu | %9.1f %6.1f%% %11.1f | %9.3f %6.1f%% | %13.1f\n",
                    label(result).c_str(), buckets, step.median * 1e3,
                    100 * step.spread() / step.median, (step.median - backward) * 1e3,
                    bus_bandwidth(report, transfer.median),
                    100 * transfer.spread() / transfer.median, predicted * 1e3);
  }
  return text +
         printed("\nA bucket costs %.3f ms + %.3f ms/MiB, %s.\n", cost.latency * 1e3,
                 cost.seconds_per_byte * (1 << 20) * 1e3,
                 cost.overlaps ? "beside backward" : "which backward waits for") +
         advice(report.replay) + "\n";
}

std::string as_json(const Report& report) {
  using Json = nlohmann::json;
  const auto size_of_result = [](const SizeResult& result) {
    return result.size ? Json(mebibytes(*result.size)) : Json("auto");
  };
  const auto triple = [](double low, double median, double high) {
    return Json{{"low", low}, {"median", median}, {"high", high}};
  };
  const double backward = report.profile.backward();
  const TransportCost& cost = report.replay.cost;
  Json json{{"version", format_version},
            {"model", report.model},
            {"gradients", report.profile.tensors.size()},
            {"bytes", report.profile.bytes()},
            {"wire_bytes", report.replay.wire_bytes},
            {"backward_ms", backward * 1e3},
            {"ranks", report.ranks},
            {"device", report.device},
            {"rounds", report.options.rounds},
            {"latency_ms", cost.latency * 1e3},
            {"ms_per_mib", cost.seconds_per_byte * (1 << 20) * 1e3},
            {"overlaps", cost.overlaps},
            {"table", as_table(report)}};
  for (const SizeResult& result : report.replay.results) {
    const auto& [size, buckets, step, transfer, predicted] = result;
    json["sizes"].push_back(
        {{"bucket_mb", size_of_result(result)},
         {"buckets", buckets},
         {"step_ms", triple(step.low * 1e3, step.median * 1e3, step.high * 1e3)},
         {"exposed_ms", (step.median - backward) * 1e3},
         {"bus_gb_per_s",
          triple(bus_bandwidth(report, transfer.high), bus_bandwidth(report, transfer.median),
                 bus_bandwidth(report, transfer.low))},
         {"predicted_ms", predicted * 1e3}});
  }
  for (const SizeResult* one : leaders(report.replay)) json["best"].push_back(size_of_result(*one));
  return json.dump(1, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace brigade::bench
