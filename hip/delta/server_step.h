// The single step in a server's call: packed sequences, the output norm, or both.
//
// Lengths are known only here, so a sequence that turns out to have a few tokens takes them in turn.
#pragma once

#include "delta/single_step.h"

namespace hrx::delta {

template <class Config>
class ServerStep : SingleStep<Config> {
  using Step = SingleStep<Config>;
  using Work = typename Step::Work;
  using State = typename Step::State;
  static_assert(Config::columns == kPieceChannels, "the norm needs the whole row");

 public:
  using Params = ServerStepParams;
  using Shared = typename Step::Shared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const Work work = Step::find_work(p.step);
    int first = work.sequence, end = first + 1;
    if (p.cu_seqlens.data) {
      first = packed_boundary(p.cu_seqlens, p.out.extent[0], work.sequence);
      end = packed_boundary(p.cu_seqlens, p.out.extent[0], work.sequence + 1);
    }
    if (work.slot >= 0 && end - first >= p.min_chunked_tokens) return;
    if (wave_index() == Step::kStateWaves) {
      HRX_NO_UNROLL
      for (int token = first; token < end; ++token) serve_token(p, work, token, shared);
    } else if (work.slot >= 0) {
      State state(0);
      state.load_packed(Step::matrix_of(p.step.initial_state, work));
      HRX_NO_UNROLL
      for (int token = first; token < end; ++token) {
        Step::update(state, shared);
        state.read_out(shared.rows, shared.outputs);
        barrier_across_roles();
      }
      state.store_packed(Step::matrix_of(p.step.final_state, work));
    }
  }

 private:
  static HRX_DEVICE void serve_token(const Params& arguments, const Work& work, int token, Shared& shared) {
    Run run = {};
    if (work.slot >= 0) {
      Step::stage_token(reread(arguments).step, work, token, shared);
      Step::wait_for_outputs();
      HRX_UNROLL_BY(4)
      for (const auto& band : shared.outputs) {
        const Run part = load_aligned_floats(&band[piece_channel(0) / State::kLaneColumns]);
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) run.value[i] += part.value[i];
      }
    }
    const Params& p = reread(arguments);
    if (p.norm_gate.data) {
      const RowLength length = measure_row<kRowLanes>(1, [&](int) HRX_INLINE_LAMBDA { return run; });
      run = apply_norm(p.norm, run, length, p.norm_gate, locate(p.norm_gate, token, work.head),
                       piece_channel(0));
    }
    if (lane_index() < kRowLanes) store_run(p.out, locate(p.out, token, work.head), piece_channel(0), run);
  }
};

}  // namespace hrx::delta
