#include "monitor/stragglers.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <utility>

#include "core/text.h"

namespace brigade::monitor {
namespace {

constexpr int block_steps = 10;
constexpr double window_seconds = 1;
constexpr double late_share = 0.1;  // of a step
constexpr int least_windows = 3;
constexpr int longest_pause = 4;  // in windows
// In standard errors. A long job of many ranks makes this test a hundred million times.
constexpr double significance = 6;

std::string milliseconds(double seconds) {
  return cat(std::fixed, std::setprecision(seconds < 0.01 ? 1 : 0), seconds * 1000, " ms");
}

}  // namespace

std::string Stragglers::describe(const std::string& who) const {
  const bool one = ranks.size() == 1;
  return cat(who, one ? " keeps" : " keep", " the others waiting, by ",
             milliseconds(before + backward), " of each step's ", milliseconds(step), ". That is ",
             std::lround(share * 100), "% of all waiting. ", one ? "It is" : "They are", " late ",
             backward > before
                 ? "in backward: look for a slow or shared device, or larger inputs."
                 : "before backward: look at data loading, forward, the optimizer and "
                   "steps under no_sync().");
}

void StragglerDetector::Sums::add(const Sums& more, double sign) {
  before += sign * more.before;
  backward += sign * more.backward;
  squares += sign * more.squares;
  whole += sign * more.whole;
  caused += sign * more.caused;
}

std::vector<Stragglers> StragglerDetector::add(std::span<const Lap> laps) {
  const Lap& last = *std::ranges::max_element(laps, {}, &Lap::own);
  const double unavoidable = last.communicating();
  double waiting = 0;
  for (const Lap& lap : laps) waiting += last.own() - lap.own();
  for (std::size_t index = 0; index < laps.size(); ++index) {
    const Lap& lap = laps[index];
    const double own = lap.own();
    const Sums step{lap.before, lap.backward, own * own, own + unavoidable,
                    &lap == &last ? waiting : 0};
    Rank& rank = ranks_[index];
    rank.window.add(step);
    if (last.own() >= longest_) rank.worst = step;
  }
  longest_ = std::max(longest_, last.own());
  if (++steps_ % block_steps != 0) return {};
  longest_ = 0;
  double seconds = 0;
  for (Rank& rank : ranks_) {
    rank.window.add(std::exchange(rank.worst, {}), -1);
    seconds = std::max(seconds, rank.window.own());
  }
  if (seconds < window_seconds) return {};
  const int kept = std::exchange(steps_, 0) / block_steps * (block_steps - 1);
  end_window(kept);
  return name_new();
}

void StragglerDetector::end_window(double steps) {
  std::vector<Sums> sorted;
  sorted.reserve(ranks_.size());
  Sums all;
  for (const Rank& rank : ranks_) all.add(sorted.emplace_back(rank.window));
  const auto others = static_cast<double>(std::max<std::size_t>(ranks_.size() - 1, 1));
  std::ranges::stable_sort(sorted, {}, &Sums::own);
  const Sums& reference = sorted[(sorted.size() - 1) / 4];
  const auto variance = [&](const Sums& sums) {
    return std::max(sums.squares - sums.own() * sums.own() / steps, 0.0) * steps / (steps - 1);
  };
  for (Rank& rank : ranks_) {
    const Sums window = std::exchange(rank.window, {});
    const bool late = window.own() - reference.own() >= late_share * window.whole;
    Streak& streak = rank.streak;
    streak.lead.add({window.before - reference.before, window.backward - reference.backward,
                     variance(window) + variance(reference), window.whole, window.caused});
    streak.steps += steps;
    streak.waiting += all.caused;
    const double excess = window.own() - (all.own() - window.own()) / others;
    streak.excess += excess;
    streak.most_excess = std::max(streak.most_excess, excess);
    streak.late_windows += late ? 1 : 0;
    streak.pause = late ? 0 : streak.pause + 1;
    if (streak.pause > longest_pause || streak.lead.own() < late_share * streak.lead.whole)
      streak = {};
  }
}

std::vector<Stragglers> StragglerDetector::name_new() {
  std::vector<Stragglers> found(2);
  for (std::size_t index = 0; index < ranks_.size(); ++index) {
    Rank& rank = ranks_[index];
    const auto& [lead, excess, most_excess, steps, waiting, late_windows, pause] = rank.streak;
    if (rank.named || late_windows < least_windows || pause > 0) continue;
    if (excess - most_excess <= significance * std::sqrt(lead.squares)) continue;
    rank.named = true;
    Stragglers& alike = found[lead.backward > lead.before ? 1 : 0];
    alike.ranks.push_back(static_cast<int>(index));
    alike.step += lead.whole / steps;
    alike.before += lead.before / steps;
    alike.backward += lead.backward / steps;
    alike.share += waiting > 0 ? lead.caused / waiting : 0;
  }
  std::erase_if(found, [](const Stragglers& alike) { return alike.ranks.empty(); });
  for (Stragglers& alike : found) {
    for (double* sum : {&alike.step, &alike.before, &alike.backward})
      *sum /= static_cast<double>(alike.ranks.size());
    alike.share = std::min(alike.share, 1.0);
  }
  return found;
}

}  // namespace brigade::monitor
