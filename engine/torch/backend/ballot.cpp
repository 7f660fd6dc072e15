#include "torch/backend/ballot.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <set>
#include <sstream>

#include "core/text.h"

namespace brigade::backend {
namespace {

constexpr int asked_cell = 0;
// No rank gets this far ahead of one that has yet to start an operation.
constexpr Position choices_kept = 1024;
constexpr Position positions_in_use = 64;

// A note is a position and more numbers. This returns those, if the note is about that position.
std::optional<std::vector<Origin>> numbers_in(const std::string& note, Position position) {
  std::istringstream text(note);
  if (Position first = 0; !(text >> first) || first != position) return std::nullopt;
  return std::vector<Origin>(std::istream_iterator<Origin>(text), {});
}

}  // namespace

int Ballot::offer_cell(int rank) const { return 1 + rank; }

int Ballot::choice_cell(Position position) const {
  return 1 + size_ + static_cast<int>(position % choices_kept);
}

bool Ballot::is_in_use(Position position) const {
  return asked_ != 0 && position <= asked_ + positions_in_use;
}

void Ballot::tell(Position position, Origin origin) {
  statuses_->post(choice_cell(position), cat(position, " ", origin));
  if (const auto notes = statuses_->read(std::array{asked_cell});
      notes && !notes->front().empty()) {
    asked_ = std::max<Position>(asked_, std::stoull(notes->front()));
  }
}

std::optional<Origin> Ballot::poll(Position position, const Offer& offer) {
  if (chosen_ == position) return choice_;
  const auto notes = statuses_->read(std::array{choice_cell(position), offer_cell(rank_)});
  if (!notes) return std::nullopt;
  if (asked_ < position) statuses_->post(asked_cell, cat(asked_ = position));

  std::optional<Origin> choice;
  if (const auto told = numbers_in(notes->front(), position)) {
    choice = told->at(0);
  } else {
    std::string note = cat(position, " ", offer.held);
    for (const Origin origin : offer.origins) note += cat(" ", origin);
    offered_ = position;
    if (note != notes->back()) statuses_->post(offer_cell(rank_), note);
    if (rank_ == 0) choice = choose(position, offer);
    if (choice) tell(position, *choice);
  }
  if (choice) {
    chosen_ = position;
    choice_ = *choice;
  }
  return choice;
}

std::optional<Origin> Ballot::choose(Position position, const Offer& own) {
  const auto last_absent = statuses_->read(std::array{offer_cell(absent_)});
  if (!last_absent || !numbers_in(last_absent->front(), position)) return std::nullopt;
  std::vector<int> cells(size_);
  std::iota(cells.begin(), cells.end(), offer_cell(0));
  const auto notes = statuses_->read(cells);
  if (!notes) return std::nullopt;

  std::vector<Origin> common = own.origins;
  bool held = own.held;
  for (int rank = 1; rank < size_; ++rank) {
    const auto numbers = numbers_in((*notes)[rank], position);
    if (!numbers) {
      absent_ = rank;
      return std::nullopt;
    }
    held |= numbers->at(0) != 0;
    const std::set<Origin> theirs(numbers->begin() + 1, numbers->end());
    std::erase_if(common, [&](Origin origin) { return !theirs.contains(origin); });
  }
  // One rank may issue in a callback what another issues outside it. Then each takes its first.
  if (!held) return own.origins.front();
  return common.empty() ? std::nullopt : std::optional(common.front());
}

}  // namespace brigade::backend
