//! Findings in a manifest, each under its source line.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use keywell_model::manifest::{Finding, Reading, Severity};

use super::text::escape;

pub(super) fn render(file: &str, reading: &Reading) -> String {
    // The renderer replaces ASCII's control characters only. `¿` is as long as the others are,
    // so the spans stay right.
    let source = reading.text.replace(|c| matches!(c, '\u{80}'..='\u{9f}'), "¿");
    let file = escape(file, &[]);
    let render = |finding| Renderer::styled().render(&[group(&file, &source, finding)]) + "\n\n";
    reading.findings.iter().map(render).collect()
}

fn group<'a>(file: &'a str, source: &'a str, finding: &'a Finding) -> Group<'a> {
    let level = match finding.severity {
        Severity::Error => Level::ERROR,
        Severity::Warning => Level::WARNING,
    };
    let mut group = Group::with_title(level.primary_title(&finding.message));
    if !source.is_empty() {
        let mark = AnnotationKind::Primary.span(finding.span.clone());
        group = group.element(Snippet::source(source).path(file).annotation(mark));
    }
    group.element(Level::HELP.with_name("hint").message(escape(&finding.hint, &[])))
}
