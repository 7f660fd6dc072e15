#include "core/environment.h"

#include <brigade/error.h>

#include <cstdlib>

#include "core/text.h"
#include "support/catch.h"

namespace brigade {
namespace {

Environment read_with(const char* name, const char* value) {
  struct Restore {
    const char* name;
    ~Restore() { unsetenv(name); }
  } restore{name};
  setenv(name, value, 1);
  return Environment::read();
}

std::string refusal(const char* name, const char* value) {
  try {
    read_with(name, value);
  } catch (const UsageError& error) {
    return error.what();
  }
  return "accepted";
}

TEST_CASE("the environment is read in any letter case") {
  REQUIRE(read_with("BRIGADE_TRANSPORT", "MPI").transport == TransportChoice::mpi);
  REQUIRE(read_with("BRIGADE_TIMEOUT", "1.5").timeout.count() == 1500);
  REQUIRE(read_with("BRIGADE_LOG", "Debug:all").log_all_ranks);
  REQUIRE(read_with("BRIGADE_TRANSPROT", "shm").unknown.back() == "BRIGADE_TRANSPROT");
}

TEST_CASE("a bad value is an error that lists the good ones") {
  REQUIRE(refusal("BRIGADE_TRANSPORT", "tcp").find("auto, shm, mpi, gloo") != std::string::npos);
  REQUIRE(refusal("BRIGADE_LOG", "loud").find("debug, info, warning") != std::string::npos);
  for (const char* value : {"0", "-1", "nan", "10s", "1e99"}) {
    REQUIRE(refusal("BRIGADE_TIMEOUT", value).find("a number of seconds") != std::string::npos);
  }
}

TEST_CASE("runs of ranks are written as ranges") {
  REQUIRE(describe_ranks(std::vector{3}) == "rank 3");
  REQUIRE(describe_ranks(std::vector{0, 1, 2, 5, 7, 8}) == "ranks 0-2, 5, 7-8");
}

TEST_CASE("joined fields come apart again, and a cut message is an error") {
  const std::vector<std::string> fields{"", "3:a", std::string("\0:", 2)};
  REQUIRE(split_fields(join_fields(fields)) == fields);
  REQUIRE_THROWS_AS(split_fields("5:abc"), Error);
}

}  // namespace
}  // namespace brigade
