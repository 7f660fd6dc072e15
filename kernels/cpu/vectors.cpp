// A pass in vectors. Highway compiles this file once per instruction set and picks one at run time.

#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vectors.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>

#include "kernels/cpu/formats-inl.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/tally-inl.h"

HWY_BEFORE_NAMESPACE();
namespace brigade::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const char* target_name() { return "scalar"; }
std::size_t run_target(const Pass& /*pass*/) { return 0; }

#else

constexpr std::size_t kLine = 64;
constexpr std::size_t kPrefetchBytes = 2048;

template <class Format>
using ElementOf = typename Format::Element;
template <class Format>
using RealOf = Real<ElementOf<Format>>;
template <class Format>
constexpr std::size_t kStep = 2 * kLanes<RealOf<Format>>;
template <class Format>
constexpr std::size_t kBlock = kStepsInBlock* kStep<Format>;

template <class Format>
HWY_INLINE void prefetch_after(const ElementOf<Format>* step) {
  const auto ahead = reinterpret_cast<std::uintptr_t>(step) + kPrefetchBytes;
  for (std::size_t byte = 0; byte < kStep<Format> * sizeof(*step); byte += kLine) {
    // It may lie past the array, where no pointer may.
    hwy::Prefetch(reinterpret_cast<const char*>(ahead + byte));
  }
}

template <class Format>
HWY_INLINE typename Format::Raw read(const void* array, std::size_t at) {
  const auto* step = static_cast<const ElementOf<Format>*>(array) + at;
  prefetch_after<Format>(step);
  return Format::load(step);
}

template <class Format>
HWY_INLINE void write(typename Format::Raw raw, void* array, std::size_t at, bool streaming) {
  auto* step = static_cast<ElementOf<Format>*>(array) + at;
  if (!streaming) prefetch_after<Format>(step);
  Format::store(raw, step, streaming);
}

template <class R>
HWY_INLINE Pair<R> divide(Pair<R> x, const Divisor<R>& divisor) {
  if (divisor.exact) {
    const auto factor = hn::Set(Tag<R>(), divisor.reciprocal);
    return {hn::Mul(x.a, factor), hn::Mul(x.b, factor)};
  }
  const auto value = hn::Set(Tag<R>(), divisor.value);
  return {hn::Div(x.a, value), hn::Div(x.b, value)};
}

bool aligned(std::span<void* const> outputs) {
  std::uintptr_t bits = 0;
  for (void* output : outputs) bits |= reinterpret_cast<std::uintptr_t>(output);
  return bits % kLine == 0;
}

template <class Format>
std::size_t copy(const Pass& pass) {
  using R = RealOf<Format>;
  const auto* source = static_cast<const ElementOf<Format>*>(pass.inputs[0]);
  void* destination = pass.outputs.empty() ? nullptr : pass.outputs[0];
  const std::size_t count = pass.count - pass.count % kStep<Format>;
  const bool measure = pass.local.into != nullptr;
  Tally<R> tally(pass.local);
  for (std::size_t first = 0; first < count; first += kBlock<Format>) {
    const std::size_t end = std::min(first + kBlock<Format>, count);
    auto block = Block<R>::empty();
    for (std::size_t at = first; at < end; at += kStep<Format>) {
      const auto raw = read<Format>(source, at);
      if (measure) block.add(Format::widen(raw), tally.bound());
      if (destination != nullptr) write<Format>(raw, destination, at, false);
    }
    if (measure) tally.template add<Format>(block, source + first, end - first);
  }
  if (measure) tally.finish(count);
  return count;
}

// Two pointers are copied, so that they stay in registers.
template <bool kTwo, class Pointer>
HWY_INLINE auto hold(std::span<Pointer const> pointers) {
  if constexpr (kTwo) {
    return std::array{pointers[0], pointers[1]};
  } else {
    return pointers;
  }
}

// The options are tested inside the loop: branches that never change cost little beside memory,
// and far less than compiling every combination. Only two ranks with a lossless wire, who have the
// fewest bytes to hide the branches behind, get a loop of their own.
template <class In, class Out = In, bool kTwoRanks = false>
std::size_t reduce(const Pass& pass) {
  using R = RealOf<In>;
  const auto inputs = hold<kTwoRanks>(pass.inputs);
  const auto outputs = hold<kTwoRanks>(pass.outputs);
  const std::size_t input_count = inputs.size();
  const std::size_t output_count = outputs.size();
  const std::size_t count = pass.count - pass.count % kStep<In>;
  const Divisor<R> divisor(pass.divisor);
  const DType wire = kTwoRanks ? DType::fp64 : pass.wire;
  const bool streaming = pass.streaming && aligned(outputs);
  const bool measure_local = pass.local.into != nullptr;
  const bool measure_reduced = pass.reduced.into != nullptr;
  const std::size_t own = measure_local ? pass.own : input_count;
  Tally<R> local(pass.local);
  Tally<R> reduced(pass.reduced);

  // A tally may read its block again, so an input that is about to be overwritten is saved.
  const bool save = measure_local && std::ranges::find(outputs, inputs[own]) != outputs.end();
  HWY_ALIGN std::array<ElementOf<In>, kBlock<In>> saved;

  for (std::size_t first = 0; first < count; first += kBlock<In>) {
    const std::size_t end = std::min(first + kBlock<In>, count);
    auto local_block = Block<R>::empty();
    auto reduced_block = Block<R>::empty();
    for (std::size_t at = first; at < end; at += kStep<In>) {
      Pair<R> total{hn::Zero(Tag<R>()), hn::Zero(Tag<R>())};
#pragma GCC unroll 2
      for (std::size_t input = 0; input < input_count; ++input) {
        const auto raw = read<In>(inputs[input], at);
        if (input == own) {
          local_block.add(In::widen(raw), local.bound());
          if (save) In::store(raw, saved.data() + (at - first), false);
        }
        const Pair<R> term = round_to(wire, In::widen(raw));
        total = input == 0 ? term : Pair<R>{hn::Add(total.a, term.a), hn::Add(total.b, term.b)};
      }
      const auto result = Out::narrow(round_to(wire, divide(total, divisor)));
      if (measure_reduced) reduced_block.add(Out::widen(result), reduced.bound());
#pragma GCC unroll 2
      for (std::size_t i = 0; i < output_count; ++i) {
        const bool cached = i < input_count && outputs[i] == inputs[i];
        write<Out>(result, outputs[i], at, streaming && !cached);
      }
    }
    if (measure_local) {
      const auto* data =
          save ? saved.data() : static_cast<const ElementOf<In>*>(inputs[own]) + first;
      local.template add<In>(local_block, data, end - first);
    }
    if (measure_reduced) {
      const auto* data = static_cast<const ElementOf<Out>*>(outputs[0]) + first;
      reduced.template add<Out>(reduced_block, data, end - first);
    }
  }
  if (streaming) hwy::FlushStream();
  if (measure_local) local.finish(count);
  if (measure_reduced) reduced.finish(count);
  return count;
}

template <class Format>
std::size_t within(const Pass& pass) {
  if (pass.verbatim) return copy<Format>(pass);
  if (pass.inputs.size() == 2 && pass.outputs.size() == 2 && pass.wire == DType::fp64) {
    return reduce<Format, Format, true>(pass);
  }
  return reduce<Format>(pass);
}

const char* target_name() {
  return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
}

std::size_t run_target(const Pass& pass) {
  using enum DType;
  const DType from = pass.input_type;
  const DType to = pass.output_type;
  // Without an output, a tally would have nothing to read again.
  if (pass.outputs.empty() && !pass.verbatim) return 0;
  if (from == fp32 && to == fp32) return within<Plain<float>>(pass);
  if (from == bf16 && to == bf16) return within<Bf16ToItself>(pass);
  if (from == fp16 && to == fp16) return within<Fp16>(pass);
  if (from == fp64 && to == fp64 && pass.wire == fp64) return within<Plain<double>>(pass);
  if (from == fp32 && to == bf16) return reduce<Plain<float>, Bf16>(pass);
  if (from == fp32 && to == fp16) return reduce<Plain<float>, Fp16>(pass);
  if (from == bf16 && to == fp32) return reduce<Bf16, Plain<float>>(pass);
  if (from == fp16 && to == fp32) return reduce<Fp16, Plain<float>>(pass);
  return 0;
}

#endif

}  // namespace brigade::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace brigade::cpu {

HWY_EXPORT(run_target);
HWY_EXPORT(target_name);

std::size_t run_vectors(const Pass& pass) { return HWY_DYNAMIC_DISPATCH(run_target)(pass); }

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace brigade::cpu
#endif
