#include "trace/trouble.h"

#include <mutex>
#include <utility>

#include "core/forks.h"

namespace brigade::trace {
namespace {

struct Listeners {
  std::mutex mutex;
  std::vector<const TroubleListener*> all;

  void reset_in_child() { all.clear(); }
};

Listeners& listeners() { return process_wide<Listeners>(); }

}  // namespace

TroubleListener::TroubleListener(Function function) : function_(std::move(function)) {
  const std::lock_guard lock(listeners().mutex);
  listeners().all.push_back(this);
}

TroubleListener::~TroubleListener() {
  const std::lock_guard lock(listeners().mutex);
  std::erase(listeners().all, this);
}

void tell_listeners(const Trouble& trouble) {
  const std::lock_guard lock(listeners().mutex);
  for (const TroubleListener* listener : listeners().all) {
    try {
      listener->function_(trouble);
    } catch (const std::exception&) {  // the next listener is told all the same
    }
  }
}

std::string kind_of_trouble(const std::string& text, std::string otherwise) {
  for (const char* words : {"has died", "have died", "has exited", "have exited"}) {
    if (text.find(words) != std::string::npos) return "death";
  }
  return otherwise;
}

}  // namespace brigade::trace
