// Joins a decode's partial results, over the sections in order and then over the waves, and stores them.
#pragma once

#include "arch/hopper.h"
#include "attention/epilogue.h"
#include "hopper/softmax.h"

namespace hrx::attention::hopper {

// A wave's result. `values` are weighted sums, as the softmax carries them.
template <int Channels>
struct Partial {
  alignas(kChunkBytes) float values[kTileSize][Channels + 4];
  SoftmaxState states[kTileSize];
};

// Takes one more section into `whole`. An empty one changes nothing, and the first is taken as it is.
struct Joining {
  float old_factor, new_factor;

  HRX_DEVICE Joining(SoftmaxState& whole, SoftmaxState part) {
    const float max = max_number(whole.max, part.max);
    old_factor = exp_fast(whole.max - max);
    new_factor = exp_fast(part.max - max);
    whole = {max, fused(part.sum, new_factor, whole.sum * old_factor)};
  }
  HRX_DEVICE void add(float& whole, float part) const { whole = fused(part, new_factor, whole * old_factor); }
};

// A wave joins 32 channels of one row. Each quarter of it takes one wave's partial results.
template <class Shape>
class BlockJoin {
  using Element = typename Shape::Element;
  static constexpr int kQuarter = kWaveSize / Shape::kWaves, kLaneChannels = kBlockChannels / kQuarter;

  struct alignas(kChunkBytes) Channels {
    float value[kLaneChannels];
  };

 public:
  static HRX_DEVICE int source_wave() { return lane_index() / kQuarter; }

  // `own` is source_wave()'s. The cluster's first `members` workgroups have a section each.
  HRX_DEVICE BlockJoin(const Partial<Shape::kChannels>& own, u32 members, int row, int first_channel)
      : row_(row), first_channel_(first_channel) {
    const Channels& values = reinterpret_cast<const Channels&>(own.values[row][channel()]);
    if constexpr (Shape::kCluster > 1) {
      join_sections(own.states[row], values, members);
    } else {
      state_ = own.states[row], values_ = values;
    }
    join_waves();
  }

  // `Plain` promises `plain_out`, and no split.
  template <bool Plain>
  HRX_DEVICE void emit(const AttentionParams& p, const Work& work) {
    const QueryRow row = work.row(p, row_);
    const float factor = emit_state(p, work, row, state_, lane_index() == 0 && first_channel_ == 0);
    HRX_UNROLL
    for (float& x : values_.value) x = mean(x, factor);
    if constexpr (Plain) {
      const u64 packed = pack_plain_result<Element>(p, values_.value);
      if (lane_index() < kQuarter)
        at<u64>(work.sequence.locate_row(p.out, row) + channel() * sizeof(u16)) = packed;
    } else {
      emit_run(p, work, row, first_channel_ + lane_index() % 4 * kChunkSize, gather_run(), lane_index() < 4);
    }
  }

 private:
  HRX_DEVICE int channel() const { return first_channel_ + lane_index() % kQuarter * kLaneChannels; }

  HRX_DEVICE void join_sections(const SoftmaxState& state, const Channels& values, u32 members) {
    // A load from another workgroup is dear, so each lane of a quarter fetches one section's state.
    static_assert(Shape::kCluster == kQuarter);
    const u32 lane_section = lane_index() % kQuarter;
    const SoftmaxState fetched =
        lane_section < members ? load_in_cluster(state, lane_section) : SoftmaxState::none();
    const auto state_of = [&](int section) HRX_INLINE_LAMBDA {
      return SoftmaxState{__shfl_sync(kAllLanes, fetched.max, section, kQuarter),
                          __shfl_sync(kAllLanes, fetched.sum, section, kQuarter)};
    };
    Channels parts[kQuarter];
    HRX_UNROLL
    for (u32 section = 0; section < kQuarter; ++section) {
      parts[section] = section < members ? load_in_cluster(values, section) : Channels{};
    }
    state_ = state_of(0), values_ = parts[0];
    HRX_UNROLL
    for (int section = 1; section < kQuarter; ++section) {
      const Joining joining(state_, state_of(section));
      HRX_UNROLL
      for (int i = 0; i < kLaneChannels; ++i) joining.add(values_.value[i], parts[section].value[i]);
    }
  }

  // From sums to means.
  HRX_DEVICE void join_waves() {
    const auto add = [](float a, float b) HRX_INLINE_LAMBDA { return a + b; };
    const SoftmaxState part = state_;
    state_.max =
        across_lanes<kQuarter>(part.max, [](float a, float b) HRX_INLINE_LAMBDA { return max_number(a, b); });
    state_.sum = across_lanes<kQuarter>(part.sum_at(state_.max), add);
    const float share = Softmax<Shape>::share_of_values(part, state_);
    HRX_UNROLL
    for (float& x : values_.value) x = across_lanes<kQuarter>(mean(x, share), add);
  }

  // Each four lanes get the block's four runs.
  HRX_DEVICE Run gather_run() const {
    Run run;
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) {
      run.value[i] = __shfl_sync(kAllLanes, values_.value[i % kLaneChannels],
                                 (lane_index() % 4 * kChunkSize + i) / kLaneChannels);
    }
    return run;
  }

  const int row_, first_channel_;
  SoftmaxState state_;
  Channels values_;
};

}  // namespace hrx::attention::hopper
