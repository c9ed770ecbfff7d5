// One token of a small batch, in the usual layout, with the bits that recurrent.h gives.
//
// Such a call is over in microseconds, and every jump or dependent load shows. Here the code runs straight
// through and all loads are in flight together.
#pragma once

#include "delta/recurrent_state.h"
#include "delta/row_norm.h"
#include "delta/sequences.h"

namespace hrx::delta {

template <class Config>
class SingleStep {
  using State = RecurrentState<Config>;
  static constexpr DType kType = Config::Element::dtype;
  static constexpr int kWidth = Config::head_dim;
  static constexpr int kColumns = Config::columns;
  static constexpr int kLaneColumns = State::kLaneColumns;
  static_assert(kWidth == kPieceChannels);

  // A 16- or 32-bit gate that is loaded now and widened later.
  static HRX_DEVICE u32 load_bits(const char* address, DType dtype) {
    return dtype == DType::float32 ? at<u32>(address) : at<u16>(address);
  }
  static HRX_DEVICE float from_bits(u32 bits, DType dtype) {
    return dtype == DType::float32 ? bit_cast<float>(bits) : widen(static_cast<u16>(bits), dtype);
  }

 public:
  using Params = DeltaParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    typename State::Token token;
    alignas(kChunkBytes) typename State::WaveSums recalled, outputs;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const u32 group = group_index(), heads = p.v.extent[kHead], column_tiles = kWidth / kColumns;
    const int batch = group / column_tiles / heads, head = group / column_tiles % heads;
    const int first_column = group % column_tiles * kColumns, column = thread_index() % kColumns;
    const int slot = state_slot_of(p.sequences, batch);
    const bool skipped = slot < 0;

    State state(first_column);
    if (!skipped) state.template load<true>(p.initial_state, locate(p.initial_state, slot, head));
    // Every wave has q in one half and k in the other.
    const bool is_key = lane_index() >= kRowLanes;
    const int key_head = key_head_of(p, head);
    const char *q = locate(p.q, batch, 0, key_head), *k = locate(p.k, batch, 0, key_head);
    const Chunk row = reinterpret_cast<const Chunk*>(is_key ? k : q)[lane_index() % kRowLanes];
    const u16 v = at<u16>(locate(p.v, batch, 0, head, first_column + column));
    const u32 g = load_bits(locate(p.g, batch, 0, head), p.g.dtype);
    const u32 beta = load_bits(locate(p.beta, batch, 0, head), p.beta.dtype);
    u16& out = at<u16>(locate(p.out, batch, 0, head, first_column + column));
    char* final_state = locate(p.final_state, greater(slot, 0), head);

    auto& token = shared.token;
    if (wave_index() == 0) {
      const Run run = widen(row, kType);
      const RowLength length = measure_row<kRowLanes>(1, [&](int) HRX_INLINE_LAMBDA { return run; });
      store_aligned_floats((is_key ? token.k : token.q) + piece_channel(0),
                           p.l2norm ? normalised(run, length, p.root_eps) : run);
    }
    // The last threads, so that wave 0 has only the norm to do.
    const int from_end = kThreads - 1 - thread_index();
    if (from_end < kWidth) token.decay[from_end] = exp_fast(from_bits(g, p.g.dtype));
    if (from_end < kColumns) token.v[column / kLaneColumns].value[column % kLaneColumns] = widen(v, kType);
    if (from_end == 0) token.beta = from_bits(beta, p.beta.dtype);
    barrier();

    state.step(token, p.scale, shared.recalled, shared.outputs);
    if (!skipped) state.template store<true>(p.final_state, final_state);
    barrier();
    float sum = 0;
    HRX_UNROLL
    for (const auto& wave : shared.outputs) sum += wave[column / kLaneColumns].value[column % kLaneColumns];
    if (thread_index() < kColumns) out = narrow(skipped ? 0 : sum, kType);
  }
};

}  // namespace hrx::delta
