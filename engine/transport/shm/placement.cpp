#include "transport/shm/placement.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <map>

#include "trace/state.h"

namespace brigade::shm {
namespace {

// An encoded error, or nothing.
std::string refusal(const Membership& members, std::span<const PeerInfo> peers) {
  const PeerInfo& first = peers.front();
  for (int rank = 0; rank < members.size(); ++rank) {
    if (peers[rank].transport == first.transport) continue;
    return join_fields(std::array{std::string("mismatch"),
                                  cat("BRIGADE_TRANSPORT is ", first.transport, " on ",
                                      members.describe(0), " but ", peers[rank].transport, " on ",
                                      members.describe(rank), ". Give all ranks the same value.")});
  }
  if (first.transport != name_of(TransportChoice::shm)) return {};
  for (int rank = 0; rank < members.size(); ++rank) {
    if (peers[rank].host == first.host && peers[rank].boot == first.boot) continue;
    return join_fields(
        std::array{std::string("usage"),
                   cat("BRIGADE_TRANSPORT=shm needs all ranks on one host, but ",
                       members.describe(0), " is on ", first.host, " and ", members.describe(rank),
                       " is on another, ", peers[rank].host, ".")});
  }
  return {};
}

}  // namespace

std::string PeerInfo::encode() const {
  return join_fields(std::array{transport, host, boot, enclosure, address, channel, cores});
}

PeerInfo PeerInfo::decode(const std::string& text) {
  const auto f = split_fields(text);
  return {f.at(0), f.at(1), f.at(2), f.at(3), f.at(4), f.at(5), f.at(6)};
}

Placement Placement::decode(const std::string& text) {
  const auto f = split_fields(text);
  if (f.at(0) == "mismatch") throw MismatchError(f.at(1));
  if (f.at(0) == "usage") throw UsageError(f.at(1));
  Placement placement{std::stoi(f.at(0)), std::stoi(f.at(1)), f.at(2) == "1",
                      trace::decode_runs(f.at(3))};
  for (const auto& one : split_fields(f.at(4))) placement.peers.push_back(PeerInfo::decode(one));
  placement.rail = trace::decode_runs(f.at(5));
  placement.division = f.at(6);
  return placement;
}

std::vector<std::string> place_ranks(const Membership& members,
                                     std::span<const std::string> texts) {
  std::vector<PeerInfo> peers;
  for (const std::string& text : texts) peers.push_back(PeerInfo::decode(text));
  std::vector<std::string> answers(texts.size(), refusal(members, peers));
  if (!answers.front().empty()) return answers;

  std::vector<std::vector<int>> hosts;  // in the order of their first ranks
  std::map<std::array<std::string, 3>, std::size_t> host_of;
  std::map<std::array<std::string, 2>, int> first_on_machine;
  std::string division;
  for (int rank = 0; rank < members.size(); ++rank) {
    const PeerInfo& one = peers[rank];
    const auto [host, is_new] =
        host_of.try_emplace({one.host, one.boot, one.enclosure}, hosts.size());
    const int first = first_on_machine.try_emplace({one.host, one.boot}, rank).first->second;
    if (is_new) hosts.emplace_back();
    if (is_new && first != rank && division.empty()) {
      division = cat(members.describe(first), " and ", members.describe(rank),
                     " differ in their user or network namespace");
    }
    hosts[host->second].push_back(rank);
  }

  std::size_t rail_count = texts.size();
  for (const auto& host : hosts) rail_count = std::min(rail_count, host.size());
  std::vector<std::string> rails;
  for (std::size_t rail = 0; rail < rail_count; ++rail) {
    std::vector<int> ranks(hosts.size());
    std::ranges::transform(hosts, ranks.begin(), [&](const auto& host) { return host[rail]; });
    rails.push_back(trace::encode_runs(ranks));
  }

  for (const auto& host : hosts) {
    std::vector<std::string> own(host.size());
    std::ranges::transform(host, own.begin(), [&](int rank) { return texts[rank]; });
    std::array fields{cat(hosts.size()),
                      cat(rail_count),
                      cat(hosts.size() == texts.size()),
                      trace::encode_runs(host),
                      join_fields(own),
                      std::string(),
                      division};
    for (std::size_t i = 0; i < host.size(); ++i) {
      fields[5] = i < rails.size() ? rails[i] : "";
      answers[host[i]] = join_fields(fields);
    }
  }
  return answers;
}

}  // namespace brigade::shm
