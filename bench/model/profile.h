// A model as the benchmark knows it: its gradients, and when backward has each one ready.
#pragma once

#include <brigade/reducer.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace brigade::bench {

struct Profile {
  std::vector<TensorSpec> tensors;  // in the order of the forward pass
  std::vector<double> ready;        // in seconds, for each

  double backward() const;
  std::size_t bytes() const;
  // The tensors' indices, in the order of arrival.
  std::vector<std::size_t> order() const;
};

// The text of a shipped profile, or else of that file.
std::string profile_text(const std::string& model);

// `backward_ms` stretches the recorded times. Where there are none it is required, and the
// gradients arrive last row first, each after a share that is in proportion to its size.
// Throws a UsageError that names the `source` and the line.
Profile parse_profile(std::string_view text, const std::string& source,
                      std::optional<double> backward_ms);

}  // namespace brigade::bench
