// What the kernels of the delta rule's float32 backward share: the algebra, and the spans that they cut a
// sequence into.
//
// With the decay D, the scaled query q and the output's gradient do, a token takes the state S forwards and
// its gradient G backwards:
//
//   S = D S       r = v - S^T k     u = beta r     S += k u^T
//   G += q do^T   du = G^T k        dv = beta du   G = D (G - k dv^T)
//
// Columns never mix in these, so delta_scan.h runs them side by side. It leaves r and du for each token, and
// S and G for each span. Given those, rows never mix, and delta_rows.h takes all spans at once. From S after
// the decay, and G as it arrives:
//
//   a = S do      b = S dv          c = G u
//   dq = a + k (u . do)             dk = c - b + q (u . do)          dbeta = du . r
//   dg = dg of the next token + q a - k (b + c), row by row
//
// The last line spares holding S and G together. Each span starts it afresh from the rows of <G, S>, so
// rounding does not pile up. Everything is float32, and nothing is ever divided by a decay.
#pragma once

#include "delta/row_norm.h"
#include "delta/sequences.h"
#include "gradients/late_run.h"
#include "gradients/params.h"

namespace hrx::gradients {

// One value head of one sequence.
struct DeltaHead {
  delta::Sequence sequence;
  int head;

  template <int Rank>
  HRX_DEVICE char* row(const Tensor<Rank>& tensor, int token) const {
    return locate(tensor, sequence.batch, sequence.first_token + token, head);
  }
  HRX_DEVICE void start(LateRun& run, const Tensor<4>& tensor, int token, int channel) const {
    run.start(tensor, row(tensor, token), channel);
  }
  template <int Rank>
  HRX_DEVICE float number(const Tensor<Rank>& tensor, int token) const {
    return load_float(row(tensor, token), tensor.dtype);
  }
};

// What a few tokens bring to some rows of the state.
template <int Tokens, int Rows>
struct alignas(kChunkBytes) StagedRows {
  float queries[Tokens][Rows], keys[Tokens][Rows], decays[Tokens][Rows];
};

// The same on its way. Steps past `count` repeat the last token, and nothing reads them.
template <int Tokens, int Rows, int Threads>
class ArrivingRows {
  static constexpr int kRuns = Rows / kChunkSize, kRounds = (Tokens * kRuns + Threads - 1) / Threads;

 public:
  HRX_DEVICE void start(const delta::DeltaParams& p, const DeltaHead& own, int first, int count,
                        int first_row) {
    const DeltaHead keyed = {own.sequence, delta::key_head_of(p, own.head)};
    HRX_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int token = first + lesser(step(round), count - 1), channel = first_row + row();
      keyed.start(queries_[round], p.q, token, channel);
      keyed.start(keys_[round], p.k, token, channel);
      if (p.g.extent[kChannel] > 1) own.start(gates_[round], p.g, token, channel);
    }
  }

  // `head_gate(step)` is a token's g, where it has only one.
  template <class HeadGate>
  HRX_DEVICE void finish(const delta::DeltaParams& p, const HeadGate& head_gate,
                         StagedRows<Tokens, Rows>& staged) const {
    HRX_UNROLL
    for (int round = 0; round < kRounds && step(round) < Tokens; ++round) {
      Run decays = gates_[round].value();
      const float of_head = head_gate(step(round));
      HRX_UNROLL
      for (float& x : decays.value) x = exp_fast(p.g.extent[kChannel] == 1 ? of_head : x);
      store_aligned_floats(&staged.queries[step(round)][row()], scaled(queries_[round].value(), p.scale));
      store_aligned_floats(&staged.keys[step(round)][row()], keys_[round].value());
      store_aligned_floats(&staged.decays[step(round)][row()], decays);
    }
  }

 private:
  static_assert(Threads % kRuns == 0);
  static HRX_DEVICE int step(int round) { return (round * Threads + thread_index()) / kRuns; }
  static HRX_DEVICE int row() { return thread_index() % kRuns * kChunkSize; }

  LateRun queries_[kRounds], keys_[kRounds], gates_[kRounds];
};

// Floats that move to or from LDS in one access.
template <int Count>
struct alignas(Count * sizeof(float)) Floats {
  float value[Count];

  static HRX_DEVICE Floats at(const float& first) { return reinterpret_cast<const Floats&>(first); }
};

}  // namespace hrx::gradients
