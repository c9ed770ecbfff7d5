// What the property test against NumPy cannot reach: views larger than memory, and the work limit.
#include "overlap.h"

#include "check.h"

using hrx::find_overlap, hrx::Overlap, hrx::View;

char* address(std::int64_t offset) { return reinterpret_cast<char*>((std::int64_t{1} << 44) + offset); }

int main() {
  // Every 4th and every 6th of 2^28 rows: they meet only if they start on rows of equal parity.
  constexpr std::int64_t kRow = 256;
  const View fourths = {address(0), 2, 2, {1 << 26, 128}, {4 * kRow, 2}};
  CHECK(find_overlap(fourths, {address(kRow), 2, 2, {1 << 25, 128}, {6 * kRow, 2}}) == Overlap::none);
  CHECK(find_overlap(fourths, {address(2 * kRow), 2, 2, {1 << 25, 128}, {6 * kRow, 2}}) == Overlap::some);
  CHECK(hrx::find_self_overlap(fourths) == Overlap::none);
  CHECK(hrx::find_self_overlap({address(0), 2, 2, {1 << 26, 129}, {kRow, 2}}) == Overlap::some);

  // Large strides that differ slightly, and a target between two of their clusters.
  constexpr std::int64_t kBase = 1'000'000'007;
  const View tangled = {address(0),
                        6,
                        1,
                        {60, 60, 60, 60, 60, 60},
                        {kBase, kBase + 11, kBase + 103, kBase + 1009, kBase + 5003, kBase + 10007}};
  CHECK(find_overlap(tangled, {address(150 * kBase + kBase / 2), 0, 1}) == Overlap::undecided);

  View unit_axis = {address(0), 2, 4, {1, 8}, {999, 4}};
  CHECK(unit_axis.same_as({address(0), 2, 4, {1, 8}, {32, 4}}));
  CHECK(!unit_axis.same_as({address(0), 2, 4, {1, 8}, {32, 8}}));
}
