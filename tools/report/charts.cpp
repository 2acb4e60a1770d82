#include "tools/report/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/units.h"
#include "tools/common/names.h"

namespace forefetch {
namespace {

// In SVG units. A grid cell is kCell square.
constexpr int kCell = 2;
constexpr int kLeft = 112;
constexpr int kTop = 8;
constexpr int kBottom = 20;
constexpr int kRight = 28;
constexpr int kWidth = kCell * static_cast<int>(ChartData::kColumns);
constexpr int kSeriesHeight = 64;
constexpr int kTimeTicks = 8;
constexpr std::size_t kMaxStepLines = 100;
constexpr std::array<const char*, ChartData::kLayerCount> kLayerClass{"out", "in", "fault"};

struct Figure {
  std::string caption;
  int height;
  int ticks;
  std::function<std::string(double share)> tick_label;  // `share` is 0 at the bottom, 1 at the top.
  std::string shapes;
};

std::string Draw(const ChartData& chart, const Figure& figure) {
  std::string out =
      absl::StrFormat(R"(<figure><figcaption>%s</figcaption><svg role="img" viewBox="%d %d %d %d">)"
                      R"(<rect width="%d" height="%d"/>)",
                      figure.caption, -kLeft, -kTop, kLeft + kWidth + kRight,
                      kTop + figure.height + kBottom, kWidth, figure.height);
  for (int i = 0; i <= figure.ticks; ++i) {
    const int y = figure.height - (figure.height * i / figure.ticks);
    absl::StrAppendFormat(
        &out, R"(<line x2="%d" y1="%d" y2="%d"/><text x="-6" y="%d" text-anchor="end">%s</text>)",
        kWidth, y, y, y + 4, figure.tick_label(static_cast<double>(i) / figure.ticks));
  }
  for (int i = 0; i <= kTimeTicks; ++i) {
    absl::StrAppendFormat(&out, R"(<text x="%d" y="%d" text-anchor="middle">%s</text>)",
                          kWidth * i / kTimeTicks, figure.height + 15,
                          i == 0 ? "0" : FormatDuration(chart.duration_ns() / kTimeTicks * i));
  }
  return absl::StrCat(out, figure.shapes, "</svg></figure>\n");
}

// Each run of marked cells in a row is one rectangle.
std::string Cells(const ChartData::Grid& grid, const char* style) {
  std::string path;
  for (std::size_t row = 0; row < grid.size(); ++row) {
    for (std::size_t column = 0; column < ChartData::kColumns; ++column) {
      const std::size_t first = column;
      while (column < ChartData::kColumns && grid.at(row)[column]) ++column;
      if (column == first) continue;
      absl::StrAppendFormat(&path, "M%d %dH%dv%dH%dz", first * kCell,
                            (grid.size() - 1 - row) * kCell, column * kCell, kCell, first * kCell);
    }
  }
  return path.empty() ? "" : absl::StrFormat(R"(<path class="%s" d="%s"/>)", style, path);
}

std::string Area(const ChartData::Series& series, double top, const char* style) {
  std::string path = absl::StrCat("M0 ", kSeriesHeight);
  for (const double value : series) {
    absl::StrAppendFormat(&path, "V%.1fh%d", kSeriesHeight * (1 - (value / top)), kCell);
  }
  return absl::StrFormat(R"(<path class="area %s" d="%sV%dz"/>)", style, path, kSeriesHeight);
}

std::string AddressFigure(const ChartData& chart) {
  constexpr int kHeight = kCell * static_cast<int>(ChartData::kRows);
  std::string shapes;
  for (const auto layer : {ChartData::kToHost, ChartData::kToGpu, ChartData::kFault}) {
    shapes += Cells(chart.grid(layer), kLayerClass.at(layer));
  }
  if (shapes.empty()) {
    return "<p class=dim>No fault or move was seen, so there is no address chart.</p>\n";
  }
  const bool steps = !chart.step_columns().empty() && chart.step_columns().size() <= kMaxStepLines;
  if (steps) {
    for (const std::size_t column : chart.step_columns()) {
      absl::StrAppendFormat(&shapes, R"(<line class="mark" x1="%d" x2="%d" y2="%d"/>)",
                            column * kCell, column * kCell, kHeight);
    }
  }
  const auto address = [&chart](double share) {
    return FormatAddress(
        chart.AddressAt(Saturated(share * static_cast<double>(chart.address_bytes()))));
  };
  return Draw(chart, {absl::StrCat("Address against time<span class='key in'>to GPU</span>"
                                   "<span class='key out'>off GPU</span>"
                                   "<span class='key fault'>fault or miss</span><span>",
                                   FormatBytes(chart.address_bytes()), ", gaps left out",
                                   steps ? "; dashed lines start steps" : "", "</span>"),
                      kHeight, 4, address, shapes});
}

std::string ResidencyFigure(const ChartData& chart) {
  const ChartData::Series levels = chart.ResidentBytes();
  const auto budget = static_cast<double>(chart.budget());
  const double top = std::max({std::ranges::max(levels), budget, 1.0});
  std::string caption = absl::StrCat("Residency<span>", chart.residency_from_engine()
                                                            ? "GPU memory held by the engine"
                                                            : "net bytes migrated in");
  std::string shapes = Area(levels, top, "level");
  if (budget > 0) {
    const double y = kSeriesHeight * (1 - (budget / top));
    absl::StrAppendFormat(&shapes, R"(<line class="mark" x2="%d" y1="%.1f" y2="%.1f"/>)", kWidth, y,
                          y);
    caption += "; the dashed line is the budget";
  }
  return Draw(chart, {caption + "</span>", kSeriesHeight, 2,
                      [top](double share) { return FormatBytes(Saturated(share * top)); }, shapes});
}

std::string LinkFigure(const ChartData& chart) {
  const ChartData::Series in = chart.BytesPerSecond(ChartData::kToGpu);
  const ChartData::Series out = chart.BytesPerSecond(ChartData::kToHost);
  const double top = std::max({std::ranges::max(in), std::ranges::max(out), 1.0});
  // One direction rises from the middle, and the other hangs from it.
  const std::string shapes = absl::StrFormat(
      R"svg(<g transform="scale(1 .5)">%s</g><g transform="matrix(1 0 0 -.5 0 %d)">%s</g>)svg",
      Area(in, top, "in"), kSeriesHeight, Area(out, top, "out"));
  return Draw(chart,
              {"Link use<span class='key in'>to GPU</span><span class='key out'>to host</span>",
               kSeriesHeight, 2,
               [top](double share) {
                 return FormatBytes(Saturated(std::abs((2 * share) - 1) * top)) + "/s";
               },
               shapes});
}

}  // namespace

std::string DrawCharts(const ChartData& chart) {
  const auto missing = [](const char* what) {
    return absl::StrCat("<p class=dim>", what, " was not recorded.</p>\n");
  };
  const auto percent = [](double share) { return absl::StrCat(Saturated(share * 100), "%"); };
  return absl::StrCat(
      chart.has_residency ? AddressFigure(chart) + ResidencyFigure(chart) : missing("Paging"),
      chart.has_link ? LinkFigure(chart) : missing("Link use"),
      chart.has_kernels ? Draw(chart, {"Kernels running", kSeriesHeight, 2, percent,
                                       Area(chart.GpuBusyPercent(), 100, "busy")})
                        : missing("GPU time"));
}

}  // namespace forefetch
