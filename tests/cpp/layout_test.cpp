// Built for gfx11 and for gfx12: the simulated WMMA has AMD's register layout, and the arch file's tiles,
// operands and accumulators make a matrix product of it.
#include <functional>
#include <random>

#include "arch/two_way_tile.h"
#include "check.h"

using namespace hrx;

constexpr bool kGfx12 = kOperandWords == 4;
using Matrix = float[16][16];
using Tile = TwoWayTile<Float16, 16, 16>;
using Body = std::function<void(Tile*)>;

void run_wave(const Body& body) {
  const sim::Kernel kernel = {[](const void* params, void* shared) {
                                (*static_cast<const Body*>(params))(static_cast<Tile*>(shared));
                              },
                              kWaveSize, 2 * sizeof(Tile), sizeof(Body)};
  CHECK(!hrx_sim_launch(&kernel, 1, &body, true));
}

// Small whole numbers, so that a sum rounds to its exact value.
void fill(Matrix& matrix) {
  static std::mt19937 random(1);
  for (auto& row : matrix) {
    for (float& x : row) x = static_cast<int>(random() % 9) - 4;
  }
}

float dot(const Matrix& a, int i, const Matrix& b, int j) {
  float sum = 0;
  for (int k = 0; k < 16; ++k) sum += a[i][k] * b[j][k];
  return sum;
}

bool near(float actual, float expected) { return actual - expected < 0.01f && expected - actual < 0.01f; }

// As AMD's matrix instruction calculator gives them for v_wmma_f32_16x16x16_f16 in wave32.
int documented_k(int lane, int word) {
  return kGfx12 ? 8 * (word / 2) + 4 * (lane / 16) + 2 * (word % 2) : 2 * word;
}
int documented_row(int lane, int word) { return kGfx12 ? 8 * (lane / 16) + word : 2 * word + lane / 16; }

void check_registers() {
  Matrix a, b_transposed, c;
  fill(a), fill(b_transposed), fill(c);
  run_wave([&](Tile*) {
    const int lane = lane_index(), own = lane % 16;
    u32 a_words[kOperandWords], b_words[kOperandWords];
    for (int word = 0; word < kOperandWords; ++word) {
      const int k = documented_k(lane, word);
      a_words[word] = pack_pair<Float16>(a[own][k], a[own][k + 1]);
      b_words[word] = pack_pair<Float16>(b_transposed[own][k], b_transposed[own][k + 1]);
    }
    float sums[8];
    for (int word = 0; word < 8; ++word) sums[word] = c[documented_row(lane, word)][own];
    wmma<DType::float16>(a_words, b_words, sums);
    for (int word = 0; word < 8; ++word) {
      const int row = documented_row(lane, word);
      CHECK(near(sums[word], c[row][own] + dot(a, row, b_transposed, own)));
    }
  });
}

// (A * B^T) * B, as attention chains its two products.
void check_tiles() {
  Matrix matrices[2];
  auto& [a, b] = matrices;
  fill(a), fill(b);
  run_wave([&](Tile* tiles) {
    const int lane = lane_index(), which = lane / 16, first_row = lane % 8 * 2, index = lane / 8 % 2;
    Chunk rows[2];
    for (int i = 0; i < 8; ++i) {
      const float* pair = &matrices[which][first_row + i / 4][index * kChunkSize + i % 4 * 2];
      rows[i / 4].word[i % 4] = pack_pair<Float16>(pair[0], pair[1]);
    }
    tiles[which].store_by_row(first_row, index, rows);
    tiles[which].store_by_column(first_row, index, rows);
    barrier();

    Accumulator first = {}, second = {};
    multiply_add(first, tiles[0].by_row.left_operand(0, 0), tiles[1].by_row.right_operand(0, 0));
    multiply_add(second, to_left_operand<Float16>(first), tiles[1].by_column.right_operand(0, 0));
    for (int e = 0; e < Accumulator::kElements; ++e) {
      const int row = accumulator_row(lane, row_slot(e)), column = accumulator_column(lane, e);
      float expected = 0;
      for (int k = 0; k < 16; ++k) expected += dot(matrices[0], row, matrices[1], k) * matrices[1][k][column];
      CHECK(near(first.value[e], dot(matrices[0], row, matrices[1], column)));
      CHECK(near(second.value[e], expected));
    }
  });
}

int main() {
  check_registers();
  check_tiles();
}
