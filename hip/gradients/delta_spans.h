// What the kernels of the delta rule's backward share: the algebra, and the spans that they cut a sequence
// into.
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

#include "delta/decays.h"
#include "delta/row_norm.h"
#include "delta/sequences.h"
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
  HRX_DEVICE Run run(const Tensor<4>& tensor, int token, int channel) const {
    return load_run(tensor, row(tensor, token), channel);
  }
  HRX_DEVICE float beta(const delta::DeltaParams& p, int token) const {
    return load_float(row(p.beta, token), p.beta.dtype);
  }
};

// What a few tokens bring to some rows of the state.
template <int Tokens, int Rows>
struct alignas(kChunkBytes) StagedRows {
  float queries[Tokens][Rows], keys[Tokens][Rows], decays[Tokens][Rows];

  template <int Threads>
  HRX_DEVICE void fill(const delta::DeltaParams& p, const DeltaHead& own, int first, int count,
                       int first_row) {
    constexpr int kRuns = Rows / kChunkSize;
    const DeltaHead keyed = {own.sequence, delta::key_head_of(p, own.head)};
    HRX_NO_UNROLL
    for (int index = thread_index(); index < count * kRuns; index += Threads) {
      const int step = index / kRuns, row = index % kRuns * kChunkSize;
      const int token = first + step, channel = first_row + row;
      const bool live = channel < p.k.extent[kChannel];
      store_aligned_floats(&queries[step][row],
                           live ? scaled(keyed.run(p.q, token, channel), p.scale) : Run{});
      store_aligned_floats(&keys[step][row], live ? keyed.run(p.k, token, channel) : Run{});
      store_aligned_floats(&decays[step][row],
                           live ? delta::load_decays(p.g, own.row(p.g, token), channel) : Run{});
    }
  }
};

// The span that has a slot. A spare slot's is empty.
template <int SpanTokens>
struct Span {
  using Slots = delta::TileSlots<SpanTokens>;
  delta::Sequence sequence;
  int first, end;

  HRX_DEVICE Span(const delta::Sequences& all, int slot) : sequence(Slots::owner(all, slot)) {
    const int index = slot - Slots::first_of(all, sequence);
    first = index * SpanTokens;
    end = index < 0 ? first : lesser(first + SpanTokens, sequence.length);
  }
};

// Floats that move to or from LDS in one access.
template <int Count>
struct alignas(Count * sizeof(float)) Floats {
  float value[Count];

  static HRX_DEVICE Floats at(const float& first) { return reinterpret_cast<const Floats&>(first); }
};

}  // namespace hrx::gradients
