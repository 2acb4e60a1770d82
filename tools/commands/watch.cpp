#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/log.h"
#include "base/units.h"
#include "tools/common/command.h"
#include "tools/common/files.h"
#include "tools/common/names.h"
#include "tools/watch/live_reader.h"
#include "tools/watch/nvml.h"

namespace forefetch {
namespace {

using tracer::LiveStats;
using Clock = std::chrono::steady_clock;
using Value = std::optional<std::uint64_t>;  // Empty where it is not measured.

struct Column {
  const char* key;
  const char* heading;
  std::string (*format)(std::uint64_t);
};

constexpr std::array<Column, 9> kColumns{{
    {"gpu_percent", "GPU use", [](std::uint64_t percent) { return absl::StrCat(percent, "%"); }},
    {"bytes_on_card", "on card", FormatBytes},
    {"bytes_off_card", "off card", FormatBytes},
    {"bytes_to_gpu", "to GPU", FormatBytes},
    {"bytes_to_host", "to host", FormatBytes},
    {"gpu_faults", "faults", FormatCount},
    {"misses", "misses", FormatCount},
    {"launches", "launches", FormatCount},
    {"bytes_discarded", "discarded", FormatBytes},
}};
using Row = std::array<Value, kColumns.size()>;

// The mean over the cards that the process uses.
Value GpuUse(const LiveStats& stats) {
  std::uint64_t sum = 0;
  std::uint64_t cards = 0;
  for (const LiveStats::Name& uuid : stats.active_devices) {
    if (uuid.front() == '\0') break;
    const std::optional<unsigned> percent = GpuUtilization(uuid.data());
    sum += percent.value_or(0);
    cards += percent ? 1 : 0;
  }
  return cards == 0 ? Value() : sum / cards;
}

Row Measure(const LiveStats& before, const LiveStats& now) {
  const auto since = [&](std::uint64_t LiveStats::* count) {
    return now.*count - std::min(now.*count, before.*count);
  };
  const std::string_view engine = now.engine.data();
  const auto from_engine = [engine](std::uint64_t value) {
    return engine == "managed" || engine == "pinned" ? Value(value) : Value();
  };
  return {GpuUse(now),
          from_engine(now.device_bytes),
          from_engine(now.allocated_bytes - std::min(now.allocated_bytes, now.device_bytes)),
          from_engine(since(&LiveStats::bytes_to_gpu)),
          from_engine(since(&LiveStats::bytes_to_host)),
          now.faults_recorded != 0 ? Value(since(&LiveStats::gpu_faults)) : Value(),
          from_engine(since(&LiveStats::misses)),
          since(&LiveStats::launches),
          from_engine(since(&LiveStats::bytes_discarded))};
}

template <typename Number>
Argument::Parser Between(Number& target, Number low, Number high, const char* what) {
  return [&target, low, high, what](const std::string& text) {
    double value = 0;
    if (!absl::SimpleAtod(text, &value) || !(value >= low && value <= high) ||
        static_cast<Number>(value) != value) {
      return absl::InvalidArgumentError(absl::StrCat("'", text, "' is not ", what));
    }
    target = static_cast<Number>(value);
    return absl::OkStatus();
  };
}

class WatchCommand final : public Command {
 public:
  Usage Describe() override {
    constexpr int kLargest = 1 << 30;
    return {.name = "watch",
            .summary = "Print a row a second for a process that runs under forefetch",
            .footer =
                "Traffic, faults, misses, launches and discards are since the previous row.\n"
                "Example: forefetch run -- python train.py & forefetch watch $!",
            .arguments = {{"PID", "", "One of your own processes.",
                           Between(pid_, 1, kLargest, "a process id"), true},
                          {"--csv", "", "Print CSV, with bytes in full.", &csv_},
                          {"--interval", "SECONDS", "Time between rows; 1 by default.",
                           Between(interval_, 0.1, 3600.0, "a time from 0.1 to 3600 seconds")},
                          {"--count", "N", "Stop after N rows, and not only when the process ends.",
                           Between(count_, 1, kLargest, "a number of rows")}}};
  }

  absl::StatusOr<int> Run() override {
    const absl::StatusOr<LiveStats> first = FirstReading();
    if (!first.ok()) return first.status();
    LiveStats before = *first;
    std::string headings = Cell("time_s", true);
    for (const Column& column : kColumns) headings += Cell(csv_ ? column.key : column.heading);
    if (absl::Status status = WriteOutput("-", headings + "\n"); !status.ok()) return status;

    const Clock::time_point start = Clock::now();
    Clock::time_point next = start;
    for (int printed = 0; count_ == 0 || printed < count_; ++printed) {
      next = std::max(next + std::chrono::duration_cast<Clock::duration>(
                                 std::chrono::duration<double>(interval_)),
                      Clock::now());
      std::this_thread::sleep_until(next);
      const absl::StatusOr<LiveStats> now = ReadLiveStats(pid_);
      if (!now.ok() && !absl::IsUnavailable(now.status())) {
        if (!absl::IsNotFound(now.status())) return now.status();
        Inform("process %d has ended", pid_);
        break;
      }
      const std::chrono::duration<double> elapsed = Clock::now() - start;
      const std::string line = Format(elapsed.count(), now.ok() ? Measure(before, *now) : Row{});
      if (absl::Status status = WriteOutput("-", line); !status.ok()) return status;
      if (now.ok()) before = *now;
    }
    return 0;
  }

 private:
  // All zeros for a process that has the library but has not started CUDA. One that was started a
  // moment ago gets time to load it.
  absl::StatusOr<LiveStats> FirstReading() const {
    constexpr int kAttempts = 10;
    for (int attempt = 1;; ++attempt) {
      absl::StatusOr<LiveStats> stats = ReadLiveStats(pid_);
      if (!absl::IsUnavailable(stats.status())) return stats;
      if (HasLibrary(pid_)) {
        Inform("process %d has not started CUDA; if it only launches others, watch one of those",
               pid_);
        return LiveStats{};
      }
      if (attempt == kAttempts) return stats;
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }

  std::string Cell(const std::string& text, bool first = false) const {
    if (csv_) return first ? text : "," + text;
    return absl::StrFormat("%*s", first ? 6 : 11, text);
  }

  std::string Format(double seconds, const Row& row) const {
    std::string line = Cell(absl::StrFormat("%.1f", seconds), true);
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (const Value& value = row.at(i)) {
        line += Cell(csv_ ? absl::StrCat(*value) : kColumns.at(i).format(*value));
      } else {
        line += Cell(csv_ ? "" : "-");
      }
    }
    return line + "\n";
  }

  int pid_ = 0;
  int count_ = 0;
  double interval_ = 1;
  bool csv_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeWatchCommand() { return std::make_unique<WatchCommand>(); }

}  // namespace forefetch
