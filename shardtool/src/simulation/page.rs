//! An outcome as one page, with no script and nothing to fetch.

use loader_base::stats::{Bottleneck, Causes};
use loader_base::text::printable;

use super::{Outcome, Step};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 150.0;
const MAX_BARS: usize = 190;
/// The upper ends of the distribution's bins, in milliseconds.
const BINS: [f64; 13] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3, f64::INFINITY];

fn escape(text: &str) -> String {
    html_escape::encode_double_quoted_attribute(&printable(text)).into_owned()
}

struct Bar {
    value: f64,
    class: &'static str,
    tip: String,
    label: String,
}

/// Draws a bar chart. Its top line is labelled with the highest value, to `decimals` places, and the `unit`.
fn chart(name: &str, bars: Vec<Bar>, decimals: usize, unit: &str) -> String {
    let (most, width) = (bars.iter().map(|bar| bar.value).fold(1e-9, f64::max), WIDTH / bars.len() as f64);
    let bar = |(at, Bar { value, class, tip, label }): (usize, &Bar)| {
        let (x, height) =
            (at as f64 * width, if *value > 0.0 { (value / most * HEIGHT).max(1.0) } else { 0.0 });
        let rectangle = format!(
            r#"x="{x:.1}" y="{:.1}" width="{:.1}" height="{height:.1}""#,
            HEIGHT - height,
            width * 0.85
        );
        format!(
            r#"<rect class="{class}" {rectangle}><title>{tip}</title></rect><text x="{x:.1}" y="{}">{label}</text>"#,
            HEIGHT + 16.0
        )
    };
    let drawn: String = bars.iter().enumerate().map(bar).collect();
    let frame =
        format!(r#"<path d="M0 0H{WIDTH}M0 {HEIGHT}H{WIDTH}"/><text y="-6">{most:.decimals$} {unit}</text>"#);
    format!(
        r#"<svg role="img" aria-label="{name}" viewBox="0 -22 {WIDTH} {}">{frame}{drawn}</svg>"#,
        HEIGHT + 44.0
    )
}

fn over_time(steps: &[Step]) -> String {
    let groups: Vec<_> = steps.chunks(steps.len().div_ceil(MAX_BARS)).collect();
    let bar = |(at, group): (usize, &&[Step])| {
        let worst = group.iter().max_by_key(|step| step.delivery.waited).expect("a chunk is never empty");
        let is_marked = at % groups.len().div_ceil(8) == 0 && at * 20 < groups.len() * 19;
        Bar {
            value: worst.wait_ms(),
            class: match Bottleneck::of(1.0, worst.delivery.causes) {
                Bottleneck::Storage => "storage",
                Bottleneck::Python | Bottleneck::Device | Bottleneck::Network => "python",
                _ => "decode",
            },
            tip: format!("{:.3} ms at {:.2} s", worst.wait_ms(), worst.at_s),
            label: if is_marked { format!("{:.2} s", group[0].at_s) } else { String::new() },
        }
    };
    chart("Waits over time", groups.iter().enumerate().map(bar).collect(), 3, "ms")
}

fn distribution(steps: &[Step]) -> String {
    let bar = |(at, &end): (usize, &f64)| {
        let count =
            steps.iter().filter(|step| BINS.partition_point(|&end| end < step.wait_ms()) == at).count();
        let label = if end.is_finite() { format!("≤ {end}") } else { "more".into() };
        Bar { value: count as f64, class: "plain", tip: format!("{count} steps"), label }
    };
    chart("Distribution of waits", BINS.iter().enumerate().map(bar).collect(), 0, "steps")
}

fn breakdown(outcome: &Outcome) -> String {
    let Causes { python, device, network, .. } = outcome.wait_on_s;
    let mut parts = vec![
        ("plain", "training", outcome.compute_s),
        ("storage", "waiting on storage", outcome.wait_on_s.storage),
        ("decode", "waiting on decoding", outcome.wait_on_s.decode),
    ];
    if python + device + network > 0.0 {
        parts.push(("python", "waiting on Python, the device or actors", python + device + network));
    }
    let whole = parts.iter().map(|part| part.2).sum::<f64>().max(1e-12);
    let (mut bars, mut keys) = (String::new(), String::new());
    for (class, name, seconds) in parts {
        let percent = 100.0 * seconds / whole;
        bars += &format!(r#"<i class="{class}" style="width:{percent:.2}%"></i>"#);
        keys += &format!(r#"<span><i class="{class}"></i>{name}: {percent:.1}%</span>"#);
    }
    format!(r#"<div class="stack">{bars}</div><p class="keys">{keys}</p>"#)
}

pub fn page(outcome: &Outcome) -> String {
    let steady = &outcome.timeline[usize::from(outcome.timeline.len() > 1)..];
    let rows: String = outcome
        .rows()
        .iter()
        .map(|(name, value)| format!("<tr><th>{name}</th><td>{}</td></tr>", escape(value)))
        .collect();
    format!(
        include_str!("page.html"),
        mood = if outcome.bottleneck == Bottleneck::None { "good" } else { "bad" },
        verdict = escape(&outcome.verdict()),
        advice = escape(&outcome.advice),
        source = escape(&outcome.source),
        breakdown = breakdown(outcome),
        over_time = over_time(steady),
        distribution = distribution(steady),
        rows = rows,
    )
}
