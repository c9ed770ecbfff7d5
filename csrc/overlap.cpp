// A byte is shared if its distance from the bottom of one view and its distance from the top of the other
// add up to the distance between those two ends. That asks whether a sum of strides, each taken a bounded
// number of times, can hit a target.
#include "overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace hrx {
namespace {

struct Term {
  std::int64_t step_bytes, most_steps;
};

struct Span {
  std::int64_t first_byte, last_byte;
};

Span span_of(const View& view) {
  const auto address = reinterpret_cast<std::int64_t>(view.data);
  Span span = {address, address + view.element_bytes - 1};
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.stride_bytes[axis];
    (reach < 0 ? span.first_byte : span.last_byte) += reach;
  }
  return span;
}

// Largest step first. A step that a smaller one can make up without gaps is folded into it.
std::vector<Term> terms_of(const View& a, const View& b) {
  std::vector<Term> terms = {{1, a.element_bytes + b.element_bytes - 2}};
  for (const View* view : {&a, &b}) {
    for (int axis = 0; axis < view->rank; ++axis) {
      if (view->shape[axis] > 1 && view->stride_bytes[axis] != 0) {
        terms.push_back({std::abs(view->stride_bytes[axis]), view->shape[axis] - 1});
      }
    }
  }
  std::ranges::sort(terms, {}, &Term::step_bytes);
  std::vector<Term> folded;
  for (const Term& term : terms) {
    const auto host = std::ranges::find_if(folded, [&](const Term& small) {
      return term.step_bytes % small.step_bytes == 0 &&
             term.step_bytes / small.step_bytes <= small.most_steps + 1;
    });
    if (host == folded.end()) {
      folded.push_back(term);
    } else {
      host->most_steps += term.step_bytes / host->step_bytes * term.most_steps;
    }
  }
  std::ranges::reverse(folded);
  return folded;
}

class Search {
 public:
  explicit Search(std::vector<Term> terms) : terms_(std::move(terms)), reach_from_(terms_.size() + 1) {
    for (int i = std::ssize(terms_) - 1; i >= 0; --i) {
      reach_from_[i] = reach_from_[i + 1] + terms_[i].step_bytes * terms_[i].most_steps;
    }
  }

  Overlap hit(std::int64_t target, int first = 0) {
    if (first == std::ssize(terms_)) return target == 0 ? Overlap::some : Overlap::none;
    if (--budget_ < 0) return Overlap::undecided;
    // What the large steps cannot change, modulo their common divisor, is left to the small ones.
    std::int64_t divisor = 0;
    for (int i = first; i < std::ssize(terms_); ++i) {
      divisor = std::gcd(divisor, terms_[i].step_bytes);
      if (target % divisor > reach_from_[i + 1]) return Overlap::none;
    }
    const auto [step, most] = terms_[first];
    for (std::int64_t count = std::min(most, target / step);
         count >= 0 && target - count * step <= reach_from_[first + 1]; --count) {
      if (const Overlap found = hit(target - count * step, first + 1); found != Overlap::none) return found;
    }
    return Overlap::none;
  }

 private:
  std::vector<Term> terms_;
  std::vector<std::int64_t> reach_from_;
  int budget_ = 1 << 20;  // a few tens of milliseconds
};

}  // namespace

bool View::empty() const { return std::find(shape, shape + rank, 0) != shape + rank; }

bool View::same_as(const View& other) const {
  if (data != other.data || rank != other.rank || element_bytes != other.element_bytes) return false;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] != other.shape[axis]) return false;
    if (shape[axis] > 1 && stride_bytes[axis] != other.stride_bytes[axis]) return false;
  }
  return true;
}

Overlap find_overlap(const View& a, const View& b) {
  if (a.empty() || b.empty()) return Overlap::none;
  const Span first = span_of(a), second = span_of(b);
  if (first.last_byte < second.first_byte || second.last_byte < first.first_byte) return Overlap::none;
  return Search(terms_of(a, b)).hit(second.last_byte - first.first_byte);
}

// Two elements first differ on some axis; moving both along it, one of them has index 0 there.
Overlap find_self_overlap(const View& view) {
  if (view.empty()) return Overlap::none;
  View head = view;
  for (int axis = 0; axis < view.rank; ++axis) {
    View tail = head;
    head.shape[axis] = 1;
    tail.shape[axis] -= 1;
    tail.data += view.stride_bytes[axis];
    if (const Overlap found = find_overlap(head, tail); found != Overlap::none) return found;
  }
  return Overlap::none;
}

}  // namespace hrx
