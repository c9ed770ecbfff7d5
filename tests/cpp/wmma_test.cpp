// Built for gfx11 and for gfx12: the simulated WMMA's rounding, and what the arch file does about it.
#include <cmath>
#include <random>

#include "arch/arch.h"
#include "check.h"

using namespace hrx;

constexpr bool kGfx12 = kOperandWords == 4;

template <class Left, class Right>
constexpr bool kMultiplies =
    requires(Accumulator c, Operand<Left> a, Operand<Right> b) { multiply_add(c, a, b); };
static_assert(kMultiplies<Float16, Float16> && kMultiplies<BFloat16, BFloat16> &&
              !kMultiplies<Float16, BFloat16>);

struct Product {
  float a[16][16], b[16][16], c[16][16];
  bool hiding;
};

Operand<Float16> operand_of(const float (&matrix)[16][16]) {
  const float* row = matrix[accumulator_row(lane_index(), 0)];
  if (kGfx12) row += 8 * half_wave(lane_index());
  Operand<Float16> operand;
  for (int i = 0; i < kOperandWords; ++i) operand.word[i] = pack_pair<Float16>(row[2 * i], row[2 * i + 1]);
  return operand;
}

// c += a * b^T, through the lane layouts that ship.
void multiply_in_wave(const void* params, void*) {
  Product& p = **static_cast<Product* const*>(params);
  float* row = p.c[accumulator_row(lane_index(), 0)];
  Accumulator c;
  for (int e = 0; e < 8; ++e) c.value[e] = row[accumulator_column(lane_index(), e)];
  const auto a = operand_of(p.a), b = operand_of(p.b);
  p.hiding ? multiply_add<true>(c, a, b) : multiply_add(c, a, b);
  for (int e = 0; e < 8; ++e) row[accumulator_column(lane_index(), e)] = c.value[e];
}

Product multiplied(Product product) {
  const sim::Kernel kernel = {multiply_in_wave, kWaveSize, 0, sizeof(Product*)};
  Product* pointer = &product;
  CHECK(!hrx_sim_launch(&kernel, 1, &pointer, true));
  return product;
}

void check_float16_conversions() {
  for (u16 bits = 0; bits < 0x7c00; ++bits) {
    const float value = float16_to_float(bits), next = bits == 0x7bff ? 65536 : float16_to_float(bits + 1);
    CHECK(value == std::ldexp(bits < 1024 ? bits : 1024 + bits % 1024, greater(bits / 1024, 1) - 25));
    CHECK(float_to_float16(-value) == (bits | 0x8000));
    CHECK(float_to_float16((value + next) / 2) == bits + bits % 2);
    CHECK(float_to_float16(std::nextafter((value + next) / 2, kInfinity)) == bits + 1);
  }
}

void check_a_negative_zero_takes_a_unit() {
  // 1 - 1 cancels to nothing, so the unit of 2^-24 that each opposing term loses is all that remains.
  Product product = {};
  product.c[0][0] = 1;
  product.a[0][14] = 1;
  product.b[0][14] = -1;
  CHECK(multiplied(product).c[0][0] == -0x1p-24f);
  product.b[0][15] = -5;
  CHECK(multiplied(product).c[0][0] == -0x1p-23f);
}

// The sum of `c` and the products `a[i] * b[i]`, which the unit takes in its first step.
float first_step(float c, std::initializer_list<std::pair<float, float>> products) {
  Product product = {};
  product.c[0][0] = c;
  int k = 0;
  for (const auto& [a, b] : products) product.a[0][k] = a, product.b[0][k++] = b;
  return multiplied(product).c[0][0];
}

void check_gfx12_rounding() {
  CHECK(first_step(1, {{1, -1}, {0, -5}}) == 0);
  // Four products are one step: two at a time, each half of an ulp would round away.
  CHECK(first_step(1, {{0x1p-12f, 0x1p-12f}, {0, 0}, {0x1p-12f, 0x1p-12f}}) == 1 + 0x1p-23f);
  // Within a pair, a product is rounded down to 2^-24 of the other's binade.
  CHECK(first_step(-1, {{1, 1}, {0x1p-13f, 0x1p-13f}}) == 0);
  CHECK(first_step(-1, {{1, 1}, {0x1p-13f, -0x1p-13f}}) == -0x1p-24f);
  // A pair is summed before it meets the coarser unit of the other.
  CHECK(first_step(-1, {{1, 1}, {0, 0}, {0x1p-12f, 0x1p-13f}, {0x1p-12f, 0x1p-13f}}) == 0x1p-24f);
  CHECK(first_step(-0x1p-30f, {{1, 1}, {1, -1}}) == 0);
  CHECK(first_step(0x1p-140f, {}) == 0x1p-140f);
}

// Returns how many sums change when the entries of b that meet zeros in a are rewritten.
int sums_moved_by_hidden_entries(bool hiding) {
  std::mt19937 random(1);
  const auto value = [&] { return static_cast<int>(random() % 2001 - 1000) / 512.f; };
  int moved = 0;
  for (int trial = 0; trial < 20; ++trial) {
    Product product = {{}, {}, {}, hiding};
    for (int i = 0; i < 256; ++i) {
      product.a[i / 16][i % 16] = i % 16 < 9 ? std::abs(value()) : 0;
      product.b[i / 16][i % 16] = value();
    }
    const Product before = multiplied(product);
    for (int i = 0; i < 256; ++i) {
      double exact = 0;
      for (int k = 0; k < 16; ++k) exact += double{product.a[i / 16][k]} * product.b[i % 16][k];
      CHECK(std::abs(before.c[i / 16][i % 16] - exact) < 1e-5);
    }
    for (int i = 0; i < 256; ++i)
      product.b[i / 16][i % 16] = i % 16 < 9 ? product.b[i / 16][i % 16] : value();
    const Product after = multiplied(product);
    for (int i = 0; i < 256; ++i) moved += before.c[i / 16][i % 16] != after.c[i / 16][i % 16];
  }
  return moved;
}

int main() {
  check_float16_conversions();
  kGfx12 ? check_gfx12_rounding() : check_a_negative_zero_takes_a_unit();
  CHECK((sums_moved_by_hidden_entries(false) > 0) == kZeroProductsMoveSums);
  CHECK(sums_moved_by_hidden_entries(true) == 0);
}
