#include "bucket/profile.h"

#include <iomanip>
#include <locale>
#include <sstream>

namespace brigade {

std::string encode_profile(std::span<const TensorEntry> tensors, std::span<const double> seconds) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << "# brigade profile 1\nname,shape,dtype,normalization,ready_ms\n"
       << std::fixed << std::setprecision(4);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorEntry& tensor = tensors[i];
    // A name that starts with a sign could pass for a comment, or for a spreadsheet's formula.
    const char first = tensor.name.empty() ? ' ' : tensor.name.front();
    const char* guard = first == '_' || std::isalnum(first, text.getloc()) ? "" : "'";
    text << std::quoted(guard + tensor.name, '"', '"') << ',' << tensor.count << ','
         << name_of(tensor.type) << ',' << tensor.normalization << ',' << seconds[i] * 1e3 << '\n';
  }
  return text.str();
}

}  // namespace brigade
