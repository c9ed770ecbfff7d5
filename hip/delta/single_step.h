// One token for each batch entry, in the usual layout, with the bits that recurrent.h gives.
//
// A small batch is over in microseconds, and every jump or dependent load shows. Here the code runs straight
// through and all loads are in flight together. The last wave holds no state and serves the token: on NVIDIA,
// a wave that did both would wait for all of its state before it could normalise q and k.
#pragma once

#include "common/late_float.h"
#include "delta/recurrent_state.h"
#include "delta/row_norm.h"
#include "delta/sequences.h"

namespace hrx::delta {

template <class Config>
class SingleStep {
 protected:
  static constexpr int kStateWaves = Config::threads / kWaveSize - 1;
  static constexpr int kBands = 8;  // as in decode, for its bits
  static constexpr int kBandLanes = kStateWaves * kWaveSize / kBands;
  using State = RecurrentState<Config, kBands, kBandLanes>;
  using LaneColumns = typename State::LaneColumns;
  static constexpr DType kType = Config::Element::dtype;
  static constexpr u32 kWidth = Config::head_dim, kColumns = Config::columns;
  static constexpr int kLaneColumns = State::kLaneColumns;
  static_assert(kWidth == kPieceChannels);

  struct alignas(kLaneColumns * sizeof(u16)) Halves {
    u16 bits[kLaneColumns];
  };

  struct Work {
    u32 sequence, head, first_column;
    int slot;  // negative for a sequence that is skipped
  };

 public:
  using Params = StepParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    typename State::KeyRows rows;
    alignas(kChunkBytes) typename State::BandSums recalled, outputs;
    LaneColumns v[kWaveSize];  // from every lane: under a branch, v's load would be moved after the norm
    float decay, beta;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const Work work = find_work(p);
    if (wave_index() == kStateWaves) {
      serve_token(p, work, shared);
    } else if (work.slot >= 0) {
      carry_state(p, work, shared);
    }
  }

 protected:
  static HRX_DEVICE Work find_work(const Params& p) {
    const u32 group = group_index(), index = group / (kWidth / kColumns);
    const u32 sequence = quotient(index, p.per_value_heads);
    return {sequence, index - sequence * p.value_heads, group % (kWidth / kColumns) * kColumns,
            state_slot_of(p.state_indices, p.initial_state.extent[0], sequence)};
  }

  static HRX_DEVICE void update(State& state, Shared& shared) {
    barrier_across_roles();
    const float decay = shared.decay;
    state.update(
        shared.rows, [&](int) HRX_INLINE_LAMBDA { return decay; }, shared.v[State::lane_in_band()],
        shared.beta, shared.recalled);
  }

  static HRX_DEVICE void carry_state(const Params& p, const Work& work, Shared& shared) {
    State state(work.first_column);
    state.load_packed(matrix_of(p.initial_state, work));
    update(state, shared);
    // Storing first ends the kernel sooner, but takes more registers.
    if constexpr (Config::stores_first) {
      state.store_packed(matrix_of(p.final_state, work));
      issue_stores();
    }
    state.read_out(shared.rows, shared.outputs);
    barrier_across_roles();
    if constexpr (!Config::stores_first) state.store_packed(matrix_of(p.final_state, work));
  }

  static HRX_DEVICE void serve_token(const Params& p, const Work& work, Shared& shared) {
    stage_token(p, work, work.sequence, shared);
    Halves output = {};
    if (work.slot >= 0) {
      wait_for_outputs();
      output = sum_outputs(shared);
    }
    if (kBandLanes == kWaveSize || lane_index() < kBandLanes)
      at<Halves>(locate(p.out, work.sequence) + value_offset_bytes(work)) = output;
  }

  static HRX_DEVICE void wait_for_outputs() {
    barrier_across_roles();  // the token is staged
    barrier_across_roles();  // the one within the update
    barrier_across_roles();  // the outputs are ready
  }

  static HRX_DEVICE u32 value_offset_bytes(const Work& work) {
    return (work.head * kWidth + work.first_column + State::lane_in_band() * kLaneColumns) * sizeof(u16);
  }

  // Half of the wave takes q and the other half k.
  static HRX_DEVICE void stage_token(const Params& p, const Work& work, u32 token, Shared& shared) {
    const u32 turn = quotient(work.head, p.per_adjacent_heads);
    const u32 key_head = turn - quotient(turn, p.per_key_heads) * p.key_heads;
    const u32 key_offset_bytes = (key_head * kWidth + piece_channel(0)) * sizeof(u16);
    const bool is_key = lane_index() >= kRowLanes;
    const char *q = locate(p.q, token), *k = locate(p.k, token);
    const Chunk row = at<Chunk>((is_key ? k : q) + key_offset_bytes);
    const Halves values = at<Halves>(locate(p.v, token) + value_offset_bytes(work));
    const LateFloat g = load_gate(p.g, token, work), beta = load_gate(p.beta, token, work);

    const Run run = widen(row, kType);
    const RowLength length = measure_row<kRowLanes>(1, [&](int) HRX_INLINE_LAMBDA { return run; });
    const float normaliser = length.normaliser(p.root_eps);
    const Run prepared = scaled(scaled(run, p.l2norm ? length.unit.inverse : 1), p.l2norm ? normaliser : 1);
    store_aligned_floats((is_key ? shared.rows.k : shared.rows.q) + piece_channel(0),
                         scaled(prepared, is_key ? 1 : p.scale));
    HRX_UNROLL
    for (int c = 0; c < kLaneColumns; ++c) shared.v[lane_index()].value[c] = widen(values.bits[c], kType);
    const float gate = is_key ? beta.value() : exp_fast(g.value());
    if (lane_index() % kRowLanes == 0) (is_key ? shared.beta : shared.decay) = gate;
  }

  static HRX_DEVICE u32 quotient(u32 dividend, u32 reciprocal) {
    return static_cast<u32>(u64{dividend << (32 - kReciprocalBits)} * reciprocal >> 32);
  }

  static HRX_DEVICE LateFloat load_gate(const Tensor<1>& gates, u32 token, const Work& work) {
    return {locate(gates, token) + work.head * (gates.dtype == DType::float32 ? 4 : 2), gates.dtype};
  }

  static HRX_DEVICE char* matrix_of(const Tensor<1>& states, const Work& work) {
    return locate(states, static_cast<u32>(work.slot)) + u64{work.head} * (kWidth * kWidth * sizeof(float));
  }

  static HRX_DEVICE Halves sum_outputs(const Shared& shared) {
    LaneColumns sums = {};
    HRX_UNROLL
    for (const auto& band : shared.outputs) {
      const LaneColumns part = load_whole(band[State::lane_in_band()]);
      HRX_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) sums.value[c] += part.value[c];
    }
    Halves output;
    HRX_UNROLL
    for (int c = 0; c < kLaneColumns; ++c) output.bits[c] = narrow(sums.value[c], kType);
    return output;
  }
};

}  // namespace hrx::delta
