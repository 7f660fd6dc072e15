#include "trace/trouble.h"

#include <pthread.h>

#include <mutex>
#include <utility>

namespace brigade::trace {
namespace {

// A fork handler takes no argument, so this is global.
struct Listeners {
  std::mutex mutex;
  std::vector<const TroubleListener*> all;
};

Listeners& listeners() {
  static Listeners* const instance = [] {  // never destroyed, as a listener may be a static object
    pthread_atfork([] { listeners().mutex.lock(); }, [] { listeners().mutex.unlock(); },
                   [] {
                     listeners().all.clear();
                     listeners().mutex.unlock();
                   });
    return new Listeners;
  }();
  return *instance;
}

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
