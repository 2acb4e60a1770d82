#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <limits>
#include <random>

#include "tools/common/names.h"
#include "tools/export/export_rows.h"
#include "tools/report/report_tables.h"
#include "tracer/format/profile_format.h"
#include "tracer/format/profile_writer.h"

namespace forefetch {
namespace {

TEST(NamesTest, KernelNamesAreReadable) {
  EXPECT_EQ(ReadableKernelName("_ZN2at6native12_GLOBAL__N_14fillIN3c104HalfEEEvPT_PFviE"),
            "fill<Half>");
  EXPECT_EQ(ReadableKernelName("nvjet_tst_128x8"), "nvjet_tst_128x8");
  EXPECT_EQ(ReadableKernelName("_Znot_mangled"), "_Znot_mangled");
}

TEST(NamesTest, DemanglingLeavesThisProcessesSignalsAlone) {
  EXPECT_EQ(ReadableKernelName("_Z3addPf"), "add");
  EXPECT_EQ(std::signal(SIGVTALRM, SIG_DFL), SIG_DFL);
}

TEST(NamesTest, TextIsValidAndInert) {
  EXPECT_EQ(CleanText("a\xff\xc0\x80\xed\xa0\x80z", 99), "a??????z");
  EXPECT_EQ(CleanText("ééééé", 8), "éé...");
  EXPECT_EQ(Printable("\033[2J\xc2\x9b\né"), "?[2J??é");
}

TEST(NamesTest, AnyFigureCanBeShown) {
  EXPECT_EQ(Saturated(12.5), 12);
  EXPECT_EQ(Saturated(1e300), Saturated(1e19));
  EXPECT_EQ(Saturated(-1), 0);
  EXPECT_EQ(Saturated(std::numeric_limits<double>::quiet_NaN()), 0);
}

// Well-formed events whose fields are anything: extreme times, unknown ids, wrapping ranges.
void WriteNonsense(const std::string& path, std::mt19937_64& random) {
  const auto writer =
      tracer::ProfileWriter::Create(path, {.engine = random() % 2 == 0 ? "managed" : "pinned",
                                           .start_ns = random() >> (random() % 64)});
  tracer::EventDecoder decoder;
  for (int kept = 0; kept < 300;) {
    std::string body;
    for (int field = 0; field < 16; ++field) {
      if (random() % 3 != 0) {
        body += static_cast<char>(random() % 4);
      } else {  // A lone number is how an end mark is encoded.
        body +=
            tracer::EncodeEnd(random() % 4 == 0 ? ~(random() % 3) : random() >> (random() % 64));
      }
    }
    const std::string framed = tracer::EncodeEnd(random() % std::variant_size_v<tracer::Event>) +
                               tracer::EncodeEnd(body.size()) + body;
    std::string_view bytes = framed;
    tracer::Event event;
    if (decoder.Next(bytes, event) != tracer::EventDecoder::Result::kEvent) continue;
    if (!std::holds_alternative<tracer::Loss>(event)) (*writer)->Add(event);
    ++kept;
  }
  ASSERT_TRUE((*writer)->Finish().ok());
}

TEST(ProfileToolsTest, EveryOutputSurvivesNonsense) {
  const std::string path = ::testing::TempDir() + "forefetch-nonsense-" + std::to_string(getpid());
  std::mt19937_64 random(4);  // NOLINT(cert-*): seeded, to be repeatable.
  for (int round = 0; round < 100; ++round) {
    WriteNonsense(path, random);
    Analysis analysis;
    ASSERT_TRUE(analysis.Add(path).ok());
    const Report report = MakeReport(analysis);
    EXPECT_TRUE(RenderHtml(analysis, report, 10).ends_with("</html>\n"));
    EXPECT_TRUE(RenderJson(analysis, report).ends_with("}\n"));
    EXPECT_NE(RenderText(report, 10).find("Kernels"), std::string::npos);

    const absl::StatusOr<ProfileIndex> index = ProfileIndex::Build(path);
    std::FILE* sink = std::fopen("/dev/null", "we");
    ASSERT_NE(sink, nullptr);
    EXPECT_TRUE(ExportCsv(*index, sink).ok());
    EXPECT_TRUE(ExportPerfetto(*index, sink).ok());
    std::fclose(sink);
  }
  unlink(path.c_str());
}

}  // namespace
}  // namespace forefetch
