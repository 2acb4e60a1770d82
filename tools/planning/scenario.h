// What `plan` and `simulate` share: a profile's main loop, and the machine to put it on.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "prefetch/recorded/recorded_forecast.h"
#include "tools/common/command.h"

namespace forefetch {

class Scenario {
 public:
  // FILE, --link, --engine, --packing and --device. The targets point into this object.
  std::vector<Argument> Arguments();
  // Reads the profile and finds its loop. Nothing below may be called until this succeeds.
  // Segments are cut as for the least of `budgets`, or with none as in the recorded run.
  absl::Status Load(std::span<const SizeSetting> budgets);

  const std::string& path() const { return path_; }
  const std::string& engine() const { return engine_; }
  const RecordedRun& run() const { return run_; }
  tracer::Processor ordinal() const { return ordinal_; }
  const RecordedDevice& device() const { return run_.devices.at(ordinal_); }
  const Forecaster& forecaster() const { return *forecaster_; }
  const Costs& costs() const { return costs_; }
  Forecast At(Bytes budget) const { return forecaster_->At(budget, costs_, packables_); }
  const RecordedDevice::Launch& LaunchAt(Tick tick_in_loop) const {
    return device().launches.at(forecaster_->loop().start + tick_in_loop);
  }

  // A percentage is of the recorded card. Refuses a budget that some launch does not fit in.
  absl::StatusOr<Bytes> Resolve(SizeSetting budget) const;
  // Two lines that say what is being planned, and for what.
  std::string Heading() const;

 private:
  absl::Status ChooseDevice();

  std::string path_;
  std::string engine_;
  double link_bytes_per_ns_ = 0;
  tracer::Processor ordinal_ = -1;
  RecordedRun run_;
  Costs costs_;
  std::optional<double> packed_share_;  // Instead of the samples'. 1 for no packing.
  Packables packables_;
  std::optional<Forecaster> forecaster_;
};

}  // namespace forefetch
