#include "prefetch/policy/promotion.h"

namespace forefetch {
namespace {

// Exchanging far data for resident data: two transfers, remapping host memory, and a drain.
constexpr double kTransfersPerSwap = 3;
constexpr double kDrainNs = 200e3;

}  // namespace

Promotion::Verdict Promotion::Weigh(const FarRead& read) {
  const double transfer_ns = static_cast<double>(read.bytes) / read.link_bytes_per_ns;
  const double swap_ns = kDrainNs + (kTransfersPerSwap * transfer_ns);
  Debt& debt = debts_[read.address];
  if (debt.ns == 0) debt.since = read.now;
  if (!read.planned_far) debt.ns += read.ns;

  // One use that costs more than a swap justifies displacing anything, and so does a plan. A debt
  // run up over several uses justifies displacing only what sat idle all that while.
  const bool urgent = !read.bulky && (read.planned_near || read.ns > swap_ns);
  Verdict verdict{.takes_free_room = urgent || !read.under_plan,
                  .misjudged = read.planned_far && read.ns > kDenseShare * transfer_ns};
  if (urgent) {
    verdict.displaces_before = kNever;
  } else if (debt.ns > swap_ns) {
    verdict.displaces_before = debt.since;
  }
  if (debt.ns > swap_ns) debt.ns = 0;
  return verdict;
}

void Promotion::Forgive(std::uint64_t from, std::uint64_t to) {
  debts_.erase(debts_.lower_bound(from), debts_.lower_bound(to));
}

}  // namespace forefetch
