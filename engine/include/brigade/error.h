// Everything that brigade throws is an Error.
#pragma once

#include <brigade/types.h>

#include <stdexcept>

namespace brigade {

class BRIGADE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A bad argument or call on this rank. Nothing was sent, and the object is as it was.
class BRIGADE_API UsageError : public Error {
 public:
  using Error::Error;
};

// The ranks disagree about their tensors, their options or the operation that they are in.
class BRIGADE_API MismatchError : public Error {
 public:
  using Error::Error;
};

// A peer did not arrive in time. The reducer or group that waited cannot be used again.
class BRIGADE_API TimeoutError : public Error {
 public:
  using Error::Error;
};

// A peer died, left or gave up. The reducer or group that waited cannot be used again.
class BRIGADE_API PeerError : public Error {
 public:
  using Error::Error;
};

// Some rank abandoned this round, so its gradients mean nothing. The next round is sound.
class BRIGADE_API RoundAborted : public Error {
 public:
  using Error::Error;
};

}  // namespace brigade
