// Arguments of the kernels of a delta-net layer.
#pragma once

#include "common/tensor.h"

namespace hrx::delta {

enum StateAxis { kStateSlot, kStateHead, kStateKey, kStateValue };
enum Activation { kIdentity, kSilu, kSigmoid };

// x * gain / sqrt(sum(x * x) + root_eps^2) * weight * activation(gate): both the L2 and the gated RMS norm.
struct NormFormula {
  Tensor<1> weight;  // [channel]
  float root_eps;
  float gain;
  int activation;
};

constexpr int kNormRank = 5;

struct NormParams {
  Tensor<kNormRank> x, gate, out;  // [..., channel]
  NormFormula norm;
};

// Where the sequences lie in [batch, token] arrays, and where their states are.
struct Sequences {
  Tensor<1> cu_seqlens;     // [sequence + 1]; without it, each batch entry is a sequence
  Tensor<1> state_indices;  // [sequence]; without it, sequence i has slot i
  int count;
  int tokens;       // the extent of the token axis
  int state_slots;  // the extent of the states' first axis
};

struct DeltaParams {
  Tensor<4> q, k, v, out;                // [batch, token, head, channel]
  Tensor<4> g;                           // [batch, token, value head, key channel or 1]
  Tensor<3> beta;                        // [batch, token, value head]
  Tensor<4> initial_state, final_state;  // [slot, value head, key channel, value channel], float32
  Tensor<5> snapshots;                   // [sequence, snapshot, value head, key channel, value channel]
  Tensor<3> records;                     // [chunk slot, value head, byte of a ChunkRecord]
  Tensor<4> norm_gate;                   // like out; given when the gated RMS norm is fused
  NormFormula norm;
  Sequences sequences;
  float scale;
  float root_eps;  // of the L2 norm of q and k
  int l2norm;
  int tiled_heads;
  int min_chunked_tokens;  // a sequence with fewer, not counting those with a snapshot, is not chunked
};

constexpr int kReciprocalBits = 30;

// One token for each batch entry. Everything under an array's first axis is packed, which leaves little to
// pass or to compute: so short a kernel feels each cache line of its arguments, and each division. What the
// state's loads need comes first. A `per_` field is 2^kReciprocalBits over its number, rounded up.
struct StepParams {
  int value_heads, per_value_heads;
  Tensor<1> initial_state;  // [slot]
  Tensor<1> state_indices;  // [batch]
  int key_heads, per_key_heads;
  int per_adjacent_heads;  // value heads in a row that read one key head
  float scale, root_eps;
  int l2norm;
  Tensor<1> final_state;            // [slot]
  Tensor<1> q, k, v, g, beta, out;  // [batch]
};

struct ServerStepParams {
  StepParams step;           // its first axes count tokens, and it has no `out`
  Tensor<1> cu_seqlens;      // [sequence + 1]; without it, each token is a sequence
  Tensor<3> out, norm_gate;  // [token, value head, channel]
  NormFormula norm;
  int min_chunked_tokens;  // a sequence with as many is left to the chunked kernels
};

struct ConvParams {
  Tensor<3> x, out;                      // [batch, token, channel]
  Tensor<2> weight;                      // [channel, tap], the oldest input's tap first
  Tensor<1> bias;                        // [channel]
  Tensor<3> initial_state, final_state;  // [slot, past token, channel], oldest first
  Tensor<4> snapshots;                   // [sequence, snapshot, past token, channel]
  Sequences sequences;
  int activation;
};

}  // namespace hrx::delta
