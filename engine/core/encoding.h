// How the bytes of a user's file become text.
#pragma once

#include <string>
#include <string_view>

namespace brigade {

// The whole file as UTF-8, without its byte order mark. Nothing is guessed: a file that its mark
// does not declare as UTF-16 keeps its bytes. Throws a UsageError for damaged UTF-16, whose message
// begins with "it is".
std::string text_of(std::string_view bytes);

}  // namespace brigade
