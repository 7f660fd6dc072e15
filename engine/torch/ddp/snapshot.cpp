#include "torch/ddp/snapshot.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <utility>

namespace brigade::ddp {
namespace {

constexpr std::size_t entry_alignment = 16;  // that of the widest type

at::Tensor typed(const at::Tensor& bytes, const Manifest::Entry& entry) {
  const auto [offset, size] = entry.range;
  return bytes.narrow(0, static_cast<std::int64_t>(offset), static_cast<std::int64_t>(size))
      .view(entry.type)
      .view(entry.sizes);
}

std::byte* start_of(const at::Tensor& bytes, const Manifest::Entry& entry) {
  return static_cast<std::byte*>(bytes.data_ptr()) + entry.range.offset;
}

bool is_flat_on_host(const at::Tensor& tensor) { return tensor.is_cpu() && is_flat(tensor); }

// For a GPU's bytes: far fewer, which change if any of those does. Each row of words becomes their
// sum under random weights, modulo 2^64. Two rows that differ have one sum in 2^32 cases at worst.
at::Tensor folded(const at::Tensor& bytes) {
  constexpr std::int64_t row = 1024;
  constexpr std::int64_t rows_at_a_time = 4096;
  at::Tensor weights = at::empty({row}, at::kLong);
  std::generate_n(weights.mutable_data_ptr<std::int64_t>(), row, std::mt19937_64());
  weights = weights.to(bytes.device());
  const at::Tensor words = bytes.view(at::kInt);
  const std::int64_t whole = words.numel() / row * row;
  std::vector sums{words.slice(0, whole).to(at::kLong)};
  for (const at::Tensor& rows :
       words.slice(0, 0, whole).view({whole / row, row}).split(rows_at_a_time))
    sums.push_back(rows.mul(weights).sum(1));
  return at::cat(sums);
}

}  // namespace

Manifest::Manifest(const std::vector<NamedTensor>& buffers) {
  for (const NamedTensor& buffer : buffers) {
    require_dense(buffer);
    add(buffer.name, buffer.tensor.scalar_type(), buffer.tensor.sizes().vec());
  }
}

// Each entry has two fields: its name, and its sizes followed by its type.
Manifest::Manifest(std::string_view text) {
  const auto fields = split_fields(text);
  for (std::size_t i = 0; i < fields.size(); i += 2) {
    std::vector<std::int64_t> numbers(fields[i + 1].size() / sizeof(std::int64_t));
    std::memcpy(numbers.data(), fields[i + 1].data(), fields[i + 1].size());
    add(fields[i], static_cast<at::ScalarType>(numbers.back()),
        {numbers.begin(), numbers.end() - 1});
  }
}

std::string Manifest::encode() const {
  std::vector<std::string> fields;
  for (const Entry& entry : entries_) {
    std::vector numbers = entry.sizes;
    numbers.push_back(static_cast<std::int64_t>(entry.type));
    fields.push_back(entry.name);
    fields.emplace_back(reinterpret_cast<const char*>(numbers.data()),
                        numbers.size() * sizeof(std::int64_t));
  }
  return join_fields(fields);
}

void Manifest::add(std::string name, at::ScalarType type, std::vector<std::int64_t> sizes) {
  const std::size_t size = c10::multiply_integers(sizes) * c10::elementSize(type);
  entries_.push_back({std::move(name), type, std::move(sizes), {bytes_, size}});
  bytes_ += (size + entry_alignment - 1) / entry_alignment * entry_alignment;
}

bool Manifest::describes(const std::vector<NamedTensor>& buffers) const {
  return std::ranges::equal(entries_, buffers, [](const Entry& entry, const NamedTensor& buffer) {
    return entry.name == buffer.name && entry.fits(buffer.tensor);
  });
}

const Manifest::Entry* Manifest::find(const NamedTensor& buffer) const {
  const auto found = std::ranges::lower_bound(entries_, buffer.name, {}, &Entry::name);
  const bool same = found != entries_.end() && found->name == buffer.name;
  return same && found->fits(buffer.tensor) ? &*found : nullptr;
}

c10::Device place_for(const std::vector<NamedTensor>& buffers) {
  const auto found = std::ranges::find_if(buffers, &at::Tensor::is_cuda, &NamedTensor::tensor);
  return found == buffers.end() ? at::kCPU : found->tensor.device();
}

Snapshot Snapshot::of(const std::vector<NamedTensor>& buffers, c10::Device place) {
  auto manifest = std::make_shared<const Manifest>(buffers);
  const auto bytes =
      at::zeros({static_cast<std::int64_t>(manifest->bytes())}, at::dtype(at::kByte).device(place));
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Manifest::Entry& entry = manifest->entries()[i];
    const at::Tensor& buffer = buffers[i].tensor;
    if (entry.range.size == 0) continue;
    if (place.is_cpu() && is_flat_on_host(buffer)) {
      std::memcpy(start_of(bytes, entry), buffer.const_data_ptr(), entry.range.size);
    } else {
      typed(bytes, entry).copy_(buffer);
    }
  }
  return {std::move(manifest), bytes};
}

void Snapshot::restore(const Manifest::Entry& entry, const at::Tensor& buffer) const {
  if (entry.range.size == 0) return;
  if (!bytes.is_cpu() || !is_flat_on_host(buffer)) return overwrite(buffer, typed(bytes, entry));
  std::memcpy(buffer.data_ptr(), start_of(bytes, entry), entry.range.size);
}

std::string Snapshot::encode() const {
  std::string values;
  if (bytes.numel() > 0) {
    const at::Tensor on_host = bytes.cpu();
    values.assign(static_cast<const char*>(on_host.const_data_ptr()), on_host.nbytes());
  }
  return join_fields(std::array{manifest->encode(), std::move(values)});
}

std::string Snapshot::digest() const {
  if (bytes.numel() == 0) return manifest->encode();
  return cat(manifest->encode(), checksum_of(bytes.is_cpu() ? bytes : folded(bytes)));
}

// CUDA has read memory that is not pinned by the time that it returns from queueing the copy.
Snapshot Snapshot::decode(const std::string& text, c10::Device place) {
  auto fields = split_fields(text);
  const at::Tensor values = at::from_blob(fields.at(1).data(), {std::ssize(fields[1])}, at::kByte);
  return {std::make_shared<const Manifest>(fields[0]),
          values.to(place, at::kByte, /*non_blocking=*/true, /*copy=*/true)};
}

}  // namespace brigade::ddp
