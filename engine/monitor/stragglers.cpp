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
constexpr int streak_windows = 3;
// In standard errors. A long job of many ranks makes this test a hundred million times.
constexpr double significance = 7;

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
                 : "before backward: look at data loading, forward and the optimizer.");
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
  double waiting = 0;
  for (const Rank& rank : ranks_) waiting += sorted.emplace_back(rank.window).caused;
  std::ranges::stable_sort(sorted, {}, &Sums::own);
  const Sums& reference = sorted[(sorted.size() - 1) / 4];
  const auto variance = [&](const Sums& sums) {
    return std::max(sums.squares - sums.own() * sums.own() / steps, 0.0) * steps / (steps - 1);
  };
  for (Rank& rank : ranks_) {
    const Sums window = std::exchange(rank.window, {});
    if (window.own() - reference.own() < late_share * window.whole) {
      rank = {.worst = {}, .window = {}, .streak = {}, .named = rank.named};
      continue;
    }
    rank.streak.add({window.before - reference.before, window.backward - reference.backward,
                     variance(window) + variance(reference), window.whole, window.caused});
    rank.streak_steps += steps;
    rank.streak_waiting += waiting;
    ++rank.streak_windows;
  }
}

std::vector<Stragglers> StragglerDetector::name_new() {
  std::vector<Stragglers> found(2);
  for (std::size_t index = 0; index < ranks_.size(); ++index) {
    Rank& rank = ranks_[index];
    const Sums& lead = rank.streak;
    if (rank.named || rank.streak_windows < streak_windows) continue;
    if (lead.own() < significance * std::sqrt(lead.squares)) continue;
    rank.named = true;
    Stragglers& alike = found[lead.backward > lead.before ? 1 : 0];
    alike.ranks.push_back(static_cast<int>(index));
    alike.step += lead.whole / rank.streak_steps;
    alike.before += lead.before / rank.streak_steps;
    alike.backward += lead.backward / rank.streak_steps;
    alike.share += rank.streak_waiting > 0 ? lead.caused / rank.streak_waiting : 0;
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
