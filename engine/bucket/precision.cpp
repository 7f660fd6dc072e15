#include "bucket/precision.h"

#include <brigade/error.h>
#include <fnmatch.h>

#include <algorithm>
#include <unordered_map>

#include "core/text.h"

namespace brigade {
namespace {

// For each tensor, a pattern that matches it, or null. A pattern that is a tensor's very name means
// that tensor alone, whatever characters it holds.
std::vector<const std::string*> matches(std::span<const TensorEntry> tensors, const char* option,
                                        const std::vector<std::string>& patterns) {
  std::unordered_map<std::string_view, std::size_t> by_name;
  for (std::size_t i = 0; i < tensors.size(); ++i) by_name.emplace(tensors[i].name, i);

  std::vector<const std::string*> result(tensors.size());
  for (const std::string& pattern : patterns) {
    if (const auto exact = by_name.find(pattern); exact != by_name.end()) {
      result[exact->second] = &pattern;
      continue;
    }
    bool found = false;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (fnmatch(pattern.c_str(), tensors[i].name.c_str(), 0) != 0) continue;
      result[i] = &pattern;
      found = true;
    }
    if (!found) {
      throw UsageError(cat(option, ": \"", pattern, "\" matches nothing. Remove it, or write a ",
                           "glob for a whole name, such as \"", tensors.front().name, "\"."));
    }
  }
  return result;
}

}  // namespace

bool matches_any(const std::string& pattern, std::span<const TensorEntry> tensors) {
  return std::ranges::any_of(tensors, [&](const TensorEntry& tensor) {
    return tensor.name == pattern || fnmatch(pattern.c_str(), tensor.name.c_str(), 0) == 0;
  });
}

void assign_wire_types(std::span<TensorEntry> tensors, const Options& options) {
  const auto wire = options.wire_dtype;
  if (wire && size_of(*wire) != 2) {
    throw UsageError(cat("wire_dtype must be fp16 or bf16, not ", name_of(*wire),
                         ". Leave it out to send gradients in their own type."));
  }
  if (options.wire_allow && !wire) {
    throw UsageError("wire_allow has no effect without wire_dtype. Set that to fp16 or bf16.");
  }
  if (options.wire_allow && options.wire_allow->empty()) {
    throw UsageError(
        "wire_allow is empty, so nothing would use wire_dtype. Leave one of them out.");
  }

  const std::vector<std::string> none;
  const auto allowed =
      matches(tensors, "wire_allow", options.wire_allow ? *options.wire_allow : none);
  const auto denied = matches(tensors, "wire_deny", options.wire_deny);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    TensorEntry& tensor = tensors[i];
    if (allowed[i] != nullptr && denied[i] != nullptr) {
      throw UsageError(cat(tensor.name, " is in both wire_allow (\"", *allowed[i],
                           "\") and wire_deny (\"", *denied[i], "\"). Take it off one list."));
    }
    const bool deny =
        denied[i] != nullptr || (wire && tensor.normalization && allowed[i] == nullptr);
    if (deny) {
      tensor.codec = &Codec::of(tensor.type == DType::fp64 ? DType::fp64 : DType::fp32);
    } else if (wire && (allowed[i] != nullptr || !options.wire_allow)) {
      tensor.codec = &Codec::of(*wire);
    } else {
      tensor.codec = &Codec::of(tensor.type);
    }
  }
}

}  // namespace brigade
