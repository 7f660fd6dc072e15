// How the bytes of a user's file become text.
#pragma once

#include <string>
#include <string_view>

namespace brigade {

// The whole file as UTF-8, without its byte order mark. Nothing is guessed: unless the mark
// says UTF-16, the bytes stay as they are. Throws a UsageError for damaged UTF-16, whose message
// begins with "it is".
std::string text_of(std::string_view bytes);

// The text with a replacement character for each byte that is not UTF-8.
std::string as_utf8(const std::string& text);

}  // namespace brigade
