//! Bar charts: a bar for each median, and a line for its range. Every axis starts at zero.

use anyhow::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{Spread, column, number};
use crate::{
    results::{Job, Results},
    system::{Server, Workload},
};

const WIDTH: u32 = 760;
const BAR_HEIGHT: u32 = 30;
const FONT: &str = "sans-serif";

pub struct Plot {
    pub file: &'static str,
    pub title: &'static str,
    workload: Workload,
    figure: &'static str,
}

const fn plot(
    file: &'static str,
    workload: Workload,
    figure: &'static str,
    title: &'static str,
) -> Plot {
    Plot { file, title, workload, figure }
}

pub const PLOTS: [Plot; 12] = [
    plot("bulk", Workload::Bulk, "mb_per_s", "Bulk: MB/s"),
    plot("bus", Workload::Bus, "records_per_s", "Event bus: records a second"),
    plot("bulk-cpu", Workload::Bulk, "servers_cpu_s_per_gb", "Bulk: servers' CPU seconds a GB"),
    plot("bus-cpu", Workload::Bus, "servers_cpu_s_per_gb", "Event bus: servers' CPU seconds a GB"),
    plot("bulk-latency", Workload::BulkLatency, "p99_ms", "Bulk: p99 from produce to consume, ms"),
    plot(
        "bus-latency",
        Workload::BusLatency,
        "p99_ms",
        "Event bus: p99 from produce to consume, ms",
    ),
    plot("replay-cold", Workload::Replay, "cold_mb_per_s", "Cold replay: MB/s"),
    plot("replay-warm", Workload::Replay, "warm_mb_per_s", "Warm replay: MB/s"),
    plot("kill", Workload::Kill, "resume_s", "Leader killed: seconds until writes resume"),
    plot("cut", Workload::Cut, "resume_s", "Leader cut off: seconds until writes resume"),
    plot("memory", Workload::Bus, "resident_mib", "Event bus: resident MiB of the largest node"),
    plot("start", Workload::Start, "first_commit_s", "Seconds from start to first commit"),
];

impl Plot {
    /// Nothing, if nothing was measured.
    pub fn svg(&self, results: &Results) -> Result<Option<String>> {
        let bar = |job: Job| Spread::of(results.samples(&job, self.figure)).map(|it| (job, it));
        let bars: Vec<_> =
            super::jobs(results, self.workload).into_iter().filter_map(bar).collect();
        let most = bars.iter().map(|(_, spread)| spread.max).fold(0.0, f64::max);
        if most <= 0.0 {
            return Ok(None);
        }
        let mut svg = String::new();
        self.draw(&bars, most, &mut svg)?;
        Ok(Some(svg))
    }

    fn draw(&self, bars: &[(Job, Spread)], most: f64, svg: &mut String) -> Result<()> {
        let height = 80 + BAR_HEIGHT * bars.len() as u32;
        let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let has_cases = bars.iter().any(|(job, _)| !job.case.is_empty());
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, (FONT, 20))
            .margin(10)
            .margin_left(if has_cases { 240 } else { 120 })
            .x_label_area_size(24)
            .build_cartesian_2d(0.0..most * 1.15, 0.0..bars.len() as f64)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .x_label_formatter(&|value| number(*value))
            .label_style((FONT, 14))
            .draw()?;
        let text = |side| TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center));
        for (place, (job, spread)) in bars.iter().rev().enumerate() {
            let y = place as f64 + 0.5;
            let colour = match job.system.server() {
                Server::Asof => RGBColor(0x3b, 0x8e, 0xd0),
                Server::Kafka => RGBColor(0xe6, 0x9f, 0x00),
                Server::Nats => RGBColor(0xa0, 0xa0, 0xa0),
            };
            let corners = [(0.0, y - 0.35), (spread.median, y + 0.35)];
            chart.draw_series([Rectangle::new(corners, colour.filled())])?;
            chart.draw_series([PathElement::new([(spread.min, y), (spread.max, y)], BLACK)])?;
            let [(left, row), (right, _)] = [0.0, spread.max].map(|x| chart.backend_coord(&(x, y)));
            area.draw_text(&column(job), &text(HPos::Right), (left - 8, row))?;
            area.draw_text(&number(spread.median), &text(HPos::Left), (right + 8, row))?;
        }
        Ok(area.present()?)
    }
}
