// Takes some rows of the state through one span, and of its gradient back; see delta_spans.h.
#pragma once

#include "gradients/delta_spans.h"

namespace hrx::gradients {

// Eight lanes hold four rows of a block of columns. Further blocks add to the first one's terms.
template <class Config>
class DeltaRows {
  static constexpr int kTokens = Config::tokens, kRows = Config::rows, kColumns = Config::columns;
  static constexpr int kLanes = 8, kQuads = kColumns / kLanes / 4;
  static_assert(kRows == Config::threads / kLanes * 4 && kTokens * kColumns == Config::threads * kChunkSize);
  using Quad = Floats<4>;
  using Vector = float[kColumns];

 public:
  using Params = DeltaBackwardParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    StagedRows<kTokens, kRows> rows;
    alignas(kChunkBytes) Vector writes[kTokens], grad_outs[kTokens], grad_values[kTokens];  // u, do and dv
    alignas(kChunkBytes) float dots[2][kTokens][kRows];                                     // a and b, or c
    alignas(kChunkBytes) float next_grad_g[kRows];                                          // after the span
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int blocks = ceil_div(p.forward.k.extent[kChannel], kRows), heads = p.forward.v.extent[kHead];
    const int head = group_index() / blocks, slot = head / heads;
    const delta::Span<Config::span_tokens> span(p.forward.sequences, slot);
    if (span.first >= span.end) return;
    HRX_NO_UNROLL
    for (int column = 0; column < p.forward.v.extent[kChannel]; column += kColumns) {
      DeltaRows rows({span.sequence, head % heads}, group_index() % blocks * kRows, column);
      HRX_NO_UNROLL
      for (int direction = 0; direction < kDirections; ++direction)
        rows.sweep(p, shared, slot, span.first, span.end, direction == kBackwards);
    }
  }

 private:
  HRX_DEVICE DeltaRows(const DeltaHead& own, int first_row, int first_column)
      : own_(own), first_row_(first_row), first_column_(first_column) {}

  static HRX_DEVICE int own_row() { return thread_index() / kLanes * 4; }
  static HRX_DEVICE int quad_column(int quad) { return (quad * kLanes + thread_index() % kLanes) * 4; }

  HRX_DEVICE void sweep(const Params& p, Shared& shared, int slot, int span_first, int span_end,
                        bool backwards) {
    barrier();
    load(reread(p).checkpoints[backwards], slot, shared.next_grad_g);
    const int blocks = ceil_div(span_end - span_first, kTokens);
    HRX_NO_UNROLL
    for (int block = 0; block < blocks; ++block) {
      const int first = span_first + (backwards ? blocks - 1 - block : block) * kTokens;
      const int count = lesser(span_end - first, kTokens);
      stage(reread(p), first, count, shared);
      barrier();
      HRX_NO_UNROLL
      for (int step = 0; step < count; ++step) {
        if (backwards) {
          step_backwards(shared, count - 1 - step);
        } else {
          step_forwards(shared, step);
        }
      }
      barrier();
      add_terms(reread(p), shared, first, count, span_end, backwards);
      barrier();
    }
  }

  HRX_DEVICE void step_forwards(Shared& shared, int step) {
    decay(shared.rows.decays[step]);
    find_dots(shared.grad_outs[step], shared.dots[0][step]);
    find_dots(shared.grad_values[step], shared.dots[1][step]);
    add_outer(shared.rows.keys[step], shared.writes[step], 1);
  }

  HRX_DEVICE void step_backwards(Shared& shared, int step) {
    find_dots(shared.writes[step], shared.dots[0][step]);
    add_outer(shared.rows.queries[step], shared.grad_outs[step], 1);
    add_outer(shared.rows.keys[step], shared.grad_values[step], -1);
    decay(shared.rows.decays[step]);
  }

  // Replaces the held rows, and leaves the dot product of each with its successor. The array is padded.
  HRX_DEVICE void load(const Tensor<4>& states, int slot, float (&dots)[kRows]) {
    const int first_row = first_row_ + pinned(own_row());
    Quad sums = {};
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const char* row = locate(states, slot, own_.head, first_row + i);
      HRX_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const int column = first_column_ + quad_column(quad);
        const bool live =
            first_row + i < states.extent[delta::kStateKey] && column < states.extent[delta::kStateValue];
        const Quad loaded = live ? at<Quad>(row + column * sizeof(float)) : Quad{};
        HRX_UNROLL
        for (int j = 0; j < 4; ++j) {
          sums.value[i] = fused(state_[i][quad][j], loaded.value[j], sums.value[i]);
          state_[i][quad][j] = loaded.value[j];
        }
      }
    }
    publish(sums, dots);
  }

  HRX_DEVICE void stage(const Params& p, int first, int count, Shared& shared) const {
    const int step = thread_index() * kChunkSize / kColumns, column = thread_index() * kChunkSize % kColumns;
    const int token = first + lesser(step, count - 1);
    ArrivingRows<kTokens, kRows, kThreads> rows;
    LateRun residual, grad_write, grad_out;
    rows.start(p.forward, own_, first, count, first_row_);
    own_.start(residual, p.solved[kForwards], token, first_column_ + column);
    own_.start(grad_write, p.solved[kBackwards], token, first_column_ + column);
    own_.start(grad_out, p.grad_out, token, first_column_ + column);
    const float beta = own_.number(p.forward.beta, token);
    const auto head_gate = [&](int at_step) HRX_INLINE_LAMBDA {
      return own_.number(p.forward.g, first + lesser(at_step, count - 1));
    };
    rows.finish(p.forward, head_gate, shared.rows);
    store_aligned_floats(&shared.writes[step][column], scaled(residual.value(), beta));
    store_aligned_floats(&shared.grad_values[step][column], scaled(grad_write.value(), beta));
    store_aligned_floats(&shared.grad_outs[step][column], grad_out.value());
  }

  // A token's terms are always one thread's, so they need no order between threads. Their rows are padded.
  HRX_DEVICE void add_terms(const Params& p, const Shared& shared, int first, int count, int span_end,
                            bool backwards) const {
    static_assert(kTokens * kRows == kThreads * 4);
    const int step = thread_index() / (kRows / 4), row = thread_index() * 4 % kRows, token = first + step;
    if (step >= count || first_row_ + row >= p.key_terms.extent[kChannel]) return;
    const auto terms = [&](const Tensor<4>& tensor) HRX_INLINE_LAMBDA -> Quad& {
      return at<Quad>(own_.row(tensor, token) + (first_row_ + row) * sizeof(float));
    };
    const bool adds = backwards || first_column_ > 0;
    Quad of_query = adds && !backwards ? terms(p.query_terms) : Quad{};
    Quad of_key = adds ? terms(p.key_terms) : Quad{}, of_decay = adds ? terms(p.decay_terms) : Quad{};
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float q = shared.rows.queries[step][row + i], k = shared.rows.keys[step][row + i];
      if (backwards) {
        const float c = shared.dots[0][step][row + i];
        of_key.value[i] += c;
        of_decay.value[i] += fused(-k, c, token + 1 == span_end ? shared.next_grad_g[row + i] : 0);
      } else {
        const float a = shared.dots[0][step][row + i], b = shared.dots[1][step][row + i];
        of_query.value[i] += a;
        of_key.value[i] -= b;
        of_decay.value[i] += fused(q, a, -k * b);
      }
    }
    if (!backwards) terms(p.query_terms) = of_query;
    terms(p.key_terms) = of_key;
    terms(p.decay_terms) = of_decay;
  }

  // `body(element, its column's entry in the vector, its row)`.
  template <class Body>
  HRX_DEVICE void each(const Vector& vector, const Body& body) {
    HRX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Quad entries = Quad::at(vector[quad_column(quad)]);
      HRX_UNROLL
      for (int i = 0; i < 16; ++i) body(state_[i % 4][quad][i / 4], entries.value[i / 4], i % 4);
    }
  }

  HRX_DEVICE void decay(const float (&decays)[kRows]) {
    const Quad own = Quad::at(decays[own_row()]);
    HRX_UNROLL
    for (int i = 0; i < 16 * kQuads; ++i) state_[i % 4][i / 16][i / 4 % 4] *= own.value[i % 4];
  }

  HRX_DEVICE void add_outer(const float (&key)[kRows], const Vector& value, float sign) {
    const Quad own = Quad::at(key[own_row()]);
    each(value, [&](float& x, float v, int i) HRX_INLINE_LAMBDA { x = fused(sign * own.value[i], v, x); });
  }

  HRX_DEVICE void find_dots(const Vector& value, float (&dots)[kRows]) {
    Quad sums = {};
    each(value,
         [&](float x, float v, int i) HRX_INLINE_LAMBDA { sums.value[i] = fused(x, v, sums.value[i]); });
    publish(sums, dots);
  }

  static HRX_DEVICE void publish(Quad sums, float (&dots)[kRows]) {
    HRX_UNROLL
    for (float& sum : sums.value) sum = lanes_sum<kLanes>(sum);
    if (thread_index() % kLanes == 0) reinterpret_cast<Quad&>(dots[own_row()]) = sums;
  }

  const DeltaHead own_;
  const int first_row_, first_column_;
  float state_[4][kQuads][4] = {};
};

}  // namespace hrx::gradients
