#include "core/encoding.h"

#include <brigade/error.h>
#include <iconv.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/text.h"

namespace brigade {

std::string text_of(std::string_view bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) {
    return std::string(bytes.substr(bytes.starts_with("\ufeff") ? 3 : 0));
  }
  std::string text(2 * bytes.size(), '\0');
  char* from = const_cast<char*>(bytes.data());  // iconv only reads it
  char* to = text.data();
  std::size_t left = bytes.size();
  std::size_t room = text.size();
  const std::unique_ptr<void, int (*)(iconv_t)> utf16(iconv_open("UTF-8", "UTF-16"), iconv_close);
  if (iconv(utf16.get(), &from, &left, &to, &room) == SIZE_MAX && errno != EINVAL) {
    throw UsageError(cat("it is damaged UTF-16 at byte ", bytes.size() - left));
  }
  return {text.data(), to};
}

std::string as_utf8(const std::string& text) {
  using Json = nlohmann::json;
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace brigade
