//! Faults, outages, latency and outcomes on one time axis, as SVG.
//!
//! Invariant: the drawing's size is bounded by its area, not by the number of
//! operations, since marks that fall on the same spot are drawn once.

use std::{collections::BTreeSet, fmt};

use super::{Text, latency_ms, outcome};
use crate::history::{Call, History, Operation};

const LEFT: f64 = 80.0;
/// The faults' names are written above this.
const TOP: f64 = 120.0;
const DECADE: f64 = 48.0;
/// Latency runs from 0.1 ms at the bottom to 10 s at the top.
const DECADES: [&str; 6] = ["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s"];
const BOTTOM: f64 = TOP + DECADE * 5.0;
const LANE: f64 = 16.0;

pub fn draw(
    f: &mut fmt::Formatter<'_>,
    history: &History,
    operations: &[Operation<'_>],
) -> fmt::Result {
    let last_ns = history.events().last().map_or(0, |event| event.time_ns).max(1);
    let seconds = last_ns as f64 / 1e9;
    let width = (seconds * 12.0).clamp(1000.0, 20_000.0);
    let x = |time_ns: u64| LEFT + width * time_ns as f64 / last_ns as f64;
    let partitions: BTreeSet<u32> = operations.iter().filter_map(|op| op.actor.partition).collect();
    let lane = |partition| BOTTOM + 10.0 + LANE * partitions.range(..partition).count() as f64;
    let floor = BOTTOM + 10.0 + LANE * partitions.len() as f64;

    writeln!(
        f,
        "<h2>Timeline</h2><p>Latency of appends, reads and end offsets: <b class=ok>● ok</b>, \
         <b class=fail>● fail</b> (refused), <b class=info>● info</b> (unknown). Grey bands are faults \
         with their recovery. Each partition's lane is green where it committed, and dark where it \
         surely had no quorum.</p><div class=scroll><svg role=img aria-label=Timeline width={:.0} height={:.0}>",
        LEFT + width + 30.0,
        floor + 24.0
    )?;

    for op in operations {
        let from = x(op.invoked_ns);
        let span = (x(op.completion.map_or(last_ns, |event| event.time_ns)) - from).max(1.0);
        match (op.call, op.actor.partition) {
            (Call::Fault { shape }, _) => writeln!(
                f,
                "<rect class=fault x={from:.1} y={TOP} width={span:.1} height={:.0} />\
                 <text transform='translate({:.1} {}) rotate(-90)'>{}</text>",
                floor - TOP,
                from + 9.0,
                TOP - 6.0,
                Text(shape)
            )?,
            (Call::Outage { .. }, Some(partition)) => {
                let y = lane(partition);
                writeln!(f, "<rect class=outage x={from:.1} y={y} width={span:.1} height=10 />")?;
            }
            _ => {}
        }
    }

    let label = |f: &mut fmt::Formatter<'_>, y: f64, text: &str| {
        writeln!(f, "<text x={} y={} text-anchor=end>{text}</text>", LEFT - 6.0, y + 4.0)
    };
    for (nth, name) in (0..).zip(DECADES) {
        let y = BOTTOM - DECADE * f64::from(nth);
        writeln!(f, "<path class=grid d='M{LEFT} {y}h{width:.0}' />")?;
        label(f, y, name)?;
    }
    for &partition in &partitions {
        label(f, lane(partition) + 5.0, &format!("partition {partition}"))?;
    }
    let step = (seconds * 100.0 / width).ceil().max(1.0) as usize;
    for second in (0..=last_ns / 1_000_000_000).step_by(step) {
        let at = x(second * 1_000_000_000);
        writeln!(f, "<text x={at:.0} y={} text-anchor=middle>{second} s</text>", floor + 14.0)?;
    }

    for class in ["ok", "fail", "info"] {
        let mut marks = BTreeSet::new();
        for op in operations.iter().filter(|op| outcome(op) == class) {
            let (Some(ms), Some(done)) = (latency_ms(op), op.completion) else { continue };
            if matches!(op.call, Call::Append { .. } | Call::Read { .. } | Call::End) {
                let y = BOTTOM - DECADE * (ms.clamp(0.1, 10_000.0).log10() + 1.0);
                marks.insert((x(op.invoked_ns) as u32, y as u32));
            }
            if let (Call::Append { .. }, Some(partition), "ok") =
                (op.call, op.actor.partition, class)
            {
                marks.insert((x(done.time_ns) as u32, lane(partition) as u32 + 5));
            }
        }
        write!(f, "<path class='marks {class}' d='")?;
        marks.iter().try_for_each(|(x, y)| write!(f, "M{x} {y}h0"))?;
        writeln!(f, "' />")?;
    }
    writeln!(f, "</svg></div>")
}
