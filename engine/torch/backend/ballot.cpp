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

constexpr int asked_place = 0;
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

int Ballot::offer_place(int rank) const { return 1 + rank; }

int Ballot::choice_place(Position position) const {
  return 1 + size_ + static_cast<int>(position % choices_kept);
}

bool Ballot::is_in_use(Position position) const {
  return asked_ != 0 && position <= asked_ + positions_in_use;
}

void Ballot::tell(Position position, Origin origin) {
  board_->post(choice_place(position), cat(position, " ", origin));
  if (const auto notes = board_->read(std::array{asked_place}); notes && !notes->front().empty()) {
    asked_ = std::max<Position>(asked_, std::stoull(notes->front()));
  }
}

std::optional<Origin> Ballot::poll(Position position, const Offer& offer) {
  if (chosen_ == position) return choice_;
  const auto notes = board_->read(std::array{choice_place(position), offer_place(rank_)});
  if (!notes) return std::nullopt;
  if (asked_ < position) board_->post(asked_place, cat(asked_ = position));

  std::optional<Origin> choice;
  if (const auto told = numbers_in(notes->front(), position)) {
    choice = told->at(0);
  } else {
    std::string note = cat(position, " ", offer.held);
    for (const Origin origin : offer.origins) note += cat(" ", origin);
    offered_ = position;
    if (note != notes->back()) board_->post(offer_place(rank_), note);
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
  const auto last_absent = board_->read(std::array{offer_place(absent_)});
  if (!last_absent || !numbers_in(last_absent->front(), position)) return std::nullopt;
  std::vector<int> places(size_);
  std::iota(places.begin(), places.end(), offer_place(0));
  const auto notes = board_->read(places);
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
