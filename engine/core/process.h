#pragma once

#include <unistd.h>

#include <memory>

namespace brigade {

// A forked child has none of its parent's threads, and shares its parent's peers. If it tore an
// object down it would hang on the first and confuse the second, so it leaves the object be.
template <class T>
std::shared_ptr<T> owned_by_this_process(std::unique_ptr<T> object) {
  return std::shared_ptr<T>(object.release(), [owner = getpid()](T* pointer) {
    if (getpid() == owner) delete pointer;
  });
}

}  // namespace brigade
