// What the simulation does when a program breaks one of its rules. Any thread may call these.
#pragma once

#include <sstream>
#include <string>

namespace brigade::simulation {

template <class... Parts>
std::string words(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Prints the text, and adds it to the file that SIMULATION_REPORTS names, which fails the run.
// Without that file the process ends, unless a `Reports` takes the text. One text is reported once.
void report(const std::string& kind, const std::string& text);

// The same for a fault after which the program would only hang. It always ends a whole run's
// process.
void report_hang(const std::string& kind, const std::string& text);

}  // namespace brigade::simulation
