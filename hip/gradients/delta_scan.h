// Carries some columns of the state through a sequence, or of its gradient back; see delta_spans.h.
#pragma once

#include "gradients/delta_spans.h"

namespace hrx::gradients {

// Half a wave holds all rows of a few columns, so a token needs no barrier.
template <class Config>
class DeltaScan {
  static constexpr int kTokens = Config::tokens, kSpanTokens = Config::span_tokens,
                       kColumns = Config::columns;
  static constexpr int kLanes = delta::kRowLanes, kQuads = Config::head_dim / kLanes / 4;
  static constexpr int kOwnColumns = kColumns * kLanes / Config::threads;
  static_assert(kSpanTokens % kTokens == 0 && kColumns % kChunkSize == 0);
  using Rows = StagedRows<kTokens, Config::head_dim>;
  using Columns = Floats<kOwnColumns>;
  using Vector = float[Config::head_dim];

 public:
  using Params = DeltaBackwardParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    Rows rows;
    alignas(kChunkBytes) float values[kTokens][kColumns];  // v, or do
    float betas[kSpanTokens], head_gates[kSpanTokens];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int blocks = ceil_div(p.forward.v.extent[kChannel], kColumns), heads = p.forward.v.extent[kHead];
    const int item = group_index() / p.directions, head = item / blocks;
    DeltaScan scan({delta::find_sequence(p.forward.sequences, head / heads), head % heads},
                   item % blocks * kColumns);
    scan.sweep(p, shared, p.first_direction + group_index() % p.directions == kBackwards);
  }

 private:
  struct Arriving {
    ArrivingRows<kTokens, Config::head_dim, kThreads> rows;
    LateRun values;
  };
  static_assert(kTokens * kColumns <= kThreads * kChunkSize);
  static HRX_DEVICE int value_step() { return thread_index() * kChunkSize / kColumns; }
  static HRX_DEVICE int value_column() { return thread_index() * kChunkSize % kColumns; }

  HRX_DEVICE DeltaScan(const DeltaHead& own, int first_column) : own_(own), first_column_(first_column) {}

  static HRX_DEVICE int quad_row(int quad) { return (quad * kLanes + thread_index() % kLanes) * 4; }
  static HRX_DEVICE int own_column() { return thread_index() / kLanes * kOwnColumns; }

  HRX_DEVICE void sweep(const Params& p, Shared& shared, bool backwards) {
    const int length = own_.sequence.length, blocks = ceil_div(length, kTokens);
    each_stored(backwards ? p.grad_final_state : p.forward.initial_state, own_.sequence.index,
                [](float& held, float& stored) HRX_INLINE_LAMBDA { held = stored; });
    HRX_UNROLL
    for (int i = 0; i < kQuads * 4 * kOwnColumns; ++i)
      settle(state_[i / kOwnColumns / 4][i / kOwnColumns % 4][i % kOwnColumns]);
    const auto store = [](float& held, float& stored) HRX_INLINE_LAMBDA { stored = held; };
    const int first_slot = delta::TileSlots<kSpanTokens>::first_of(p.forward.sequences, own_.sequence);
    const auto first_of = [&](int block) HRX_INLINE_LAMBDA {
      return (backwards ? blocks - 1 - block : block) * kTokens;
    };
    Arriving arriving;
    // A block's tokens are in flight while the one before is scanned.
    HRX_NO_UNROLL
    for (int block = -1; block < blocks; ++block) {
      const Params& late = reread(p);
      const int first = first_of(block), count = block < 0 ? 0 : lesser(length - first, kTokens);
      if (block >= 0) {
        barrier();
        if (block == 0 || (backwards ? first + kTokens : first) % kSpanTokens == 0) {
          each_stored(late.checkpoints[backwards], first_slot + first / kSpanTokens, store);
          stage_span(late.forward, first / kSpanTokens * kSpanTokens, shared);
          barrier();
        }
        finish(late, arriving, first, shared);
        barrier();
      }
      if (block + 1 < blocks)
        start(late, backwards ? late.grad_out : late.forward.v, first_of(block + 1), arriving);
      HRX_NO_UNROLL
      for (int step = 0; step < count && !backwards; ++step) step_forwards(late, shared, first, step);
      HRX_NO_UNROLL
      for (int step = count - 1; step >= 0 && backwards; --step) step_backwards(late, shared, first, step);
    }
    if (backwards) each_stored(reread(p).grad_initial_state, own_.sequence.index, store);
  }

  HRX_DEVICE void start(const Params& p, const Tensor<4>& values, int first, Arriving& arriving) const {
    const int count = lesser(own_.sequence.length - first, kTokens),
              token = first + lesser(value_step(), count - 1);
    arriving.rows.start(p.forward, own_, first, count, 0);
    own_.start(arriving.values, values, token, first_column_ + value_column());
  }

  static HRX_DEVICE void finish(const Params& p, const Arriving& arriving, int first, Shared& shared) {
    const auto head_gate = [&](int step)
                               HRX_INLINE_LAMBDA { return shared.head_gates[(first + step) % kSpanTokens]; };
    arriving.rows.finish(p.forward, head_gate, shared.rows);
    Run values = arriving.values.value();
    settle(values.value);  // in every thread, or the steps would wait for these and so for the next block
    if (value_step() < kTokens) store_aligned_floats(&shared.values[value_step()][value_column()], values);
  }

  // A single number's load is waited for at once, so a whole span's go together.
  HRX_DEVICE void stage_span(const delta::DeltaParams& p, int first, Shared& shared) const {
    static_assert(kThreads == kSpanTokens);
    const int token = lesser(first + thread_index(), own_.sequence.length - 1);
    shared.betas[thread_index()] = own_.number(p.beta, token);
    shared.head_gates[thread_index()] = own_.number(p.g, token);
  }

  HRX_DEVICE void step_forwards(const Params& p, const Shared& shared, int first, int step) {
    decay(shared.rows.decays[step]);
    const Columns recalled = recall(shared.rows.keys[step]);
    Columns residual = Columns::at(shared.values[step][own_column()]);
    HRX_UNROLL
    for (int j = 0; j < kOwnColumns; ++j) residual.value[j] -= recalled.value[j];
    emit(p.solved[kForwards], first + step, residual);
    add_outer(shared.rows.keys[step], residual, shared.betas[(first + step) % kSpanTokens]);
    if (p.forward.out.data) emit(p.forward.out, first + step, recall(shared.rows.queries[step]));
  }

  HRX_DEVICE void step_backwards(const Params& p, const Shared& shared, int first, int step) {
    add_outer(shared.rows.queries[step], Columns::at(shared.values[step][own_column()]), 1);
    const Columns grad_write = recall(shared.rows.keys[step]);
    emit(p.solved[kBackwards], first + step, grad_write);
    add_outer(shared.rows.keys[step], grad_write, -shared.betas[(first + step) % kSpanTokens]);
    decay(shared.rows.decays[step]);
  }

  // `body(element, its row's entry in the vector, its column)`.
  template <class Body>
  HRX_DEVICE void each(const Vector& vector, const Body& body) {
    HRX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto entries = Floats<4>::at(vector[quad_row(quad)]);
      HRX_UNROLL
      for (int i = 0; i < 4 * kOwnColumns; ++i)
        body(state_[quad][i / kOwnColumns][i % kOwnColumns], entries.value[i / kOwnColumns], i % kOwnColumns);
    }
  }

  HRX_DEVICE void decay(const Vector& decays) {
    each(decays, [](float& x, float by, int) HRX_INLINE_LAMBDA { x *= by; });
  }

  HRX_DEVICE Columns recall(const Vector& key) {
    Columns sums = {};
    each(key, [&](float x, float k, int j) HRX_INLINE_LAMBDA { sums.value[j] = fused(x, k, sums.value[j]); });
    HRX_UNROLL
    for (float& sum : sums.value) sum = lanes_sum<kLanes>(sum);
    return sums;
  }

  HRX_DEVICE void add_outer(const Vector& key, Columns value, float factor) {
    HRX_UNROLL
    for (float& x : value.value) x *= factor;
    each(key, [&](float& x, float k, int j) HRX_INLINE_LAMBDA { x = fused(k, value.value[j], x); });
  }

  // Each of a half-wave's first lanes stores one column.
  HRX_DEVICE void emit(const Tensor<4>& tensor, int token, const Columns& values) const {
    const int lane = thread_index() % kLanes, column = first_column_ + own_column() + lane;
    float value = values.value[0];
    HRX_UNROLL
    for (int j = 1; j < kOwnColumns; ++j) value = lane == j ? values.value[j] : value;
    if (lane < kOwnColumns && column < tensor.extent[kChannel])
      at<float>(own_.row(tensor, token) + column * sizeof(float)) = value;
  }

  // `body(held, stored)` for each element of an array of states, if that is given.
  template <class Body>
  HRX_DEVICE void each_stored(const Tensor<4>& states, int slot, const Body& body) {
    if (!states.data) return;
    const int first_row = pinned(quad_row(0)), first_column = first_column_ + own_column();
    char* corner = locate(states, slot, own_.head, first_row, first_column);
    const int rows = states.extent[delta::kStateKey] - first_row;
    const int columns = states.extent[delta::kStateValue] - first_column;
    HRX_UNROLL
    for (int i = 0; i < kQuads * 4; ++i) {
      const int row = i / 4 * kLanes * 4 + i % 4;
      HRX_UNROLL
      for (int j = 0; j < kOwnColumns; ++j) {
        if (row >= rows || j >= columns) continue;
        body(state_[i / 4][i % 4][j], at<float>(corner + row * states.stride_bytes[delta::kStateKey] +
                                                j * states.stride_bytes[delta::kStateValue]));
      }
    }
  }

  const DeltaHead own_;
  const int first_column_;
  float state_[kQuads][4][kOwnColumns] = {};
};

}  // namespace hrx::gradients
