// The solve's dot products, and the scan's operands, under a decay for each key channel; see chunk.h.
//
// The decay from token j to token i lies inside the sum over channels, so it must be shared out between the
// two rows. Any one pivot for the chunk would make some shares overflow. So the chunk is halved five times,
// and each pair is pivoted where it is first parted: both shares are then products of gates, and at most 1.
#pragma once

#include "delta/chunk.h"

namespace hrx::delta {

// A thread's run of four adjacent tokens, decayed within blocks of tokens that double up to the chunk.
template <int KeyDim>
class DecayedRows {
  using Rows = ChunkRows<KeyDim>;
  static constexpr int kTokens = Rows::kTokens;
  using Runs = Run[kTokens];
  static_assert(kTokens == 4);

 public:
  using Directions = RowTile<Float16, kChunkTokens, KeyDim>;
  using Dots = FloatTile<kChunkTokens, kChunkTokens>;
  using Totals = FloatTile<kChunkTokens / kTokens, KeyDim>;

  // `directions` hold `queries` and `keys` on entry. Both it and `dots` are of queries, then of keys.
  HRX_DEVICE void multiply(const Runs& queries, const Runs& keys, Runs& gates, Directions* directions,
                           Dots* dots, Totals& totals) {
    multiply_level(0, directions, dots);
    HRX_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      HRX_UNROLL
      for (float& x : gates[i].value) x = exp_fast(x);
      queries_[i] = times(queries[i], gates[i]);
      keys_[i] = times(keys[i], gates[i]);
      lasting_[i] = keys[i];
    }
    // From here on, `gates[i]` is the decay over all of the block that starts at token i.
    HRX_UNROLL
    for (int half = 1; half < kTokens; half *= 2) {
      barrier();
      HRX_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        stage(i, i & half, directions);
        widen_block(i, i & half, gates[(i ^ half) & -half]);
      }
      HRX_UNROLL
      for (int i = 0; i < kTokens; i += 2 * half) gates[i] = times(gates[i], gates[i + half]);
      barrier();
      multiply_level(half, directions, dots);
    }
    total_ = gates[0];
    HRX_NO_UNROLL
    for (int half = kTokens; half < kChunkTokens; half *= 2) {
      const bool later = Rows::first_token() & half;
      barrier();
      HRX_UNROLL
      for (int i = 0; i < kTokens; ++i) stage(i, later, directions);
      totals.store(Rows::first_token() / kTokens, Rows::run_index(), total_);
      barrier();
      const Run other = totals.load((Rows::first_token() ^ half) / kTokens, Rows::run_index());
      HRX_UNROLL
      for (int i = 0; i < kTokens; ++i) widen_block(i, later, other);
      total_ = times(total_, other);
      multiply_level(half, directions, dots);
    }
  }

  HRX_DEVICE void store(ChunkRecord& record) const {
    DecayedOperands<KeyDim>& operands = DecayedOperands<KeyDim>::after(record);
    const int index = Rows::run_index();
    HRX_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      const int token = Rows::first_token() + i;
      operands.queries[token][index] = to_float16(queries_[i]);
      operands.keys[token][index] = to_float16(keys_[i]);
      operands.lasting_keys[token][index] = to_float16(lasting_[i]);
      const float peak = lanes_max<Rows::kLanes>(peak_of(lasting_[i]));
      if (index == 0) record.factors.to_end[token] = peak;
    }
    if (Rows::first_token() == 0) store_aligned_floats(operands.decay + index * kChunkSize, total_);
  }

  // Over the chunk, among all channels.
  HRX_DEVICE bool any_decay_over(float bound) const {
    float weakest = 0;
    HRX_UNROLL
    for (const float x : total_.value) weakest = max_number(weakest, x);
    return wave_any(weakest > bound);
  }

  HRX_DEVICE void store_second_terms(ChunkRecord& record) const {
    HRX_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      DecayedOperands<KeyDim>::after(record).lasting_remainders[Rows::first_token() + i][Rows::run_index()] =
          second_float16_terms(lasting_[i]);
    }
  }

 private:
  static HRX_DEVICE Run times(Run run, const Run& factors) {
    HRX_UNROLL
    for (int c = 0; c < kChunkSize; ++c) run.value[c] *= factors.value[c];
    return run;
  }

  // A token in the `later` of two blocks reads from their pivot on. One in the earlier is read up to it.
  HRX_DEVICE void stage(int i, bool later, Directions* directions) const {
    const int row = Rows::first_token() + i, index = Rows::run_index();
    Run key;
    HRX_UNROLL
    for (int c = 0; c < kChunkSize; ++c) key.value[c] = later ? keys_[i].value[c] : lasting_[i].value[c];
    store_whole(directions[1].chunk(row, index), to_float16(key));
    if (later) store_whole(directions[0].chunk(row, index), to_float16(queries_[i]));
  }

  HRX_DEVICE void widen_block(int i, bool later, const Run& other_block) {
    HRX_UNROLL
    for (int c = 0; c < kChunkSize; ++c) {
      const float before = later ? other_block.value[c] : 1, after = later ? 1 : other_block.value[c];
      queries_[i].value[c] *= before;
      keys_[i].value[c] *= before;
      lasting_[i].value[c] *= after;
    }
  }

  // The pairs that blocks of `half` tokens part. Those that larger ones part are overwritten in their turn.
  static HRX_DEVICE void multiply_level(int half, const Directions* directions, Dots* dots) {
    const int side = wave_index() % 2, first_i = wave_index() / 2 * kTileSize;
    const int first_j = first_i - (half & kTileSize);
    if (first_j < 0) return;
    Accumulator sums = {};
    HRX_UNROLL
    for (int channel = 0; channel < KeyDim; channel += kTileSize) {
      multiply_add(sums, directions[side].left_operand(first_i, channel),
                   directions[1].right_operand(first_j, channel));
      if (channel % (2 * kTileSize)) schedule_boundary();
    }
    HRX_UNROLL
    for (int e = 0; e < Accumulator::kElements; ++e) {
      const int i = first_i + accumulator_row(lane_index(), row_slot(e));
      const int j = first_j + accumulator_column(lane_index(), e);
      if ((i ^ j) >= half) store_whole(dots[side].at(j, i), sums.value[e]);
    }
  }

  Runs queries_, keys_;  // decayed from the start of the token's block
  Runs lasting_;         // keys, decayed to its end
  Run total_;            // the decay over the block
};

}  // namespace hrx::delta
