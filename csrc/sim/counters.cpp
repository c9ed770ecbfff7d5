// LDS has 32 banks of 4 bytes and serves a wave in phases of 128 bytes. A phase takes as many cycles as its
// busiest bank has different words. docs/gfx11.md gives the source.
#include "sim/counters.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "sim/wave.h"

namespace hrx::sim {

bool counting = false;

namespace {

constexpr int kBanks = 32, kBankBytes = 4;

struct Request {
  int lane;
  std::uintptr_t address;
};
struct Instruction {
  int bytes;
  Access access;
  std::vector<Request> requests;
};
struct Visits {
  int turns[kLanes] = {};
  std::vector<Instruction> instructions;
};

thread_local std::map<std::tuple<const void*, int, int, Access>, Visits> sites;
std::mutex totals_mutex;
Counts totals;
std::uintptr_t watched_begin;
std::size_t watched_bytes;

int phase_of(int lane, const Instruction& instruction) {
  if (instruction.bytes == 16 && instruction.access == Access::gfx11_read) return lane % 16 / 4 ^ lane / 16;
  return lane * std::max(instruction.bytes, kBankBytes) / (kBanks * kBankBytes);
}

int bank_conflicts(const Instruction& instruction) {
  std::map<int, std::set<std::uintptr_t>> words_by_phase;
  for (const auto [lane, address] : instruction.requests) {
    for (int byte = 0; byte < instruction.bytes; byte += kBankBytes) {
      words_by_phase[phase_of(lane, instruction)].insert((address + byte) / kBankBytes);
    }
  }
  int conflicts = 0;
  for (const auto& [phase, words] : words_by_phase) {
    int cycles[kBanks] = {};
    for (std::uintptr_t word : words) ++cycles[word % kBanks];
    conflicts += *std::ranges::max_element(cycles) - 1;
  }
  return conflicts;
}

std::size_t watched_bytes_fetched(const Instruction& instruction) {
  std::set<std::uintptr_t> bytes;
  for (const Request& request : instruction.requests) {
    if (request.address - watched_begin >= watched_bytes) continue;
    for (int byte = 0; byte < instruction.bytes; ++byte) bytes.insert(request.address + byte);
  }
  return bytes.size();
}

}  // namespace

void record(const void* address, int bytes, Access access, Site site) {
  const int lane = position.thread % kLanes;
  auto& [turns, instructions] = sites[{site.function_name(), site.line(), bytes, access}];
  const int turn = turns[lane]++;
  if (turn == std::ssize(instructions)) instructions.push_back({bytes, access, {}});
  instructions[turn].requests.push_back({lane, reinterpret_cast<std::uintptr_t>(address)});
}

void tally_wave(const void* lds, std::size_t lds_bytes) {
  const std::lock_guard lock(totals_mutex);
  for (const auto& [key, site] : sites) {
    for (const Instruction& instruction : site.instructions) {
      if (instruction.requests[0].address - reinterpret_cast<std::uintptr_t>(lds) < lds_bytes) {
        ++totals.lds_accesses;
        totals.bank_conflicts += bank_conflicts(instruction);
      } else if (instruction.access != Access::write) {
        const std::size_t bytes = watched_bytes_fetched(instruction);
        totals.global_loads += bytes > 0;
        totals.global_bytes += bytes;
      }
    }
  }
  sites.clear();
}

}  // namespace hrx::sim

void hrx_sim_start_counting(const void* watched, std::size_t bytes) {
  using namespace hrx::sim;
  totals = {};
  watched_begin = reinterpret_cast<std::uintptr_t>(watched);
  watched_bytes = bytes;
  counting = true;
}

void hrx_sim_stop_counting(hrx::sim::Counts* counts) {
  hrx::sim::counting = false;
  *counts = hrx::sim::totals;
}
