//! Checks, one to a line.

use keywell::doctor::{Check, Outcome};

use super::text::{Text, accent, bad, caution, dim, good, spans};

pub(crate) fn render(checks: &[Check]) -> Text {
    let mut text = Text::default();
    let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    for Check { name, outcome, message, hint, .. } in checks {
        let mark = match outcome {
            Outcome::Pass => good("ok  "),
            Outcome::Skip => dim("skip"),
            Outcome::Warn => caution("warn"),
            Outcome::Wait => caution("wait"),
            Outcome::Fail => bad("FAIL"),
        };
        text.push(spans![mark, format!("  {name:width$}  "), message]);
        if !hint.is_empty() {
            text.push(spans![" ".repeat(width + 8), accent("hint"), ": ", hint]);
        }
    }
    text
}
