#include "borders.h"

namespace tierbench {
namespace {

Span every_tap(const Axis& axis) { return {0, axis.outputs, {0, axis.kernel}, true}; }

std::vector<Span> spans_of(const Axis& axis) {
  std::vector<Span> spans;
  for (Index output = 0; output < axis.outputs; ++output) {
    const TapRange taps = taps_inside(axis, output);
    const Span span{output, output + 1, taps.count() ? taps : TapRange{0, 1}, taps.count() > 0};
    if (!spans.empty() && spans.back().taps == span.taps && spans.back().inside == span.inside) {
      ++spans.back().end;
    } else {
      spans.push_back(span);
    }
  }
  return spans;
}

}  // namespace

Borders::Borders(const Problem& problem, const MicroKernel& kernel, const Panels& panels)
    : problem_(problem),
      kernel_(kernel),
      panels_(panels),
      mandatory_(kernel.zero_reads_one && problem.padded() && problem.pad_value == 0),
      zones_{{every_tap(problem.y), every_tap(problem.x)}} {
  // Padding of any other value than zero adds to the sums, which only column offsets can make up for.
  const bool skips = problem.padded() && (problem.pad_value == 0 || kernel.has_column_offsets);
  const std::vector<Span> down = skips ? spans_of(problem.y) : std::vector{zones_[0].down};
  const std::vector<Span> across =
      skips && panels.taps_are_whole_steps() ? spans_of(problem.x) : std::vector{zones_[0].across};
  for (const Span& rows : down) {
    for (const Span& columns : across) {
      zones_.push_back({rows, columns});
    }
  }
}

void Borders::offset_zones(const Byte* weights, PackedWeights& packed) const {
  const Index columns = panels_.columns();
  // Sums may wrap on their way to a result that fits.
  std::vector<std::uint32_t> tap_sums(problem_.taps() * columns);
  for (Index k = 0; k < problem_.taps() * problem_.group_channels(); ++k) {
    const auto* row = reinterpret_cast<const std::int8_t*>(weights) + k * problem_.filters;
    for (Index p = 0; p < panels_.count(); ++p) {
      const Panel& panel = panels_[p];
      std::uint32_t* sums = &tap_sums[k / problem_.group_channels() * columns + panel.column];
      std::transform(sums, sums + panel.columns, row + panel.filter, sums, std::plus<>());
    }
  }

  const std::vector<std::int32_t> tap_offsets = std::move(packed.column_offsets);
  packed.column_offsets.assign(zones_.size() * columns, 0);
  std::int32_t* offsets = packed.column_offsets.data();
  for (const auto& [down, across] : zones_) {
    for (Index tap = 0; tap < problem_.taps(); ++tap) {
      const bool taken = down.taps.has(tap / problem_.x.kernel) && across.taps.has(tap % problem_.x.kernel);
      const bool staged_as_one = mandatory_ && !(down.inside && across.inside);
      const int missing_input = taken ? -staged_as_one : problem_.pad_value;
      for (Index column = 0, at = tap * columns; column < columns; ++column, ++at) {
        offsets[column] += missing_input * tap_sums[at] + (taken ? tap_offsets[at] : 0);
      }
    }
    offsets += columns;
  }
}

std::string Borders::layout() const {
  if (!has_offsets()) return "";
  std::string name = " padded with " + std::to_string(problem_.pad_value);
  for (const Zone& zone : zones_) {
    for (const Span& span : {zone.down, zone.across}) {
      name += " " + std::to_string(span.taps.first) + ":" + std::to_string(span.inside ? span.taps.end : 0);
    }
  }
  return name;
}

}  // namespace tierbench
