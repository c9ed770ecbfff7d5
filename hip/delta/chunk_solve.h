// The part of a chunk that does not depend on the state; see chunk.h. A workgroup takes one chunk of one key
// head. Its dot products serve all of that head's value heads, which then take a wave each. With a
// decay for each channel they depend on the value head, so a workgroup takes one of those.
#pragma once

#include "common/late_float.h"
#include "delta/chunk_decays.h"

namespace hrx::delta {

template <class Config>
class ChunkSolve {
  static constexpr int kKeyDim = Config::head_dim;
  static constexpr int kWaves = kStagingThreads / kWaveSize;
  static constexpr bool kPerChannel = Config::per_channel;
  static_assert(Config::threads == kStagingThreads && Config::tokens == kChunkTokens &&
                Config::record_bytes == kRecordBytes + kPerChannel * sizeof(DecayedOperands<kKeyDim>));
  // Past this sum of squares in a row of A, a chunk is precise. Unrelated keys give under 32 / dk.
  static constexpr float kStrongCoupling = 2;
  // Parallel keys give 31 beta^2, if their directions are equally long.
  static constexpr float kReflectingCoupling = 40;
  // A channel that keeps more than this over a chunk would gather the rounding of over 90 tokens.
  static constexpr float kLastingDecay = 0.7f;

  using Rows = ChunkRows<kKeyDim>;
  enum Side { kQueries, kKeys, kKeyRemainders };

  struct Gates {
    LateFloat g, beta;
  };

 public:
  using Params = DeltaParams;
  static constexpr int kThreads = Config::threads;

  // Matrices are kept as [j][i]: lane i reads and writes without bank conflicts, and a column is adjacent.
  struct Shared {
    union {
      RowTile<Float16, kChunkTokens, kKeyDim> directions[3];
      alignas(kChunkBytes) float coupling[kWaves][kChunkTokens][kChunkTokens];
    };
    FloatTile<kChunkTokens, kChunkTokens> dots[2];
    RowLength lengths[2][kChunkTokens];
    alignas(kChunkBytes) float decays[kWaves][kChunkTokens];
    FloatTile<kChunkTokens / 4, kPerChannel ? kKeyDim : 0> block_decays;
    SecondTerms second_terms;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    allow_next_kernel();
    const u32 heads = (kPerChannel ? p.v : p.k).extent[kHead];
    const int slot = group_index() / heads, head = group_index() % heads;
    const int key_head = kPerChannel ? key_head_of(p, head) : head;
    const Sequence sequence = ChunkSlots::owner(p.sequences, slot);
    const int first = (slot - ChunkSlots::first_of(p.sequences, sequence)) * kChunkTokens;
    const int end = chunked_tokens(p, sequence);
    if (first < 0 || first >= end) return;

    const int members = p.v.extent[kHead] / heads;
    const auto head_of = [&](int member) HRX_INLINE_LAMBDA {
      return kPerChannel ? head : value_head_of(p, head, member);
    };
    // Tokens past the end neither decay nor write.
    const auto load_gates = [&](int member) HRX_INLINE_LAMBDA -> Gates {
      if (member >= members || first + lane_index() >= end) return {};
      const int token = sequence.first_token + first + lane_index();
      return {kPerChannel ? LateFloat{} : LateFloat::load(p.g, sequence.batch, token, head_of(member)),
              LateFloat::load(p.beta, sequence.batch, token, head_of(member))};
    };

    Gates gates = load_gates(wave_index());
    Run runs[2][Rows::kTokens] = {};
    const auto load_rows = [&](auto format) HRX_INLINE_LAMBDA {
      auto queries = Rows::template fetch<decltype(format)>(p.q, sequence, key_head);
      auto keys = Rows::template fetch<decltype(format)>(p.k, sequence, key_head);
      queries.start(first + Rows::first_token(), end);
      keys.start(first + Rows::first_token(), end);
      queries.take_all(runs[kQueries]);
      keys.take_all(runs[kKeys]);
    };
    with_format(load_rows, p.q, p.k);
    if constexpr (kPerChannel) {
      Run log_decays[Rows::kTokens] = {};
      const auto load_decays = [&](auto format) HRX_INLINE_LAMBDA {
        auto rows = Rows::template fetch<decltype(format)>(p.g, sequence, head);
        rows.start(first + Rows::first_token(), end);
        rows.take_all(log_decays);
      };
      with_format(load_decays, p.g);
      solve_one_head(reread(p), runs, log_decays, gates.beta, shared,
                     at<ChunkRecord>(locate(p.records, slot, head)));
    } else {
      stage(runs[kQueries], kQueries, false, shared);
      stage(runs[kKeys], kKeys, keys_have_two_terms(p), shared);
      barrier();
      multiply_keys(keys_have_two_terms(p), shared);

      for (int member = wave_index(); member - wave_index() < members; member += kWaves) {
        shared.decays[wave_index()][lane_index()] = exp_fast(gates.g.value());
        barrier();
        ChunkRecord& record = at<ChunkRecord>(locate(p.records, slot, head_of(lesser(member, members - 1))));
        const bool precise = member < members && couple(p, gates.beta.value(), shared, record);
        barrier();
        if (member < members) invert(shared, precise ? kOfAll : kOfNothing, record);
        gates = load_gates(member + kWaves);
      }
    }
  }

 private:
  static HRX_DEVICE void solve_one_head(const Params& p, Run (&runs)[2][Rows::kTokens],
                                        Run (&log_decays)[Rows::kTokens], const LateFloat& beta,
                                        Shared& shared, ChunkRecord& record) {
    stage(runs[kQueries], kQueries, false, shared);
    stage(runs[kKeys], kKeys, false, shared);
    barrier();
    DecayedRows<kKeyDim> decayed;
    decayed.multiply(runs[kQueries], runs[kKeys], log_decays, shared.directions, shared.dots,
                     shared.block_decays);
    decayed.store(record);
    barrier();
    if (wave_index() == 0) {
      const bool precise = couple(p, beta.value(), shared, record);
      const bool lasts = decayed.any_decay_over(kLastingDecay);
      if (lane_index() == 0) shared.second_terms = precise ? kOfAll : lasts ? kOfLastingKeys : kOfNothing;
    }
    barrier();
    if (shared.second_terms != kOfNothing) decayed.store_second_terms(record);
    if (wave_index() == 0) invert(shared, shared.second_terms, record);
  }

  static HRX_DEVICE void stage(Run (&runs)[Rows::kTokens], Side side, bool two_terms, Shared& shared) {
    HRX_UNROLL
    for (int i = 0; i < Rows::kTokens; ++i) {
      const RowLength length = measure_row<Rows::kLanes>(1, [&](int) HRX_INLINE_LAMBDA { return runs[i]; });
      const int row = Rows::first_token() + i;
      runs[i] = scaled(runs[i], length.unit.inverse);
      store_whole(shared.directions[side].chunk(row, Rows::run_index()), to_float16(runs[i]));
      if (Rows::run_index() == 0) shared.lengths[side][row] = length;
    }
    if (!two_terms) return;
    HRX_UNROLL
    for (int i = 0; i < Rows::kTokens; ++i) {
      store_whole(shared.directions[kKeyRemainders].chunk(Rows::first_token() + i, Rows::run_index()),
                  second_float16_terms(runs[i]));
    }
  }

  // Q K^T and K K^T. A wave takes one block of each; the block above the diagonal is not needed.
  static HRX_DEVICE void multiply_keys(bool two_terms, Shared& shared) {
    const int first_i = wave_index() / kTokenTiles * kTileSize,
              first_j = wave_index() % kTokenTiles * kTileSize;
    if (first_j > first_i) return;
    Accumulator dots[2] = {};
    const auto add = [&](Accumulator& sums, Side left, Side right, int channel) HRX_INLINE_LAMBDA {
      multiply_add(sums, shared.directions[left].left_operand(first_i, channel),
                   shared.directions[right].right_operand(first_j, channel));
    };
    HRX_NO_UNROLL
    for (int channel = 0; two_terms && channel < kKeyDim; channel += kTileSize) {
      HRX_SIDE_PATH("float32 keys");
      add(dots[kQueries], kQueries, kKeyRemainders, channel);
      add(dots[kKeys], kKeys, kKeyRemainders, channel);
      add(dots[kKeys], kKeyRemainders, kKeys, channel);
    }
    HRX_UNROLL
    for (int channel = 0; channel < kKeyDim; channel += kTileSize) {
      add(dots[kQueries], kQueries, kKeys, channel);
      add(dots[kKeys], kKeys, kKeys, channel);
    }
    HRX_UNROLL
    for (int e = 0; e < Accumulator::kElements; ++e) {
      const int i = first_i + accumulator_row(lane_index(), row_slot(e));
      const int j = first_j + accumulator_column(lane_index(), e);
      HRX_UNROLL
      for (int side = 0; side < 2; ++side) store_whole(shared.dots[side].at(j, i), dots[side].value[e]);
    }
  }

  static HRX_DEVICE float gain_of(const Params& p, const RowLength& length) {
    return p.l2norm ? length.normaliser(p.root_eps) : length.unit.size;
  }

  // Lane i finds row i of A and of P, and token i's factors. Returns whether the chunk is precise.
  static HRX_DEVICE bool couple(const Params& p, float beta, Shared& shared, ChunkRecord& record) {
    const int i = pinned(lane_index()), wave = wave_index();
    const RowLength query = shared.lengths[kQueries][i], key = shared.lengths[kKeys][i];
    // Makes the key's length agree with the matrix unit's own sum: at beta = 2, any excess would compound.
    const float own_dot = load_whole(shared.dots[kKeys].at(i, i));
    const float key_gain =
        own_dot == 0 ? 0 : gain_of(p, key) * square_root(key.squares * reciprocal(own_dot));
    const float value_gain = key_gain * beta, feedback = value_gain * key_gain;

    // Decays are running products. Differences of cumulative sums would lose small gates after a huge one.
    float scores[kChunkTokens], decay = 1, to_end = 1, strength = 0;
    HRX_UNROLL
    for (int j = kChunkTokens - 1; j >= 0; --j) {
      const float score = decay * load_whole(shared.dots[kQueries].at(j, i));
      const float dot = decay * load_whole(shared.dots[kKeys].at(j, i));
      const float coupling = j < i ? feedback * dot : 0;
      scores[j] = j <= i ? score : 0;
      store_whole(shared.coupling[wave][j][i], coupling);
      strength = fused(coupling, coupling, strength);
      const float gate = kPerChannel ? 1 : shared.decays[wave][j];
      decay *= j <= i ? gate : 1;
      to_end *= j <= i ? 1 : gate;
    }
    const bool precise = wave_any(strength > kStrongCoupling);
    store_row(kScores, scores, 1, precise, record);

    record.query_scale[i] = query.squares == 0 ? 0 : query.unit.inverse;
    record.key_scale[i] = key.squares == 0 ? 0 : key.unit.inverse;
    record.factors.value_gain[i] = value_gain;
    record.factors.recall_gain[i] = feedback * decay;
    record.factors.query_gain[i] = p.scale * gain_of(p, query);
    record.factors.from_start[i] = decay;
    if constexpr (kPerChannel) {
      const bool reflects = wave_any(strength > kReflectingCoupling);
      if (i == 0) record.factors.by_tokens = reflects;
    } else {
      record.factors.to_end[i] = to_end;
    }
    return precise;
  }

  // Lane i finds row i of (I + A)^-1 by substitution, in float32.
  static HRX_DEVICE void invert(const Shared& shared, SecondTerms second_terms, ChunkRecord& record) {
    const int i = pinned(lane_index());
    float row[kChunkTokens], peak = 0;
    HRX_UNROLL
    for (int j = kChunkTokens - 1; j >= 0; --j) {
      row[j] = j == i;
      HRX_UNROLL
      for (int m = kChunkTokens - 1; m > j; --m) {
        row[j] = fused(-row[m], shared.coupling[wave_index()][j][m], row[j]);
      }
      peak = raised_to_cover(peak, row[j]);
      if (j % 2 == 0) schedule_boundary();
    }
    const Unit unit = Unit::fitting<1>(lanes_max<kWaveSize>(peak));
    store_row(kInverse, row, unit.inverse, second_terms == kOfAll, record);
    if (i == 0) {
      record.factors.inverse_unit = unit.size;
      record.factors.second_terms = second_terms;
    }
  }

  static HRX_DEVICE void store_row(Triangle which, const float (&row)[kChunkTokens], float scale,
                                   bool precise, ChunkRecord& record) {
    const int i = lane_index();
    HRX_UNROLL
    for (int j = 0; j < kChunkTokens; j += kChunkSize) {
      if (j / kTileSize > i / kTileSize) continue;
      const int position = Triangles::position(i, Triangles::tile_column(which, j) / kChunkSize);
      Run run;
      HRX_UNROLL
      for (int c = 0; c < kChunkSize; ++c) run.value[c] = row[j + c] * scale;
      record.high.chunks[position] = to_float16(run);
      if (precise) record.low.chunks[position] = second_float16_terms(run);
    }
  }
};

}  // namespace hrx::delta
