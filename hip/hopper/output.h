// Hands a wave's results to the epilogue straight from its registers; shared memory is busy with the next
// item.
#pragma once

#include "attention/epilogue.h"
#include "hopper/shared.h"
#include "hopper/softmax.h"

namespace hrx::attention::hopper {

// One of this lane's two channels in the `run`th eight.
HRX_DEVICE float lane_value(const Accumulator* values, int slot, int run, int second) {
  return values[run / 2].value[run % 2 * 4 + slot * 2 + second];
}

template <class Shape>
class Output {
  using Element = typename Shape::Element;
  static constexpr int kBlocks = Shape::kSquadChannels / kBlockChannels;

 public:
  // Does not yet look at the softmax's values, which a product may still be adding to.
  HRX_DEVICE Output(const AttentionParams& p, const Work& work, Softmax<Shape>& softmax)
      : p_(p), work_(work), values_(softmax.values[0]) {
    // Each step takes both rows, so that their waits overlap.
    const auto each_slot = [](const auto& step) HRX_INLINE_LAMBDA { step(0), step(1); };
    each_slot([&](int slot) HRX_INLINE_LAMBDA {
      const int row = Shape::row_of(lane_index(), slot);
      rows_[slot] = work.row(p, row);
      stores_[slot] = row < work.rows;
    });
    float sinks[kRowSlots] = {-kInfinity, -kInfinity};
    if (p.sinks.data) {
      with_float_reader(p.sinks.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
        each_slot([&](int slot) HRX_INLINE_LAMBDA {
          sinks[slot] = read(locate(p.sinks, static_cast<u32>(rows_[slot].head)));
        });
      });
    }
    SoftmaxState states[kRowSlots];
    each_slot([&](int slot) HRX_INLINE_LAMBDA { states[slot] = softmax.state(slot); });
    const bool split = !Shape::kPrefill && work.split >= 0;
    each_slot([&](int slot) HRX_INLINE_LAMBDA {
      factors_[slot] = softmax.share_of_values(states[slot], states[slot]) *
                       (split ? 1 : finish_row(states[slot], SoftmaxState::of_logit(sinks[slot]), nullptr));
    });
    if (split || HRX_RARELY(p.lse.data)) {
      const bool records = lane_index() % 4 == 0 && Shape::first_channel() == 0;
      each_slot([&](int slot) HRX_INLINE_LAMBDA {
        emit_state<!Shape::kPrefill>(p, work, rows_[slot], states[slot], records && stores_[slot]);
      });
    }
    __syncwarp();
  }

  // Uses up the softmax's values.
  HRX_DEVICE void write() {
    if (!wave_any(stores_[0])) return;
    if (!Shape::kPrefill && work_.split >= 0) return store_split();
    if (HRX_RARELY(!p_.plain_out || !store_plain())) store_any();
  }

 private:
  HRX_DEVICE float value(int slot, int run, int second) const {
    return lane_value(values_, slot, run, second);
  }

  HRX_DEVICE void store_split() const {
    struct alignas(8) Pair {
      float first, second;
    };
    const int channels = p_.out.extent[kChannel] - Shape::first_channel();
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      if (!stores_[slot]) continue;
      char* means = locate_split(p_, p_.split_means, work_.sequence, rows_[slot], work_.token_stride_slots,
                                 work_.split) +
                    (Shape::first_channel() + accumulator_column(lane_index(), 0)) * sizeof(float);
      HRX_UNROLL
      for (int run = 0; run < Shape::kSquadChannels / kChunkSize; ++run) {
        const Pair pair = {mean(value(slot, run, 0), factors_[slot]),
                           mean(value(slot, run, 1), factors_[slot])};
        if (run * kChunkSize < channels) at<Pair>(means + run * sizeof(Run)) = pair;
      }
    }
  }

  // store_result's bits for finite results in a packed array of the kernel's type. Returns false otherwise.
  HRX_DEVICE bool store_plain() const {
    const int channel = Shape::first_channel() + lane_index() % 4 * kChunkSize;
    u32 not_finite = 0;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      char* row = work_.sequence.locate_row(p_.out, rows_[slot]) + channel * 2;
      const int channels = stores_[slot] ? p_.out.extent[kChannel] - channel : 0;
      HRX_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        Chunk chunk;
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) {
          chunk.word[i] =
              pack_pair<Element>(fused(value(slot, 4 * block + i, 0) * factors_[slot], p_.v_scale, 0),
                                 fused(value(slot, 4 * block + i, 1) * factors_[slot], p_.v_scale, 0));
          not_finite = note_unless_finite<Element>(not_finite, chunk.word[i]);
        }
        transpose_in_quads(chunk.word);
        if (block * kBlockChannels < channels) at<Chunk>(row + block * kBlockChannels * 2) = chunk;
      }
    }
    return !wave_any(not_finite != 0);
  }

  // A rolled loop keeps one copy of the epilogue; shifting avoids a run-time index into registers.
  HRX_DEVICE void store_any() {
    HRX_NO_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int channel = Shape::first_channel() + block * kBlockChannels + lane_index() % 4 * kChunkSize;
      HRX_NO_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        Run run;
        HRX_UNROLL
        for (int second = 0; second < 2; ++second) {
          u32 words[4];
          HRX_UNROLL
          for (int i = 0; i < 4; ++i) {
            words[i] = bit_cast<u32>(slot ? mean(value(1, i, second), factors_[1])
                                          : mean(value(0, i, second), factors_[0]));
          }
          transpose_in_quads(words);
          HRX_UNROLL
          for (int i = 0; i < 4; ++i) run.value[2 * i + second] = bit_cast<float>(words[i]);
        }
        const bool stores = (slot ? stores_[1] : stores_[0]) && channel < p_.out.extent[kChannel];
        const QueryRow row = {slot ? rows_[1].token : rows_[0].token, slot ? rows_[1].head : rows_[0].head};
        store_result(p_, work_.sequence, row, channel, run, stores);
      }
      HRX_UNROLL
      for (int tile = 2; tile < Shape::kChannelTiles; ++tile) values_[tile - 2] = values_[tile];
    }
  }

  const AttentionParams& p_;
  const Work& work_;
  Accumulator (&values_)[Shape::kChannelTiles];
  QueryRow rows_[kRowSlots];
  bool stores_[kRowSlots];
  float factors_[kRowSlots];
};

}  // namespace hrx::attention::hopper
