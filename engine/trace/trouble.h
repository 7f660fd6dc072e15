// Tells other parts of this process of a fault or a hang, in the words of the diagnosis.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace brigade::trace {

struct Trouble {
  std::string kind;  // "death": a peer is gone. "hang": a long wait or a deadlock. Or "error".
  std::string text;
  std::vector<int> ranks{};  // the global ranks that caused it, where those are known
};

// "death" if the text says that a rank has died or exited, and else `otherwise`.
std::string kind_of_trouble(const std::string& text, std::string otherwise);

// While a listener lives, its function is called with the first fault of each channel, before the
// error is thrown, and with each diagnosis of a long wait, whichever rank asked for the diagnosis.
// So one cause may come several times. Any thread may call the function, one at a time, but none in
// a forked child or after the destructor has returned. The function must not make or destroy a
// listener.
class TroubleListener {
 public:
  using Function = std::function<void(const Trouble&)>;

  explicit TroubleListener(Function function);
  TroubleListener(const TroubleListener&) = delete;
  TroubleListener& operator=(const TroubleListener&) = delete;
  ~TroubleListener();

 private:
  friend void tell_listeners(const Trouble& trouble);

  Function function_;
};

// What a listener throws is dropped, as it must not hide the trouble itself.
void tell_listeners(const Trouble& trouble);

}  // namespace brigade::trace
