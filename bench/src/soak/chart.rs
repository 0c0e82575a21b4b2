//! A soak's minutes as one picture: a line for each node, or for each activity.

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};

use super::{Minute, Work, gauges::KEPT, verdict::SETTLING_MINUTES};
use crate::{cluster::NODES, report::number};

const WIDTH: u32 = 960;
const ROW_HEIGHT: u32 = 220;
const KEY_HEIGHT: u32 = 56;
const KEY_COLUMNS: i32 = 6;
const FONT: &str = "sans-serif";
const COLOURS: [u32; 12] = [
    0x3b8ed0, 0xe69f00, 0x009e73, 0xd55e00, 0xcc79a7, 0x000000, 0x7fd0f0, 0x8c564b, 0x6a3d9a,
    0x909090, 0xb5c400, 0xe6194b,
];
const GAUGES: [(&str, &[&str]); 6] = [
    ("Resident MiB", &["resident_mib"]),
    ("Open files", &["open_files"]),
    ("Threads", &["threads"]),
    ("Files on disk", &["disk_files"]),
    ("MB on disk, without the kept logs", &["disk_mb"]),
    ("MB kept by design: audit, decisions, metadata", &KEPT),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn svg(minutes: &[Minute]) -> Result<String> {
    let mut svg = String::new();
    draw(minutes, &mut svg)?;
    Ok(svg)
}

fn draw(minutes: &[Minute], svg: &mut String) -> Result<()> {
    let height = 4 * ROW_HEIGHT + 2 * KEY_HEIGHT;
    let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE)?;
    let (top, bottom) = area.split_vertically(3 * ROW_HEIGHT + KEY_HEIGHT);

    let nodes: Vec<_> = (1..=NODES).map(|id| format!("node {id}")).collect();
    for (area, (title, names)) in key(&top, &nodes)?.split_evenly((3, 2)).iter().zip(GAUGES) {
        let line = |node: usize| -> Vec<f64> {
            minutes
                .iter()
                .map(|it| names.iter().map(|name| it.gauge(node, name)).sum::<f64>())
                .collect()
        };
        panel(area, title, &(0..NODES).map(line).collect::<Vec<_>>(), false)?;
    }

    let activities = minutes.first().into_iter().flat_map(|it| it.activities.keys());
    let activities: Vec<_> = activities.map(|name| name.to_string()).collect();
    let lines = |of: fn(Work) -> f64| -> Vec<Vec<f64>> {
        activities.iter().map(|name| minutes.iter().map(|it| of(it.work(name))).collect()).collect()
    };
    let (left, right) = key(&bottom, &activities)?.split_horizontally(WIDTH / 2);
    panel(&left, "p50, ms", &lines(|work: Work| work.p50_ms), true)?;
    panel(&right, "p99, ms", &lines(|work: Work| work.p99_ms), true)?;
    Ok(area.present()?)
}

fn colour(line: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[line % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

/// Names the lines at the top of `area`, and gives the rest of it.
fn key<'a>(area: &Area<'a>, names: &[String]) -> Result<Area<'a>> {
    for (line, name) in names.iter().enumerate() {
        let place = line as i32;
        let (x, y) = (40 + 150 * (place % KEY_COLUMNS), 14 + 20 * (place / KEY_COLUMNS));
        area.draw(&Rectangle::new([(x, y), (x + 12, y + 12)], colour(line).filled()))?;
        area.draw_text(name, &TextStyle::from((FONT, 15)), (x + 18, y))?;
    }
    Ok(area.split_vertically(KEY_HEIGHT).1)
}

/// The minutes of settling are shaded. An axis starts at zero, or if logarithmic at one.
fn panel(area: &Area<'_>, title: &str, lines: &[Vec<f64>], is_logarithmic: bool) -> Result<()> {
    let place = |value: f64| if is_logarithmic { value.max(1.0).log10() } else { value };
    let label = |y: &f64| number(if is_logarithmic { 10f64.powf(*y).round() } else { *y });
    let most = lines.iter().flatten().map(|&value| place(value)).fold(1.0, f64::max);
    let top = if is_logarithmic { most.ceil() } else { most * 1.15 };
    let end = lines.iter().map(Vec::len).fold(SETTLING_MINUTES, usize::max) as f64;
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 18))
        .margin(10)
        .margin_right(24)
        .x_label_area_size(24)
        .y_label_area_size(48)
        .build_cartesian_2d(0.0..end, 0.0..top)?;
    let settling = [(0.0, 0.0), (SETTLING_MINUTES as f64, top)];
    chart.draw_series([Rectangle::new(settling, RGBColor(0xf0, 0xf0, 0xf0).filled())])?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_labels(7)
        .y_labels(if is_logarithmic { top as usize + 1 } else { 6 })
        .x_label_formatter(&|minute| format!("{} min", number(*minute)))
        .y_label_formatter(&label)
        .label_style((FONT, 14))
        .draw()?;
    for (line, values) in lines.iter().enumerate() {
        let points = (1u32..).zip(values).map(|(minute, &value)| (f64::from(minute), place(value)));
        let points: Vec<(f64, f64)> = points.collect();
        chart.draw_series([PathElement::new(points, colour(line).stroke_width(2))])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soak::verdict::tests::soak;

    #[test]
    fn every_line_is_drawn_and_a_soak_that_failed_at_once_has_its_axes() {
        let lines = svg(&soak(|_, _, _| ())).unwrap().matches("stroke-width=\"2\"").count();
        assert_eq!(lines, GAUGES.len() * NODES + 2);
        assert!(svg(&[]).unwrap().contains("Threads"));
    }
}
