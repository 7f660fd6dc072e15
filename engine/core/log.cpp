#include "core/log.h"

#include <brigade/error.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <mutex>

namespace brigade {

struct Log::Sinks {
  spdlog::logger logger{"brigade", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
};

Log::Log(const Environment& environment, int rank)
    : level_(environment.log_level.value_or(LogLevel::warning)), sinks_(std::make_shared<Sinks>()) {
  if (rank != 0 && !environment.log_all_ranks) level_ = std::max(level_, LogLevel::warning);
  auto& logger = sinks_->logger;
  if (!environment.log_file.empty()) {
    try {
      logger.sinks().push_back(
          std::make_shared<spdlog::sinks::basic_file_sink_mt>(environment.log_file));
    } catch (const spdlog::spdlog_ex& error) {
      throw UsageError(cat("BRIGADE_LOG_FILE cannot be written: ", error.what()));
    }
  }
  logger.set_pattern(cat("%H:%M:%S.%e %n %l [rank ", rank, "] %v"));
  logger.set_level(spdlog::level::debug);
  logger.flush_on(spdlog::level::debug);

  static std::once_flag once;
  std::call_once(once, [&] {
    for (const auto& name : environment.unknown) {
      if (rank == 0) warning(name, " is set, but brigade has no such variable. Is it misspelt?");
    }
  });
}

Log Log::named(const std::string& name) const {
  Log result = *this;
  if (sinks_)
    result.sinks_ = std::make_shared<Sinks>(Sinks{*sinks_->logger.clone("brigade." + name)});
  return result;
}

void Log::write(LogLevel level, const std::string& message) const {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                              spdlog::level::err};
  sinks_->logger.log(levels.at(static_cast<std::size_t>(level)), message);
}

}  // namespace brigade
