// Arguments of the backward kernels.
#pragma once

#include "attention/params.h"
#include "delta/params.h"

namespace hrx::gradients {

struct AttentionBackwardParams {
  attention::AttentionParams forward;  // first, so that it can be reread; `out` and `lse` are inputs here
  Tensor<4> grad_out;
  Tensor<3> grad_lse;
  Tensor<4> grad_mean;  // of the weighted mean of V: grad_out itself, unless a gate or V's scale follows that
  Tensor<4> grad_q, grad_k, grad_v, grad_gate;
  Tensor<4> row_terms;   // [batch, token, head, a RowTerms]
  Tensor<2> sink_terms;  // [token of the batch, head], float32

  // For row_division.h. With no tiles to fill, nothing is split.
  Tensor<4> partial_sums;  // [slot, KV head, (key of the tile, Product), channel], float32
  int filling_tiles, tile_keys;
  int sequence_slots;  // of partial_sums; with 0, each packed sequence has as many as its rows could need
};

struct ColumnSumsParams {
  Tensor<2> terms;  // [row, column], float32
  Tensor<4> sums;   // its elements in row-major order are [block of rows, column]
  int rows;
};

struct NormBackwardParams {
  delta::NormParams forward;  // without `out`
  Tensor<delta::kNormRank> grad_out, grad_x, grad_gate;
  Tensor<2> weight_terms;  // [row, channel], float32
};

struct ConvBackwardParams {
  delta::ConvParams forward;  // without `out` and `final_state`
  Tensor<3> grad_out, grad_x, grad_initial_state, grad_final_state;
  Tensor<2> weight_terms;  // [tile slot, (channel, tap)], float32
  Tensor<2> bias_terms;    // [tile slot, channel], float32
};

enum Direction { kForwards, kBackwards, kDirections };

// delta_spans.h has the maths. The arrays from `solved` on are float32 workspace.
struct DeltaBackwardParams {
  delta::DeltaParams forward;  // with q and k normalised; `out`, if given, is float32 and written
  Tensor<4> grad_out, grad_q, grad_k, grad_v, grad_g, grad_initial_state, grad_final_state;
  Tensor<3> grad_beta;
  Tensor<4> solved[kDirections];       // r and du: [batch, token, value head, value channel]
  Tensor<4> checkpoints[kDirections];  // S and G: [span slot, value head, key channel, value channel]
  Tensor<4> query_terms, key_terms, decay_terms;  // [batch, token, value head, key channel]
  Tensor<3> key_records;  // for delta_chunk.h, beside `forward.records`: [chunk slot, key head, byte]
  int first_direction, directions;  // of one launch of the scan
};

}  // namespace hrx::gradients
