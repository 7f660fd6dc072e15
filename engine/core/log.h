// The engine's log. It keeps spdlog out of every header, because torch bundles another fmt.
//
// Any thread may write to a Log. Only its constructor can fail, with a UsageError for a bad
// BRIGADE_LOG_FILE.
#pragma once

#include <memory>
#include <string>

#include "core/environment.h"
#include "core/text.h"

namespace brigade {

// Debug and info lines come from rank 0 alone, unless BRIGADE_LOG asks for all. A warning or an
// error is about the rank's own trouble, so every rank shows it.
class Log {
 public:
  Log() = default;  // says nothing
  Log(const Environment& environment, int rank);

  // The same log, whose lines say "brigade.NAME".
  Log named(const std::string& name) const;

  bool shows(LogLevel level) const { return level >= level_; }

  template <class... Parts>
  void debug(const Parts&... parts) const {
    if (shows(LogLevel::debug)) write(LogLevel::debug, cat(parts...));
  }
  template <class... Parts>
  void info(const Parts&... parts) const {
    if (shows(LogLevel::info)) write(LogLevel::info, cat(parts...));
  }
  template <class... Parts>
  void warning(const Parts&... parts) const {
    if (shows(LogLevel::warning)) write(LogLevel::warning, cat(parts...));
  }
  template <class... Parts>
  void error(const Parts&... parts) const {
    if (shows(LogLevel::error)) write(LogLevel::error, cat(parts...));
  }

 private:
  struct Sinks;
  void write(LogLevel level, const std::string& message) const;

  LogLevel level_ = LogLevel::off;
  std::shared_ptr<Sinks> sinks_;
};

}  // namespace brigade
