// The delta rule token by token, all in float32: decode, snapshots, and whatever is not chunked.
#pragma once

#include "delta/decays.h"
#include "delta/recurrent_state.h"
#include "delta/row_norm.h"
#include "delta/sequences.h"

namespace hrx::delta {

template <class Config>
class Recurrent {
  static constexpr int kWaves = Config::threads / kWaveSize;
  using State = RecurrentState<Config, kWaves>;
  using BandSums = typename State::BandSums;
  static constexpr int kLaneColumns = State::kLaneColumns;
  static constexpr int kKeyDim = Config::head_dim;
  static constexpr int kColumns = Config::columns;
  static constexpr int kStagedTokens = Config::tokens;
  static constexpr int kKeyPieces = (kKeyDim + kPieceChannels - 1) / kPieceChannels;
  static_assert(kColumns <= kPieceChannels && kStagedTokens % 2 == 0 && kStagedTokens <= 2 * kWaves);

  enum Input { kQuery, kKey, kValue, kDecay, kBeta, kInputs };

  struct StagedToken {
    typename State::KeyRows rows;
    float decay[kKeyDim];
    typename State::LaneColumns v[kWaveSize];
    float beta;
  };

 public:
  using Params = DeltaParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    StagedToken tokens[kStagedTokens];
    alignas(kChunkBytes) BandSums recalled[2];  // alternating, so that a token needs one barrier
    alignas(kChunkBytes) BandSums outputs[kStagedTokens];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const u32 column_tiles = ceil_div(p.v.extent[kChannel], kColumns), heads = p.v.extent[kHead];
    const u32 group = group_index();
    const Sequence sequence = find_sequence(p.sequences, group / column_tiles / heads);
    Recurrent head(shared, sequence, group / column_tiles % heads, group % column_tiles * kColumns);
    if (sequence.skipped()) return head.store_zeros(reread(p));

    const int first = chunked_tokens(p, sequence);
    if (first > 0 && first == sequence.length) return;
    const Tensor<4>& states = first > 0 ? p.final_state : p.initial_state;
    if (states.data) head.state_.load(states, locate(states, sequence.state_slot, head.head_));
    for (int token = first;; token += kStagedTokens) {
      const int count = lesser(kStagedTokens, sequence.length - token);
      head.stage(p, token, count);
      barrier();
      HRX_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const StagedToken& staged = shared.tokens[i];
        head.state_.update(
            staged.rows, [&](int row) HRX_INLINE_LAMBDA { return staged.decay[row]; }, staged.v[lane_index()],
            staged.beta, shared.recalled[i % 2]);
        head.state_.read_out(staged.rows, shared.outputs[i]);
        if (HRX_RARELY(p.snapshots.data)) {
          HRX_SIDE_PATH("snapshots");
          head.store_snapshot(reread(p), token + i);
        }
      }
      // Before the last outputs, so that the two overlap.
      const bool last = token + count == sequence.length;
      if (last) head.store_state(reread(p).final_state);
      barrier();
      head.store_outputs(reread(p), token, count);
      if (last) return;
    }
  }

 private:
  HRX_DEVICE Recurrent(Shared& shared, const Sequence& sequence, int head, int first_column)
      : shared_(shared),
        sequence_(sequence),
        head_(head),
        first_column_(first_column),
        state_(first_column) {}

  template <int Rank>
  HRX_DEVICE char* token_row(const Tensor<Rank>& tensor, int token, int head) const {
    return locate(tensor, sequence_.batch, sequence_.first_token + token, head);
  }

  HRX_DEVICE void store_state(const Tensor<4>& states) {
    state_.store(states, locate(states, sequence_.state_slot, head_));
  }

  HRX_DEVICE void store_snapshot(const Params& p, int token) {
    const int snapshot = token - sequence_.length + p.snapshots.extent[1];
    if (snapshot >= 0) state_.store(p.snapshots, locate(p.snapshots, sequence_.index, snapshot, head_));
  }

  // A wave takes one input of two tokens, so a decode step waits for memory once.
  HRX_DEVICE void stage(const Params& arguments, int first_token, int count) {
    HRX_NO_UNROLL
    for (int task = wave_index(); task < kInputs * ceil_div(count, 2); task += kWaves) {
      const Params& p = reread(arguments);
      const int input = task % kInputs;
      const int index = task / kInputs * 2 + pinned(lane_index()) / kRowLanes;
      // An odd count's spare half-wave repeats the last token into a place that is never read.
      const int token = first_token + lesser(index, count - 1);
      StagedToken& staged = shared_.tokens[index];
      if (input == kQuery || input == kKey) {
        const bool is_key = input == kKey;
        stage_key_row(p, is_key ? p.k : p.q, token, is_key ? 1 : p.scale,
                      is_key ? staged.rows.k : staged.rows.q);
      } else if (input == kValue) {
        const Run run = load_run(p.v, token_row(p.v, token, head_), first_column_ + piece_channel(0));
        if (piece_channel(0) < kColumns)
          store_aligned_floats(&staged.v[piece_channel(0) / kLaneColumns], run);
      } else if (input == kDecay) {
        stage_decay(p, token, staged.decay);
      } else if (lane_index() % kRowLanes == 0) {
        staged.beta = load_float(token_row(p.beta, token, head_), p.beta.dtype);
      }
    }
  }

  HRX_DEVICE void stage_key_row(const Params& p, const Tensor<4>& tensor, int token, float scale,
                                float* staged) const {
    const char* row = token_row(tensor, token, key_head_of(p, head_));
    const auto load = [&](int piece)
                          HRX_INLINE_LAMBDA { return load_run(tensor, row, piece_channel(piece)); };
    const Run first = load(0);
    const auto run_of = [&](int piece) HRX_INLINE_LAMBDA { return piece == 0 ? first : load(piece); };
    const RowLength length = p.l2norm ? measure_row<kRowLanes>(kKeyPieces, run_of) : RowLength{};
    for (int piece = 0; piece < kKeyPieces && piece_channel(piece) < kKeyDim; ++piece) {
      const Run run = run_of(piece);
      store_aligned_floats(staged + piece_channel(piece),
                           scaled(p.l2norm ? normalised(run, length, p.root_eps) : run, scale));
    }
  }

  HRX_DEVICE void stage_decay(const Params& p, int token, float* staged) const {
    const char* row = token_row(p.g, token, head_);
    for (int piece = 0; piece < kKeyPieces && piece_channel(piece) < kKeyDim; ++piece) {
      store_aligned_floats(staged + piece_channel(piece), load_decays(p.g, row, piece_channel(piece)));
    }
  }

  // Half a wave finishes one token. The planner fuses the norm only when a workgroup has the whole row.
  HRX_DEVICE void store_outputs(const Params& p, int first_token, int count) const {
    if (wave_index() * 2 >= count) return;
    const int index = pinned(thread_index()) / kRowLanes, channel = first_column_ + piece_channel(0);
    const bool live = index < count && piece_channel(0) < kColumns && channel < p.out.extent[kChannel];
    Run run = {};
    if (live) {
      HRX_UNROLL_BY(4)
      for (int wave = 0; wave < kWaves; ++wave) {
        const Run part = load_aligned_floats(&shared_.outputs[index][wave][piece_channel(0) / kLaneColumns]);
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) run.value[i] += part.value[i];
      }
    }
    if (p.norm_gate.data) {
      const RowLength length = measure_row<kRowLanes>(1, [&](int) HRX_INLINE_LAMBDA { return run; });
      const char* gate_row = token_row(p.norm_gate, first_token + index, head_);
      if (live) run = apply_norm(p.norm, run, length, p.norm_gate, gate_row, channel);
    }
    if (live) store_run(p.out, token_row(p.out, first_token + index, head_), channel, run);
  }

  HRX_DEVICE void store_zeros(const Params& p) const {
    if (piece_channel(0) >= kColumns) return;
    for (int token = thread_index() / kRowLanes; token < sequence_.length; token += kThreads / kRowLanes) {
      store_run(p.out, token_row(p.out, token, head_), first_column_ + piece_channel(0), {});
    }
  }

  Shared& shared_;
  const Sequence sequence_;
  const int head_, first_column_;
  State state_;
};

}  // namespace hrx::delta
