// How soon a unit is likely to be needed, for choosing what to displace when no hint says.
#pragma once

#include <algorithm>

#include "prefetch/model/use.h"

namespace forefetch {

class Outlook {
 public:
  explicit Outlook(Tick created = 0) : last_use_(created) {}

  // Without a prediction, the unit is expected back after about its longest recent wait. In a loop
  // over more than fits, that displaces what was just used instead of what comes next.
  void Used(Tick now, Tick predicted) {
    if (used_) wait_ = std::max(now - last_use_, wait_ - (wait_ / 8));
    used_ = true;
    last_use_ = now;
    due_ = predicted != kNever ? predicted : now + wait_;
  }

  void Expect(Tick due) { due_ = due; }

  // The longer a unit is overdue, the longer it is likely to stay so.
  Tick Distance(Tick now) const {
    return due_ >= now ? due_ - now : now - std::max(due_, last_use_);
  }

  Tick last_use() const { return last_use_; }
  Tick due() const { return due_; }

 private:
  Tick last_use_;
  Tick wait_ = 0;
  Tick due_ = -1;
  bool used_ = false;
};

}  // namespace forefetch
