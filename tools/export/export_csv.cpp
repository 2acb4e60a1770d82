// Events as CSV, quoted as RFC 4180 says.

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tools/common/files.h"
#include "tools/common/names.h"
#include "tools/export/export_rows.h"

namespace forefetch {
namespace {

constexpr std::string_view kHeadings =
    "kind,time_ns,duration_ns,device,address,allocation,offset,bytes,count,launch,kernel,access,"
    "cause,source,destination,stream,label,detail";

void AppendText(std::string& line, std::string_view text) {
  line += ',';
  // A spreadsheet would run text that starts like a formula.
  const char* guard = text.find_first_of("=+-@\t\r") == 0 ? "'" : "";
  if (text.find_first_of(",\"\r\n") == std::string_view::npos) {
    absl::StrAppend(&line, guard, text);
  } else {
    absl::StrAppend(&line, "\"", guard, absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
  }
}

void AppendNumber(std::string& line, std::optional<std::uint64_t> number) {
  line += ',';
  if (number) absl::StrAppend(&line, *number);
}

void AppendProcessor(std::string& line, std::optional<tracer::Processor> processor) {
  line += ',';
  if (processor) line += ProcessorName(*processor);
}

std::optional<std::uint64_t> If(bool known, std::uint64_t value) {
  return known ? std::optional(value) : std::nullopt;
}

}  // namespace

absl::Status ExportCsv(const ProfileIndex& index, std::FILE* file) {
  Put(file, absl::StrCat(kHeadings, index.has_tensors() ? ",tensor\n" : "\n"));
  std::string line;
  return ForEachRow(index, [&](const EventRow& row) {
    const bool placed = row.place.allocation != tracer::kNoAllocation;
    line.clear();
    absl::StrAppend(&line, row.kind, ",", row.time_ns);
    AppendNumber(line, row.duration_ns);
    AppendProcessor(line, row.device);
    absl::StrAppend(&line, ",", row.address ? FormatAddress(*row.address) : "");
    AppendNumber(line, If(placed, row.place.allocation));
    AppendNumber(line, If(placed, row.place.offset));
    AppendNumber(line, row.bytes);
    AppendNumber(line, row.count);
    AppendNumber(line, If(row.launch != tracer::kNoLaunch, row.launch));
    AppendText(line, row.kernel);
    absl::StrAppend(&line, ",", row.access, ",", row.cause);
    AppendProcessor(line, row.source);
    AppendProcessor(line, row.destination);
    AppendNumber(line, row.lane);
    AppendText(line, row.label);
    AppendText(line, row.detail);
    if (index.has_tensors()) AppendNumber(line, row.tensor);
    Put(file, line += '\n');
  });
}

}  // namespace forefetch
