// The length of a row, measured without overflow, and the norms built on it.
#pragma once

#include "common/elements.h"
#include "delta/params.h"

namespace hrx::delta {

// One instruction on every target: the absolute value is an operand modifier.
HRX_DEVICE float raised_to_cover(float peak, float x) { return max_number(peak, __builtin_fabsf(x)); }

HRX_DEVICE float peak_of(const Run& run, float peak = 0) {
  HRX_UNROLL
  for (const float x : run.value) peak = raised_to_cover(peak, x);
  return peak;
}

// A power of two and its inverse; scaling by either is exact.
struct Unit {
  float size, inverse;

  // The unit in which `peak` measures from 2^Bits up to 2^(Bits + 1), as far as float32's range allows.
  template <int Bits>
  static HRX_DEVICE Unit fitting(float peak) {
    constexpr u32 kTwice = 1 << 23;  // in a float's bits
    u32 floor = greater(bit_cast<u32>(peak) & 255 * kTwice, (1 + Bits) * kTwice);
    if constexpr (Bits < 2) floor = lesser(floor, (253 + Bits) * kTwice);
    return {bit_cast<float>(floor - Bits * kTwice), bit_cast<float>((254 + Bits) * kTwice - floor)};
  }
};

struct RowLength {
  Unit unit;      // in which the largest element is 1 to 2
  float squares;  // their sum, in that unit

  // Takes the row, in its unit, to x / sqrt(sum(x * x) + root_eps^2). A zero row stays zero.
  HRX_DEVICE float normaliser(float root_eps) const {
    const float floor = root_eps * unit.inverse;
    // A floor too large to square dwarfs the sum, which is added only to pass a NaN on.
    const float length = floor > 0x1p40f ? floor + squares : square_root(fused(floor, floor, squares));
    return length == 0 ? 0 : reciprocal(length);
  }

  // Another row over that same length. The unit of a row of zeros is too small to measure the floor in.
  HRX_DEVICE Run divided(const Run& other, float root_eps) const {
    if (root_eps * unit.inverse > 0x1p40f) return scaled(other, reciprocal(root_eps));
    return scaled(scaled(other, normaliser(root_eps)), unit.inverse);
  }
};

// `Lanes` adjacent lanes share a row; `run_of(piece)` gives this lane's run of each of `pieces` pieces.
template <int Lanes, class RunOf>
HRX_DEVICE RowLength measure_row(int pieces, const RunOf& run_of, float least_peak = 0) {
  float peak = least_peak, squares = 0;
  for (int piece = 0; piece < pieces; ++piece) peak = peak_of(run_of(piece), peak);
  const Unit unit = Unit::fitting<0>(lanes_max<Lanes>(peak));
  for (int piece = 0; piece < pieces; ++piece) {
    const Run run = scaled(run_of(piece), unit.inverse);
    squares = add_dot(squares, run, run);
  }
  return {unit, lanes_sum<Lanes>(squares)};
}

// The norm kernel and the norms that the recurrent kernel fuses deal a row to lanes alike, so that they
// add in one order and give the same bits.
constexpr int kRowLanes = 16;
constexpr int kPieceChannels = kRowLanes * kChunkSize;

HRX_DEVICE int piece_channel(int piece) {
  return piece * kPieceChannels + lane_index() % kRowLanes * kChunkSize;
}

HRX_DEVICE float activate(float x, int activation) {
  return activation == kIdentity ? x : activation == kSilu ? x * sigmoid(x) : sigmoid(x);
}

HRX_DEVICE Run normalised(const Run& run, const RowLength& length, float root_eps) {
  return scaled(scaled(run, length.unit.inverse), length.normaliser(root_eps));
}

// One run of the result. A zero row, such as a skipped sequence's, stays zero whatever its gate holds.
template <int Rank>
HRX_DEVICE Run apply_norm(const NormFormula& norm, const Run& run, const RowLength& length,
                          const Tensor<Rank>& gate, const char* gate_row, int channel) {
  if (length.squares == 0) return {};
  Run result = scaled(normalised(run, length, norm.root_eps), norm.gain);
  if (norm.weight.data) {
    const Run weights = load_run(norm.weight, norm.weight.data, channel);
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) result.value[i] *= weights.value[i];
  }
  if (gate.data) {
    const Run gates = load_run(gate, gate_row, channel);
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) result.value[i] *= activate(gates.value[i], norm.activation);
  }
  return result;
}

}  // namespace hrx::delta
