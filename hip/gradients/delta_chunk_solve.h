// Fills the record of one chunk of one value head, as far as that needs no state; see delta_chunk.h.
#pragma once

#include "arch/roles.h"
#include "gradients/delta_chunk.h"

namespace hrx::delta::backward {

template <class Config>
class Solve {
  using Rows = ChunkRows<kWidth>;
  using Runs = Run[Rows::kTokens];
  static constexpr int kParts = kChunkTokens / Rows::kTokens;
  // A gate of -inf must leave the later ones their precision. This one gives a decay of 0 too.
  static constexpr float kLeastLog2Gate = -150;
  static_assert(Config::threads == kStagingThreads && Config::tokens == kChunkTokens &&
                Config::width == kWidth && Config::record_bytes == sizeof(Record) &&
                Config::key_record_bytes == sizeof(Directions));

 public:
  using Params = backward::Params;
  static constexpr int kThreads = Config::threads;

  // Matrices are kept as [j][i], for lane i.
  struct Shared {
    union {
      RowTile<Float16, kChunkTokens, kWidth> directions[kSides];
      alignas(kChunkBytes) float coupling[kChunkTokens][kChunkTokens];  // beta B
    };
    FloatTile<kChunkTokens, kChunkTokens> dots[kSides];
    alignas(kChunkBytes) float gains[kSides][kChunkTokens];
    float log2_decays[kChunkTokens], betas[kChunkTokens];
    float inputs[kDirections][kParts], lasting_inputs[kDirections][kParts];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int heads = p.forward.v.extent[kHead], slot = group_index() / heads, head = group_index() % heads;
    const SlotChunk chunk(p.forward.sequences, slot);
    if (chunk.tokens() <= 0) return;
    if (wave_index() == 0) stage_gates(p.forward, chunk, head, shared);
    HRX_NO_UNROLL
    for (int side = 0; side < kSides; ++side) stage_directions(reread(p), chunk, slot, head, side, shared);
    barrier();
    Record& record = record_of(reread(p), slot, head);
    HRX_NO_UNROLL
    for (int direction = 0; direction < kDirections; ++direction)
      copy_inputs(reread(p), chunk, head, direction, shared, record.sweeps[direction]);
    multiply_keys(shared);
    barrier();
    if (wave_index() < kSides) {
      store_triangle(wave_index(), shared, record);
    } else {
      store_factors(wave_index() - kSides, shared, record);
    }
  }

 private:
  static HRX_DEVICE void stage_gates(const DeltaParams& p, const SlotChunk& chunk, int head, Shared& shared) {
    const int i = lane_index(), token = lesser(i, chunk.tokens() - 1);
    const float gate = kLog2E * load_float(chunk.row(p.g, token, head), p.g.dtype);
    const float beta = load_float(chunk.row(p.beta, token, head), p.beta.dtype);
    const float log2_gate = i < chunk.tokens() ? greater(gate, kLeastLog2Gate) : 0;
    shared.log2_decays[i] = sum_over_lanes(log2_gate).before + log2_gate;
    shared.betas[i] = i < chunk.tokens() ? beta : 0;
  }

  static HRX_DEVICE void load_rows(const Tensor<4>& tensor, const SlotChunk& chunk, int head, Runs& runs) {
    const auto load = [&](auto format) HRX_INLINE_LAMBDA {
      auto rows = Rows::template fetch<decltype(format)>(tensor, chunk.sequence, head);
      rows.start(chunk.first + Rows::first_token(), chunk.sequence.length);
      rows.take_all(runs);
    };
    with_format(load, tensor);
  }

  // No unit is under the norm's floor, so that no gain is tiny: the gradient of a row of zeros has it as a
  // factor.
  static HRX_DEVICE void stage_directions(const Params& p, const SlotChunk& chunk, int slot, int head,
                                          int side, Shared& shared) {
    const DeltaParams& forward = p.forward;
    const int key_head = key_head_of(forward, head);
    const bool records = head == value_head_of(forward, key_head, 0);
    Directions& directions = directions_of(p, slot, key_head);
    Runs runs = {};
    load_rows(side == kKeys ? forward.k : forward.q, chunk, key_head, runs);
    HRX_UNROLL
    for (int i = 0; i < Rows::kTokens; ++i) {
      const int token = Rows::first_token() + i;
      const RowLength length =
          measure_row<Rows::kLanes>(1, [&](int) HRX_INLINE_LAMBDA { return runs[i]; }, forward.root_eps);
      const Chunk direction = to_float16(scaled(runs[i], length.unit.inverse));
      store_whole(shared.directions[side].chunk(token, Rows::run_index()), direction);
      if (records) store_whole(directions.rows[side][token][Rows::run_index()], direction);
      if (Rows::run_index() != 0) continue;
      shared.gains[side][token] = length.normaliser(forward.root_eps);
      if (!records) continue;
      directions.gains[side][token] = length.normaliser(forward.root_eps);
      directions.scales[side][token] = length.unit.inverse;
    }
  }

  static HRX_DEVICE float decay_to_end(const Shared& shared, int token) {
    return exp2_fast(shared.log2_decays[kChunkTokens - 1] - shared.log2_decays[token]);
  }

  static HRX_DEVICE void copy_inputs(const Params& p, const SlotChunk& chunk, int head, int direction,
                                     Shared& shared, Sweep& sweep) {
    const bool forwards = direction == kForwards;
    Runs runs = {};
    load_rows(forwards ? p.forward.v : p.grad_out, chunk, head, runs);
    float inputs = 0, lasting_inputs = 0;
    HRX_UNROLL
    for (int i = 0; i < Rows::kTokens; ++i) {
      const int token = Rows::first_token() + i;
      const Run run = scaled(runs[i], forwards ? 1 : p.forward.scale);
      store_aligned_floats(&sweep.values[token][Rows::run_index() * kChunkSize], run);
      const float peak = peak_of(run) * (forwards ? magnitude(shared.betas[token]) : 1);
      inputs += peak;
      lasting_inputs +=
          peak * (forwards ? decay_to_end(shared, token) : exp2_fast(shared.log2_decays[token]));
    }
    inputs = lanes_max<Rows::kLanes>(inputs);
    lasting_inputs = lanes_max<Rows::kLanes>(lasting_inputs);
    if (Rows::run_index() != 0) return;
    shared.inputs[direction][Rows::first_token() / Rows::kTokens] = inputs;
    shared.lasting_inputs[direction][Rows::first_token() / Rows::kTokens] = lasting_inputs;
  }

  // Q K^T and K K^T. A wave takes one side's dots for 16 tokens.
  static HRX_DEVICE void multiply_keys(Shared& shared) {
    const int side = wave_index() % kSides, first_i = wave_index() / kSides * kTileSize;
    attention::FloatTile<1, kTokenTiles> dots = {};
    auto keys = read_ahead<kWidthTiles, kTokenTiles, 0>([&](int step, int tile) HRX_INLINE_LAMBDA {
      return shared.directions[kKeys].right_operand(tile * kTileSize, step * kTileSize);
    });
    const auto own = [&](int, int step) HRX_INLINE_LAMBDA {
      return shared.directions[side].left_operand(first_i, step * kTileSize);
    };
    attention::add_product<kWidthTiles>(dots, own, keys);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int i = first_i + accumulator_row(lane_index(), slot);
      dots.each_in_row(slot, lane_index(), [&](float dot, int j) HRX_INLINE_LAMBDA {
        store_whole(shared.dots[side].at(j, i), dot);
      });
    }
  }

  // Lane i finds row i of P, or of Z by substitution.
  static HRX_DEVICE void store_triangle(int side, Shared& shared, Record& record) {
    const int i = pinned(lane_index());
    const float gain = shared.gains[side][i], log2_decay = shared.log2_decays[i];
    float row[kChunkTokens];
    HRX_UNROLL
    for (int j = 0; j < kChunkTokens; ++j) {
      const float dot = load_whole(shared.dots[side].at(j, i)) * gain * shared.gains[kKeys][j];
      row[j] = j < i + (side == kQueries) ? dot * exp2_fast(log2_decay - shared.log2_decays[j]) : 0;
    }
    if (side == kKeys) {
      HRX_UNROLL
      for (int j = 0; j < kChunkTokens; ++j) store_whole(shared.coupling[j][i], row[j] * shared.betas[i]);
      wave_barrier();
      HRX_UNROLL
      for (int j = kChunkTokens - 2; j >= 0; --j) {
        HRX_UNROLL
        for (int m = kChunkTokens - 1; m > j; --m) row[j] = fused(-row[m], shared.coupling[j][m], row[j]);
        if (j % 2 == 0) schedule_boundary();
      }
    }
    HRX_UNROLL
    for (int j = 0; j < kChunkTokens; j += kChunkSize) {
      Run run;
      HRX_UNROLL
      for (int c = 0; c < kChunkSize; ++c) run.value[c] = row[j + c];
      store_whole(record.triangles[i][((side == kQueries) * kChunkTokens + j) / kChunkSize], to_float16(run));
    }
  }

  static HRX_DEVICE void store_factors(int direction, const Shared& shared, Record& record) {
    const int i = lane_index();
    const bool forwards = direction == kForwards;
    const float from_start = exp2_fast(shared.log2_decays[i]), to_end = decay_to_end(shared, i);
    const float beta = shared.betas[i], key_gain = shared.gains[kKeys][i];
    ScanFactors& factors = record.sweeps[direction].factors;
    factors.beta[i] = beta;
    factors.recall[i] = (forwards ? -from_start : to_end) * key_gain;
    factors.write[i] = (forwards ? to_end : -from_start) * beta * key_gain;
    factors.query[i] = from_start * shared.gains[kQueries][i];
    if (forwards) record.log2_decays[i] = shared.log2_decays[i];
    const float entry_decay = lanes_max<kWaveSize>(forwards ? from_start : to_end);
    const float inputs = lanes_sum<kParts>(shared.inputs[direction][i % kParts]);
    const float lasting_inputs = lanes_sum<kParts>(shared.lasting_inputs[direction][i % kParts]);
    if (i < kChunkTokens - 1) return;
    factors.decay = from_start;
    factors.entry_decay = entry_decay;
    factors.inputs = inputs;
    factors.lasting_inputs = lasting_inputs;
  }
};

}  // namespace hrx::delta::backward
