#include "torch/ddp/snapshot.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>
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

Snapshot Snapshot::of(const std::vector<NamedTensor>& buffers,
                      std::shared_ptr<const Manifest> manifest, Device& device) {
  const c10::Device place = torch_device(device.id());
  const auto bytes =
      at::zeros({static_cast<std::int64_t>(manifest->bytes())}, at::dtype(at::kByte).device(place));
  Stream stream = current_stream(device.id());
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Manifest::Entry& entry = manifest->entries()[i];
    const at::Tensor& buffer = buffers[i].tensor;
    if (entry.range.size == 0) continue;
    if (is_flat(buffer) && buffer.device() == place) {
      device.copy(stream, start_of(bytes, entry), buffer.const_data_ptr(), entry.range.size);
    } else {
      typed(bytes, entry).copy_(buffer);
    }
  }
  return {std::move(manifest), bytes};
}

at::Tensor Snapshot::values(const Manifest::Entry& entry) const { return typed(bytes, entry); }

void Snapshot::restore(const Manifest::Entry& entry, const at::Tensor& buffer,
                       Device& device) const {
  if (entry.range.size == 0) return;
  if (!is_flat(buffer) || buffer.device() != bytes.device()) {
    return overwrite(buffer, values(entry));
  }
  device.copy(current_stream(device.id()), buffer.data_ptr(), start_of(bytes, entry),
              entry.range.size);
}

// The bytes, the manifest, and then the manifest's length.
at::Tensor Snapshot::encode() const {
  std::string text = manifest->encode();
  const std::size_t length = text.size();
  text.append(reinterpret_cast<const char*>(&length), sizeof length);
  at::Tensor body = at::empty({bytes.numel() + std::ssize(text)}, at::kByte);
  body.narrow(0, 0, bytes.numel()).copy_(bytes);
  text.copy(static_cast<char*>(body.data_ptr()) + bytes.numel(), text.size());
  return body;
}

Snapshot Snapshot::decode(const at::Tensor& body, Device& device) {
  std::size_t length = 0;
  const char* end = static_cast<const char*>(body.const_data_ptr()) + body.numel() - sizeof length;
  std::memcpy(&length, end, sizeof length);
  auto manifest = std::make_shared<const Manifest>(std::string_view(end - length, length));
  const auto size = static_cast<std::int64_t>(manifest->bytes());
  return {std::move(manifest), body.narrow(0, 0, size).to(torch_device(device.id()))};
}

bool Snapshot::operator==(const Snapshot& other) const {
  if (manifest != other.manifest && manifest->encode() != other.manifest->encode()) return false;
  // torch compares on the host one element at a time.
  if (!bytes.is_cpu()) return bytes.equal(other.bytes);
  return bytes.numel() == 0 ||
         std::memcmp(bytes.const_data_ptr(), other.bytes.const_data_ptr(), bytes.nbytes()) == 0;
}

}  // namespace brigade::ddp
