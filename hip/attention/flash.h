// Flash attention on the matrix units. Prefill and decode are two shapes of this one kernel.
#pragma once

#include "attention/flash_output.h"
#include "attention/flash_products.h"
#include "attention/flash_queries.h"
#include "attention/flash_scores.h"
#include "attention/flash_staging.h"

namespace hrx::attention {

template <class Config>
struct Flash {
  using Shape = FlashShape<Config>;
  using Params = AttentionParams;
  static constexpr int kThreads = Shape::kThreads;

  struct Shared {
    union {
      typename KeyStream<Shape>::Buffers keys_and_values;
      typename Queries<Shape>::Passing passing_queries;
      FlashOutput<Shape> output;
    };
    typename Queries<Shape>::Resident resident_queries;
    Optional<(Shape::kChannelWaves > 1), typename Products<Shape>::ScoreParts> score_parts;
    KeyScan scan;
  };

  static HRX_DEVICE void run(const Params& p, Shared& lds) {
    if (p.share.splitting.most_groups) allow_next_kernel();
    const Work work = find_work<Shape::kRows, Shape::kTakesLists>(p);
    if (work.rows <= 0) return;

    Shared& shared = invariant_lds(lds);
    const Queries<Shape> q(p, work, shared.passing_queries, shared.resident_queries);
    const ScoreRules<Shape> rules(p, work, shared.resident_queries.row_scales);
    OnlineSoftmax<Shape> softmax(scores_stay_unscaled(p) ? p.scale : 1);
    Products<Shape> multiply;

    const int wave_key = Shape::kKeyWaves > 1 ? invariant(Shape::first_key()) : 0;
    KeyStream<Shape> stream(p, work, shared.keys_and_values, shared.scan);
    stream.for_each_tile([&](const KeyTile& tile, const auto& k, const auto& v) HRX_INLINE_LAMBDA {
      HRX_NO_UNROLL
      for (int step = 0; step < Shape::kKeySteps; ++step) {
        const int first_key = wave_key + step * Shape::kKeyWaves * Shape::kWaveKeys;
        if (Shape::kWavesMayIdle && !rules.some_row_sees(tile, first_key)) {
          if (Shape::kChannelWaves > 1) barrier_across_roles();  // that of add_other_channels
          continue;
        }
        auto scores = multiply.scores(q, k, first_key);
        if constexpr (Shape::kChannelWaves > 1) multiply.add_other_channels(scores, shared.score_parts.value);
        const bool hiding = rules.apply(p, work, tile, first_key, scores);
        softmax.weigh(scores);
        multiply.add_weighted(softmax.values, scores, v, first_key, hiding);
      }
    });

    shared.output.write(reread(p), work, softmax);
  }
};

}  // namespace hrx::attention
