// Attention's backward in float32 on the vector units, for any head size, mix of element types and strides.
// attention_rows.h has the maths. A hidden key is left out of a sum rather than weighted by 0.
#pragma once

#include "gradients/key_work.h"

namespace hrx::gradients {

// A workgroup holds `rows` of its own side, queries or keys. A thread first pairs one row of the other side
// with all of those; it then sums one run of channels of kThreadRows of them.
template <class Config>
struct GeneralBackward {
  using Params = AttentionBackwardParams;
  static constexpr int kThreads = Config::threads, kRows = Config::rows;
  static constexpr int kRuns = Config::head_dim / kChunkSize, kThreadRows = kRows * kRuns / kThreads;
  static_assert(kThreads % kRuns == 0);

  struct Shared {
    alignas(kChunkBytes) Run held[kProducts][kRows][kRuns];
    float pairs[kProducts][kRows][kThreads];  // the dot products, and then P and dS
  };

  static HRX_DEVICE int first_row() { return thread_index() / kRuns * kThreadRows; }
  static HRX_DEVICE int channel() { return thread_index() % kRuns * kChunkSize; }

  template <class RowOf>
  static HRX_DEVICE void hold(const Tensor<4>& tensor, int rows, const RowOf& row_of,
                              Run (&held)[kRows][kRuns]) {
    HRX_NO_UNROLL
    for (int row = first_row(); row < first_row() + kThreadRows; ++row)
      held[row][channel() / kChunkSize] = row < rows ? load_run(tensor, row_of(row), channel()) : Run{};
  }

  static HRX_DEVICE void multiply(const Tensor<4>& tensor, const char* passing, int product, Shared& shared) {
    float dots[kRows] = {};
    HRX_NO_UNROLL
    for (int run = 0; run * kChunkSize < tensor.extent[kChannel]; ++run) {
      const Run other = load_run(tensor, passing, run * kChunkSize);
      HRX_UNROLL
      for (int row = 0; row < kRows; ++row)
        dots[row] = add_dot(dots[row], load_aligned_floats(&shared.held[product][row][run]), other);
    }
    HRX_UNROLL
    for (int row = 0; row < kRows; ++row) shared.pairs[product][row][thread_index()] = dots[row];
  }

  static HRX_DEVICE void weigh(const Params& p, const Sequence& sequence, QueryRow query, int key, int row,
                               bool totalled, Shared& shared) {
    float &weight = shared.pairs[kScore][row][thread_index()],
          &slope = shared.pairs[kSlope][row][thread_index()];
    const RowTerms& terms = terms_of(p, sequence, query);
    const float dot = weight, softcap = p.forward.softcap;
    const float score = finish_score(p.forward, sequence, query, key, dot);
    weight = exp2_fast(log2_weight(score, terms.lse, totalled ? terms.log2_total : 0));
    slope = score == kHidden ? 0 : weight * (slope + terms.starts[kSlope]);
    if (softcap != 0 && score != kHidden)
      slope *= cap_slope(cap_score(dot * p.forward.scale, softcap), softcap);
  }

  // sums += weights * the first `count` passing rows. A tile is summed apart, which keeps a long sum
  // accurate.
  template <class RowOf>
  static HRX_DEVICE void add_weighted(Run (&sums)[kThreadRows], const float (&weights)[kRows][kThreads],
                                      const Tensor<4>& tensor, int count, const RowOf& row_of) {
    if (channel() >= tensor.extent[kChannel]) return;
    Run added[kThreadRows] = {};
    HRX_NO_UNROLL
    for (int index = 0; index < count; ++index) {
      const Run other = load_run(tensor, row_of(index), channel());
      HRX_UNROLL
      for (int row = 0; row < kThreadRows; ++row) {
        const float weight = weights[first_row() + row][index];
        if (weight == 0) continue;
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i)
          added[row].value[i] = fused(weight, other.value[i], added[row].value[i]);
      }
    }
    HRX_UNROLL
    for (int i = 0; i < kThreadRows * kChunkSize; ++i)
      sums[i / kChunkSize].value[i % kChunkSize] += added[i / kChunkSize].value[i % kChunkSize];
  }

  static HRX_DEVICE void store(const Tensor<4>& tensor, char* row, Run sum, float factor) {
    HRX_UNROLL
    for (float& x : sum.value) x = x == 0 ? 0 : x * factor;
    if (channel() < tensor.extent[kChannel]) store_run(tensor, row, channel(), sum);
  }
};

template <class Config>
struct GeneralQueries : GeneralBackward<Config> {
  using Steps = GeneralBackward<Config>;

  static HRX_DEVICE void run(const AttentionBackwardParams& p, typename Steps::Shared& shared) {
    const Work work = find_work<Steps::kRows, false, false>(p.forward);
    if (work.rows <= 0) return;
    const Sequence& sequence = work.sequence;
    const auto locate_key = [&](const Tensor<4>& cache, int key) HRX_INLINE_LAMBDA {
      return locate(cache, sequence.batch, sequence.kv_start + key, work.kv_head);
    };
    HRX_NO_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      const Tensor<4>& tensor = query_operand(reread(p), product);
      const auto row_of = [&](int row) HRX_INLINE_LAMBDA {
        return sequence.locate_row(tensor, work.row(p.forward, row));
      };
      Steps::hold(tensor, work.rows, row_of, shared.held[product]);
    }

    Run sums[Steps::kThreadRows] = {};
    float totals[Steps::kThreadRows] = {};
    for (int first = work.slots.range.begin; first < work.slots.range.end; first += Steps::kThreads) {
      const int count = lesser(work.slots.range.end - first, Steps::kThreads), key = first + thread_index();
      barrier();
      HRX_NO_UNROLL
      for (int product = 0; product < kProducts && thread_index() < count; ++product) {
        const Tensor<4>& cache = key_operand(reread(p), product);
        Steps::multiply(cache, locate_key(cache, key), product, shared);
      }
      HRX_NO_UNROLL
      for (int row = 0; row < Steps::kRows && thread_index() < count; ++row)
        Steps::weigh(reread(p), sequence, work.row(p.forward, row), key, row, false, shared);
      barrier();
      const Tensor<4>& k = reread(p).forward.k;
      Steps::add_weighted(sums, shared.pairs[kSlope], k, count,
                          [&](int index) HRX_INLINE_LAMBDA { return locate_key(k, first + index); });
      HRX_UNROLL
      for (int row = 0; row < Steps::kThreadRows; ++row) {
        float total = 0;
        for (int index = lane_index(); index < count; index += kWaveSize)
          total += shared.pairs[kScore][Steps::first_row() + row][index];
        totals[row] += lanes_sum<kWaveSize>(total);
      }
    }

    HRX_UNROLL
    for (int row = 0; row < Steps::kThreadRows; ++row) {
      if (Steps::first_row() + row >= work.rows) return;
      const AttentionBackwardParams& late = reread(p);
      const QueryRow query = work.row(late.forward, Steps::first_row() + row);
      const float factor = finish_query_row(late, sequence, query, totals[row], Steps::channel() == 0);
      Steps::store(late.grad_q, sequence.locate_row(late.grad_q, query), sums[row], factor);
    }
  }
};

template <class Config>
struct GeneralKeys : GeneralBackward<Config> {
  using Steps = GeneralBackward<Config>;

  static HRX_DEVICE void run(const AttentionBackwardParams& p, typename Steps::Shared& shared) {
    const KeyWork work = find_key_work(p, Steps::kRows);
    if (work.keys <= 0) return;
    const Sequence& sequence = work.sequence;
    HRX_NO_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      const Tensor<4>& cache = key_operand(reread(p), product);
      const auto row_of = [&](int row)
                              HRX_INLINE_LAMBDA { return work.locate_key(cache, work.first_key + row); };
      Steps::hold(cache, sequence.kv_len - work.first_key, row_of, shared.held[product]);
    }

    Run sums[kProducts][Steps::kThreadRows] = {};  // by their weights: of dv, then of dk
    const KeyRange rows = work.readers(p.forward, work.first_key, work.first_key + Steps::kRows - 1);
    for (int first = rows.begin; first < rows.end; first += Steps::kThreads) {
      const int count = lesser(rows.end - first, Steps::kThreads);
      const QueryRow query = work.row(p.forward, first + thread_index());
      barrier();
      HRX_NO_UNROLL
      for (int product = 0; product < kProducts && thread_index() < count; ++product) {
        const Tensor<4>& tensor = query_operand(reread(p), product);
        Steps::multiply(tensor, sequence.locate_row(tensor, query), product, shared);
      }
      HRX_NO_UNROLL
      for (int row = 0; row < Steps::kRows && thread_index() < count; ++row)
        Steps::weigh(reread(p), sequence, query, work.first_key + row, row, true, shared);
      barrier();
      HRX_UNROLL
      for (int product = 0; product < kProducts; ++product) {
        const Tensor<4>& tensor = query_operand(reread(p), kSlope - product);
        Steps::add_weighted(sums[product], shared.pairs[product], tensor, count,
                            [&](int index) HRX_INLINE_LAMBDA {
                              return sequence.locate_row(tensor, work.row(p.forward, first + index));
                            });
      }
    }

    HRX_UNROLL
    for (int row = 0; row < Steps::kThreadRows; ++row) {
      if (Steps::first_row() + row >= work.keys) return;
      const AttentionBackwardParams& late = reread(p);
      const int key = work.first_key + Steps::first_row() + row;
      Steps::store(late.grad_v, work.locate_key(late.grad_v, key), sums[kScore][row], 1);
      Steps::store(late.grad_k, work.locate_key(late.grad_k, key), sums[kSlope][row], late.forward.scale);
    }
  }
};

}  // namespace hrx::gradients
