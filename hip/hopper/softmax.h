// The online softmax's steps in another order: the values are rescaled apart from the weighing, since a
// product may be adding to them meanwhile, and all that is rare lies behind one vote.
#pragma once

#include "attention/flash_softmax.h"

namespace hrx::attention::hopper {

// A row with no visible key comes out as +0, even beside rows that see NaN.
HRX_DEVICE float mean(float value, float factor) { return factor == 0 ? 0 : value * factor; }

// What a shape tells the softmax, besides its tiles.
struct SoftmaxShape {
  static constexpr int kRowTiles = 1;  // for each wave
};

template <class Shape>
struct Softmax : OnlineSoftmax<Shape> {
  using OnlineSoftmax<Shape>::OnlineSoftmax;

  struct Decay {
    bool due;
    RowVector<1> factors;
  };

  // The result goes to rescale() before these weights' product.
  HRX_DEVICE Decay weigh(typename Shape::Scores& scores) {
    RowVector<1> largest;
    bool rare = had_large_;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      float chains[2] = {};  // one would wait for itself
      int count = 0;
      scores.each_in_row(slot, 0, [&](float& score, int) HRX_INLINE_LAMBDA {
        chains[count % 2] = count < 2 ? score : max_number(chains[count % 2], score);
        ++count;
      });
      largest[slot] = max_number(chains[0], chains[1]);
      rare |= this->outgrows(slot, largest[slot]);
    }
    Decay decay = {wave_any(rare), {{1, 1}}};
    if (HRX_RARELY(decay.due)) {
      decay.factors = this->follow(largest);
      had_large_ = this->any_large();
      if (HRX_RARELY(wave_any(had_large_))) scores -= this->large_maxima();
    }
    this->exponentiate(scores, this->any_offsets());
    return decay;
  }

  HRX_DEVICE void rescale(const Decay& decay) {
    if (HRX_RARELY(decay.due)) this->values *= decay.factors;
  }

 private:
  bool had_large_ = true;  // the maximum of no scores is
};

}  // namespace hrx::attention::hopper
