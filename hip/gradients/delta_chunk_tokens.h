// The gradients of one chunk of one key head, from what the scan has left; see delta_chunk.h. Its value heads
// come in turn. A wave takes 16 key channels, with a token in each row.
//
// The sums are gradients of the directions, so the gains are among their factors.
#pragma once

#include "gradients/delta_chunk.h"

namespace hrx::delta::backward {

template <class Config>
class TokenGradients {
  static constexpr int kWaves = Config::threads / kWaveSize, kStages = Config::stages;
  static constexpr int kRowStep = Config::threads / kWidthRuns, kOwnRows = kChunkTokens / kRowStep;
  static_assert(kWaves == kWidthTiles && (kStages > 1 || kCopiesWaitInRegisters));

  // A token's three rows of values, each named for the gradient that it takes from S or G.
  enum Term { kOfQuery, kOfReader, kOfWriter, kTerms };  // o, du and r
  using Sums = attention::FloatTile<kTokenTiles, 1>;
  using Slab = ColumnTile<Float16, kChunkTokens, kWidth>;
  using Stage = Slab[2];  // some value channels of S and G, or Q and K

 public:
  using Params = backward::Params;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    union {
      struct {
        RowTile<Float16, kChunkTokens, kWidth> values[kTerms];
        Stage stages[kStages];
      } loop;
      FloatTile<kChunkTokens, kWidth> results[kSides];
    };
    RowTile<Float16, kChunkTokens, 4 * kChunkTokens> pairs;  // M, N, M^T and N^T
    alignas(
        kChunkBytes) float factors[kTerms][kChunkTokens];  // take `values` to c o, -a beta du and a beta r
    float log2_decays[kChunkTokens];
    float gate_terms[kWaves][kChunkTokens], chunk_terms[kWaves];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int key_heads = p.forward.k.extent[kHead];
    TokenGradients tokens(p, group_index() / key_heads, group_index() % key_heads);
    if (tokens.chunk_.tokens() <= 0) return;
    HRX_NO_UNROLL
    for (int member = 0; member * key_heads < p.forward.v.extent[kHead]; ++member)
      tokens.add_head(p, value_head_of(reread(p).forward, tokens.key_head_, member), shared);
    tokens.store(reread(p), shared);
  }

 private:
  HRX_DEVICE TokenGradients(const Params& p, int slot, int key_head)
      : chunk_(p.forward.sequences, slot), slot_(slot), key_head_(key_head) {}

  static HRX_DEVICE int first_channel() { return wave_index() * kTileSize; }
  static HRX_DEVICE int token_of(int row) { return Sums::Rows::wave_row(lane_index(), row); }
  // Outside the products, half a wave takes a row.
  static HRX_DEVICE int own_row(int i) { return pinned(thread_index()) / kWidthRuns + i * kRowStep; }
  static HRX_DEVICE int own_run() { return thread_index() % kWidthRuns; }

  HRX_DEVICE void add_head(const Params& p, int head, Shared& shared) {
    const Record& record = record_of(reread(p), slot_, head);
    const Directions& directions = directions_of(reread(p), slot_, key_head_);
    const int slabs = ceil_div(p.forward.v.extent[kChannel], kChunkTokens);
    TileCopy<Slab, kThreads> copies[2];
    // The directions follow the last slab of the states.
    const auto start = [&](int slab) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < 2; ++i) {
        start_packed(copies[i], shared.loop.stages[slab & (kStages - 1)][i],
                     slab < slabs ? record.sweeps[i].state[slab * kChunkTokens] : directions.rows[i][0]);
      }
    };
    const auto finish = [&](int slab) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < 2; ++i) copies[i].finish(shared.loop.stages[slab & (kStages - 1)][i]);
      publish_copies();
    };
    start(0);
    stage_values(reread(p), head, record, directions, shared);
    const float units[kDirections] = {record.sweeps[kForwards].unit, record.sweeps[kBackwards].unit};
    finish(0);
    const Units pair_units = find_pairs(shared);

    Sums sums[kTerms] = {};
    float overlap = 0;  // this lane's part of <G, S>
    HRX_NO_UNROLL
    for (int slab = 0; slab < slabs; ++slab) {
      start(slab + 1);
      add_slab(shared, slab, sums, overlap);
      if (kStages == 1) barrier();
      finish(slab + 1);
    }
    const float log2_decay = shared.log2_decays[kChunkTokens - 1];
    overlap = overlap * (exp2_fast(log2_decay) * units[kForwards]) * units[kBackwards];
    if (HRX_RARELY(chunk_.sequence.length <= kChunkTokens))
      overlap = overlap_of_ends(reread(p), head, exp2_fast(log2_decay));
    HRX_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      sums[term].map([&](float x, int row) HRX_INLINE_LAMBDA {
        const float from_start = shared.log2_decays[token_of(row)];
        const float unit =
            exp2_fast(term == kOfWriter ? log2_decay - from_start : from_start) * units[term == kOfWriter];
        return x * (unit * shared.factors[term][token_of(row)]);
      });
    }
    add_pairs(directions, shared.loop.stages[slabs & (kStages - 1)], pair_units, overlap, sums, shared);
    barrier();
    if (wave_index() == 0) store_gates(reread(p), head, shared);
  }

  // From the caller's float32 arrays. Plain autograd's error grows with the tokens, and over so few would be
  // under that of the float16 copies.
  HRX_DEVICE float overlap_of_ends(const Params& p, int head, float decay) const {
    HRX_SIDE_PATH("one chunk");
    const Tensor<4>&first = p.forward.initial_state, &last = p.grad_final_state;
    const int channel = pinned(own_run()) * kChunkSize;
    float overlap = 0;
    if (!first.data || !last.data || channel >= first.extent[kStateValue]) return overlap;
    HRX_NO_UNROLL
    for (int key = own_row(0); key < first.extent[kStateKey]; key += kRowStep) {
      const auto run = [&](const Tensor<4>& states) HRX_INLINE_LAMBDA {
        return load_run(states, locate(states, chunk_.sequence.index, head, key), channel);
      };
      overlap = add_dot(overlap, scaled(run(first), decay), run(last));
    }
    return overlap;
  }

  // Each row goes in a unit of its own. This also finds dv and dbeta.
  HRX_DEVICE void stage_values(const Params& p, int head, const Record& record, const Directions& directions,
                               Shared& shared) const {
    const int channel = own_run() * kChunkSize;
    const bool in_row = channel < p.forward.v.extent[kChannel];
    Run rows[kOwnRows][kTerms] = {};
    float betas[kOwnRows], gains[kOwnRows][kSides];
    HRX_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      betas[i] = record.sweeps[kForwards].factors.beta[own_row(i)];
      HRX_UNROLL
      for (int side = 0; side < kSides; ++side) gains[i][side] = directions.gains[side][own_row(i)];
      if (!in_row) continue;
      rows[i][kOfReader] = load_aligned_floats(&record.sweeps[kBackwards].values[own_row(i)][channel]);
      rows[i][kOfWriter] = load_aligned_floats(&record.sweeps[kForwards].values[own_row(i)][channel]);
    }
    const float log2_decay = record.log2_decays[lane_index()];
    HRX_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      if (in_row && own_row(i) < chunk_.tokens())
        rows[i][kOfQuery] = load_run(p.grad_out, chunk_.row(p.grad_out, own_row(i), head), channel);
    }
    if (wave_index() == 0) shared.log2_decays[lane_index()] = log2_decay;
    HRX_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const int token = own_row(i);
      const float key_factor = gains[i][kKeys] * betas[i];
      const float factors[kTerms] = {gains[i][kQueries] * p.forward.scale, -key_factor, key_factor};
      HRX_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        const Unit unit = Unit::fitting<0>(lanes_max<kWidthRuns>(peak_of(rows[i][term])));
        store_whole(shared.loop.values[term].chunk(token, own_run()),
                    to_float16(scaled(rows[i][term], unit.inverse)));
        if (own_run() == 0) shared.factors[term][token] = factors[term] * unit.size;
      }
      const float grad_beta = lanes_sum<kWidthRuns>(add_dot(0, rows[i][kOfReader], rows[i][kOfWriter]));
      if (token >= chunk_.tokens()) continue;
      if (own_run() == 0) store_float(chunk_.row(p.grad_beta, token, head), p.grad_beta.dtype, grad_beta);
      if (in_row)
        store_run(p.grad_v, chunk_.row(p.grad_v, token, head), channel, scaled(rows[i][kOfReader], betas[i]));
    }
  }

  struct Units {
    float of_rows, of_columns;
  };

  // A wave takes one block of M or N. Their factors are under 8 each, and a dot product is under 2^9.
  static HRX_DEVICE Units find_pairs(Shared& shared) {
    const int lane = pinned(lane_index()), term = wave_index() / 4;
    const int first_i = wave_index() / 2 % 2 * kTileSize, first_j = wave_index() % 2 * kTileSize;
    const auto peak = [&](Term of) HRX_INLINE_LAMBDA { return magnitude(shared.factors[of][lane]); };
    const Unit of_rows = Unit::fitting<2>(lanes_max<kWaveSize>(max_number(peak(kOfQuery), peak(kOfReader))));
    const Unit of_columns = Unit::fitting<2>(lanes_max<kWaveSize>(peak(kOfWriter)));
    if (first_j > first_i) return {of_rows.size, of_columns.size};
    Accumulator dots = {};
    HRX_UNROLL
    for (int channel = 0; channel < kWidth; channel += kTileSize) {
      multiply_add(dots, shared.loop.values[term].left_operand(first_i, channel),
                   shared.loop.values[kOfWriter].right_operand(first_j, channel));
      if (channel % (2 * kTileSize)) schedule_boundary();
    }
    const auto entry = [&](int row, int column) HRX_INLINE_LAMBDA -> u16& {
      return reinterpret_cast<u16*>(&shared.pairs.chunk(row, column / kChunkSize))[column % kChunkSize];
    };
    HRX_UNROLL
    for (int e = 0; e < Accumulator::kElements; ++e) {
      const int i = first_i + accumulator_row(lane, row_slot(e)), j = first_j + accumulator_column(lane, e);
      const float factor =
          (shared.factors[term][i] * of_rows.inverse) * (shared.factors[kOfWriter][j] * of_columns.inverse);
      const float pair = dots.value[e] * factor * exp2_fast(shared.log2_decays[i] - shared.log2_decays[j]);
      const u16 narrowed = float_to_float16(j < i + (term == kOfQuery) ? pair : 0);
      entry(i, term * kChunkTokens + j) = narrowed;
      entry(j, (2 + term) * kChunkTokens + i) = narrowed;
    }
    return {of_rows.size, of_columns.size};
  }

  static HRX_DEVICE void add_slab(const Shared& shared, int slab, Sums (&sums)[kTerms], float& overlap) {
    const Stage& stage = shared.loop.stages[slab & (kStages - 1)];
    HRX_UNROLL
    for (int step = 0; step < kChunkTokens; step += kTileSize) {
      const Operand<Float16> states[kDirections] = {stage[kForwards].right_operand(step, first_channel()),
                                                    stage[kBackwards].right_operand(step, first_channel())};
      HRX_UNROLL
      for (int index = 0; index < kTerms * kTokenTiles; ++index) {
        const int term = index / kTokenTiles, tile = index % kTokenTiles;
        multiply_add(sums[term][tile][0],
                     shared.loop.values[term].left_operand(tile * kTileSize, slab * kChunkTokens + step),
                     states[term == kOfWriter]);
        if (tile == kTokenTiles - 1) schedule_boundary();
      }
      constexpr int kHalves = 2 * kOperandWords;
      constexpr float kCopies = kHalves * kWaveSize / (kTileSize * kTileSize);  // of each element, in a wave
      float dot = 0;
      HRX_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const auto value = [&](int direction) HRX_INLINE_LAMBDA {
          return float16_to_float(states[direction].word[half / 2] >> half % 2 * 16);
        };
        dot = fused(value(kForwards), value(kBackwards), dot);
      }
      overlap = fused(dot, 1 / kCopies, overlap);
    }
  }

  // Adds the products with M and N, and then the sums to the totals. Leaves this wave's terms of dg.
  HRX_DEVICE void add_pairs(const Directions& directions, const Stage& stage, Units units, float chunk_term,
                            Sums (&sums)[kTerms], Shared& shared) {
    const int lane = pinned(lane_index());
    HRX_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      u32 own[kSides][Accumulator::kElements / 2];  // the directions, in the places of the sums
      HRX_UNROLL
      for (int index = 0; index < kSides * Accumulator::kElements / 2; ++index) {
        const int side = index % kSides, e = index / kSides * 2;
        const auto* row = directions.rows[side][tile * kTileSize + accumulator_row(lane, row_slot(e))];
        own[side][e / 2] =
            reinterpret_cast<const u32*>(row)[(first_channel() + accumulator_column(lane, e)) / 2];
      }
      Accumulator within[kTerms] = {};
      const auto add = [&](Term term, int matrix, Side side, int step) HRX_INLINE_LAMBDA {
        multiply_add(within[term],
                     shared.pairs.left_operand(tile * kTileSize, matrix * kChunkTokens + step * kTileSize),
                     stage[side].right_operand(step * kTileSize, first_channel()));
      };
      HRX_UNROLL
      for (int step = 0; step < kTokenTiles; ++step) {
        if (step <= tile) add(kOfQuery, 0, kKeys, step), add(kOfReader, 1, kKeys, step);
        schedule_boundary();
        if (step >= tile) add(kOfWriter, 2, kQueries, step), add(kOfWriter, 3, kKeys, step);
        schedule_boundary();
      }
      float gate_terms[kRowSlots] = {};
      HRX_UNROLL
      for (int e = 0; e < Accumulator::kElements; ++e) {
        const float query = float16_to_float(own[kQueries][e / 2] >> e % 2 * 16);
        const float key = float16_to_float(own[kKeys][e / 2] >> e % 2 * 16);
        chunk_term = fused(key, sums[kOfWriter][tile][0].value[e], chunk_term);
        const auto whole = [&](Term term) HRX_INLINE_LAMBDA {
          return fused(within[term].value[e] * units.of_rows, units.of_columns, sums[term][tile][0].value[e]);
        };
        totals_[kQueries][tile][0].value[e] += whole(kOfQuery);
        totals_[kKeys][tile][0].value[e] += whole(kOfReader) + whole(kOfWriter);
        gate_terms[row_slot(e)] += fused(query, whole(kOfQuery), key * (whole(kOfReader) - whole(kOfWriter)));
      }
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        const float term = row_sum(gate_terms[slot]);
        if (accumulator_column(lane, 0) == 0)
          shared.gate_terms[wave_index()][tile * kTileSize + accumulator_row(lane, slot)] = term;
      }
    }
    chunk_term = lanes_sum<kWaveSize>(chunk_term);
    if (lane == 0) shared.chunk_terms[wave_index()] = chunk_term;
  }

  // A gate decays what its own token and the later ones read, and what leaves the chunk.
  HRX_DEVICE void store_gates(const Params& p, int head, const Shared& shared) const {
    const int token = kChunkTokens - 1 - lane_index();
    float own = 0, of_chunk = 0;
    HRX_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      own += shared.gate_terms[wave][token];
      of_chunk += shared.chunk_terms[wave];
    }
    const float sum = of_chunk + (sum_over_lanes(own).before + own);
    if (token >= chunk_.tokens()) return;
    const bool forgets = exp_fast(load_float(chunk_.row(p.forward.g, token, head), p.forward.g.dtype)) == 0;
    store_float(chunk_.row(p.grad_g, token, head), p.grad_g.dtype,
                forgets ? 0 : sum);  // exactly, not within rounding
  }

  // Through the L2 norm, which takes away a gradient's part along its row.
  HRX_DEVICE void store(const Params& p, Shared& shared) {
    HRX_UNROLL
    for (int index = 0; index < kSides * Sums::Rows::kRows; ++index) {
      const int side = index % kSides, row = index / kSides;
      totals_[side].each_in_row(row, lane_index(), [&](float x, int column) HRX_INLINE_LAMBDA {
        shared.results[side].at(token_of(row), first_channel() + column) = x;
      });
    }
    barrier();
    const Directions& directions = directions_of(p, slot_, key_head_);
    HRX_UNROLL
    for (int index = 0; index < kSides * kOwnRows; ++index) {
      const int side = index % kSides, token = own_row(index / kSides), channel = own_run() * kChunkSize;
      const Run direction = widen(load_whole(directions.rows[side][token][own_run()]), DType::float16);
      const float gain = directions.gains[side][token], scale = directions.scales[side][token];
      Run total = shared.results[side].load(token, own_run());
      const float along = lanes_sum<kWidthRuns>(add_dot(0, direction, total)) * gain * gain;
      HRX_UNROLL
      for (int c = 0; c < kChunkSize; ++c)
        total.value[c] = fused(-along, direction.value[c], total.value[c]) * scale;
      const Tensor<4>& grad = side == kKeys ? p.grad_k : p.grad_q;
      if (token < chunk_.tokens() && channel < grad.extent[kChannel])
        store_run(grad, chunk_.row(grad, token, key_head_), channel, total);
    }
  }

  const SlotChunk chunk_;
  const int slot_, key_head_;
  Sums totals_[kSides] = {};
};

}  // namespace hrx::delta::backward
