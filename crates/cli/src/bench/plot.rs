//! Latency, rate and bandwidth against size, with a line for each transport.

use std::error::Error;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use polyrail::settings::Size;

use super::Series;
use super::case::Workload;

/// Told apart by readers of any colour vision.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    BLACK,
];

struct Panel {
    title: &'static str,
    workload: Workload,
    /// From the size and the seconds.
    value: fn(f64, f64) -> f64,
}

const PANELS: [Panel; 3] = [
    Panel { title: "Latency, µs", workload: Workload::Latency, value: |_, seconds| seconds * 1e6 },
    Panel { title: "Rate, million messages a second", workload: Workload::Rate, value: |_, seconds| 1e-6 / seconds },
    Panel { title: "Bandwidth, GB/s", workload: Workload::Stream, value: |bytes, seconds| bytes / seconds / 1e9 },
];

impl Panel {
    /// The logarithm of each size, and the value there.
    fn points(&self, series: &Series) -> Vec<(f64, f64)> {
        let mut figures: Vec<_> = series.figures.iter().filter(|(case, _)| case.workload == self.workload).collect();
        figures.sort_by_key(|(case, _)| case.n);
        figures
            .into_iter()
            .map(|&(case, seconds)| ((case.n as f64).log2(), (self.value)(case.n as f64, seconds)))
            .collect()
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>, all: &[Series]) -> Result<(), Box<dyn Error>> {
        let points: Vec<_> = all.iter().flat_map(|series| self.points(series)).collect();
        let range = |of: fn(&(f64, f64)) -> f64| {
            points.iter().map(of).fold((f64::MAX, f64::MIN), |(low, high), x| (low.min(x), high.max(x)))
        };
        let ((left, right), (low, high)) = (range(|point| point.0), range(|point| point.1));
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, ("sans-serif", 19))
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(42)
            .build_cartesian_2d(left - 0.5..right + 0.5, (low / 2.0..high * 2.0).log_scale())?;
        let size = |exponent: &f64| {
            if exponent.fract() == 0.0 { Size(exponent.exp2() as usize).to_string() } else { String::new() }
        };
        chart
            .configure_mesh()
            .x_labels(6)
            .x_label_formatter(&size)
            .y_label_formatter(&|value| format!("{}", *value as f32))
            .x_desc("message size")
            .label_style(("sans-serif", 14))
            .max_light_lines(0)
            .draw()?;
        for (series, colour) in all.iter().zip(COLOURS.iter().cycle()) {
            let style = colour.filled().stroke_width(2);
            let line = chart.draw_series(LineSeries::new(self.points(series), style).point_size(3))?;
            line.label(&series.transport).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let corner = if self.workload == Workload::Rate {
            SeriesLabelPosition::LowerLeft
        } else {
            SeriesLabelPosition::LowerRight
        };
        Ok(chart
            .configure_series_labels()
            .position(corner)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?)
    }
}

pub(super) fn draw(file: &Path, all: &[Series]) -> Result<(), Box<dyn Error>> {
    let panels: Vec<_> =
        PANELS.iter().filter(|panel| all.iter().any(|series| !panel.points(series).is_empty())).collect();
    if panels.is_empty() {
        return Err("only latency, rate and stream cases can be drawn".into());
    }
    let page = SVGBackend::new(file, (380 * panels.len() as u32, 340)).into_drawing_area();
    page.fill(&WHITE)?;
    panels.iter().zip(page.split_evenly((1, panels.len()))).try_for_each(|(panel, area)| panel.draw(&area, all))?;
    Ok(page.present()?)
}
