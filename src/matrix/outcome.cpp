#include "matrix/outcome.h"

#include <utf8proc.h>

#include <algorithm>
#include <sstream>

#include "base/error.h"

namespace dstrain::matrix {
namespace {

using Verdict = Outcome::Verdict;

constexpr std::string_view kColumns = "{:>4}  {:<8} {:>7} {:>9} {:>7} {:>8} {:>8} {:>8} {:>8} {:>7}  {}\n";

/// For an attribute or an element. What XML 1.0 cannot hold becomes U+FFFD.
std::string as_xml(std::string_view text) {
  std::string xml;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto size = std::max<utf8proc_ssize_t>(
        1, utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code));
    if (code == '<' || code == '>' || code == '&' || code == '"' || code == '\n' || code == '\t') {
      xml += fmt::format("&#{};", code);
    } else {
      xml += code < ' ' || code == 0xFFFE || code == 0xFFFF ? "\uFFFD" : text.substr(0, size);
    }
    text.remove_prefix(size);
  }
  return xml;
}

std::string verdict_as_xml(const Outcome& outcome) {
  const std::string& reason = outcome.reason;
  if (outcome.verdict == Verdict::kNotRun)
    return "      <skipped message=\"the launch ended before this row\"/>\n";
  if (outcome.verdict == Verdict::kRunning)
    return "      <error message=\"the launch ended during this row\"/>\n";
  if (outcome.verdict != Verdict::kFailed) return "";
  return fmt::format("      <failure message=\"{}\">{}</failure>\n",
                     as_xml(reason.substr(0, reason.find('\n'))), as_xml(reason));
}

}  // namespace

std::string table_heading() {
  return fmt::format(kColumns, "row", "result", "updates", "loss", "against", "d.loss", "d.norm", "d.grad",
                     "d.weight", "seconds", "settings");
}

std::string table_row(std::size_t number, const Outcome& outcome) {
  const auto difference = [&](std::string_view name) {
    const auto found = std::ranges::find(outcome.differences, name, &Difference::name);
    return found == outcome.differences.end() ? "-" : fmt::format("{:.2g}", found->size);
  };
  const char* result = outcome.verdict == Verdict::kFailed     ? "FAILED"
                       : outcome.verdict == Verdict::kRejected ? "rejected"
                                                               : "ok";
  std::string text =
      fmt::format(kColumns, number, result, outcome.updates.size(),
                  outcome.updates.empty() ? "-" : fmt::format("{:.5g}", outcome.updates.back().loss),
                  outcome.reference == 0 ? "-" : fmt::to_string(outcome.reference), difference("loss"),
                  difference("grad_norm"), difference("gradient"), difference("weights"),
                  fmt::format("{:.1f}", outcome.seconds), outcome.name);
  for (const std::string& note : outcome.notes) text += fmt::format("      {}\n", note);
  std::istringstream lines(outcome.reason);
  for (std::string line; std::getline(lines, line);) text += fmt::format("      {}\n", line);
  return text;
}

std::string to_junit(std::span<const Outcome> outcomes) {
  std::string cases;
  double seconds = 0;
  for (std::size_t i = 0; i < outcomes.size(); ++i) {
    const Outcome& outcome = outcomes[i];
    seconds += outcome.seconds;
    cases += fmt::format("    <testcase classname=\"dstrain.matrix\" name=\"{}\" time=\"{:.3f}\">\n{}",
                         as_xml(outcome.name), outcome.seconds, verdict_as_xml(outcome));
    if (outcome.verdict != Verdict::kNotRun && outcome.verdict != Verdict::kRunning)
      cases += fmt::format("      <system-out>{}</system-out>\n",
                           as_xml(table_heading() + table_row(i + 1, outcome)));
    cases += "    </testcase>\n";
  }
  const auto count = [&](Verdict verdict) {
    return std::ranges::count(outcomes, verdict, &Outcome::verdict);
  };
  const std::string totals = fmt::format(
      R"(name="dstrain matrix" tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}")",
      outcomes.size(), count(Verdict::kFailed), count(Verdict::kRunning), count(Verdict::kNotRun), seconds);
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0}>\n{1}  "
      "</testsuite>\n</testsuites>\n",
      totals, cases);
}

}  // namespace dstrain::matrix
