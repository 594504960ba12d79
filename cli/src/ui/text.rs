//! Styled text as a plain value. Whatever goes in has its control characters escaped.

use std::fmt::{self, Display};

use anstyle::{AnsiColor, Style};

/// Makes a [`Line`] of strings and [`Span`]s.
macro_rules! spans {
    ($($span:expr),+ $(,)?) => {
        $crate::ui::Line(vec![$($crate::ui::Span::from($span)),+])
    };
}
pub(crate) use spans;

/// Lines of output. `{}` gives them plain, and `{:#}` with colour.
#[derive(Debug, Default)]
pub(crate) struct Text(Vec<Line>);

impl Text {
    pub(crate) fn push(&mut self, line: impl Into<Line>) {
        self.0.push(line.into());
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Ends a paragraph, if there is one. A gap at the very end is not printed.
    pub(crate) fn gap(&mut self) {
        if self.0.last().is_some_and(|line| !line.0.is_empty()) {
            self.0.push(Line::default());
        }
    }

    /// Adds a table under a heading, unless it has no rows.
    pub(crate) fn section(&mut self, heading: &str, rows: impl IntoIterator<Item = Line>) {
        let mut rows = rows.into_iter().peekable();
        if rows.peek().is_some() {
            self.gap();
            self.push(bold(heading));
            self.table(2, rows);
        }
    }

    /// Adds a table of the labels that have a value.
    pub(crate) fn facts(&mut self, indent: usize, facts: &[(&str, Option<String>)]) {
        let rows =
            facts.iter().filter_map(|(label, value)| Some(spans![dim(label), value.as_ref()?]));
        self.table(indent, rows);
    }

    /// A table with a first row of headings.
    pub(crate) fn listing(headings: &[&str], rows: impl Iterator<Item = Line>) -> Self {
        let mut text = Self::default();
        text.table(0, [Line(headings.iter().map(bold).collect())].into_iter().chain(rows));
        text
    }

    /// Adds rows with their columns aligned.
    pub(crate) fn table(&mut self, indent: usize, rows: impl IntoIterator<Item = Line>) {
        let rows: Vec<_> = rows.into_iter().collect();
        let columns = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
        let widest =
            |column| rows.iter().filter_map(|row| row.0.get(column)).map(Span::width).max();
        let widths: Vec<_> = (0..columns).filter_map(widest).collect();
        for Line(mut cells) in rows {
            while cells.pop_if(|cell| cell.text.is_empty()).is_some() {}
            let mut line = Line::default();
            let mut padding = indent;
            for (cell, width) in cells.into_iter().zip(&widths) {
                line.0.push(" ".repeat(padding).into());
                padding = width - cell.width() + 2;
                line.0.push(cell);
            }
            self.0.push(line);
        }
    }
}

impl<L: Into<Line>> From<L> for Text {
    fn from(line: L) -> Self {
        Self(vec![line.into()])
    }
}

impl<L: Into<Line>> FromIterator<L> for Text {
    fn from_iter<I: IntoIterator<Item = L>>(lines: I) -> Self {
        Self(lines.into_iter().map(Into::into).collect())
    }
}

impl Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = match &self.0[..] {
            [lines @ .., last] if last.0.is_empty() => lines,
            lines => lines,
        };
        lines.iter().try_for_each(|line| line.fmt(f).and_then(|()| f.write_str("\n")))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Line(pub Vec<Span>);

impl<S: Into<Span>> From<S> for Line {
    fn from(span: S) -> Self {
        Self(vec![span.into()])
    }
}

impl Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|Span { style, text }| {
            if f.alternate() { write!(f, "{style}{text}{style:#}") } else { f.write_str(text) }
        })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Span {
    style: Style,
    text: String,
}

impl Span {
    fn new(style: Style, text: impl Display) -> Self {
        Self { style, text: escape(&text.to_string(), &[]) }
    }

    fn width(&self) -> usize {
        self.text.chars().count()
    }
}

impl<T: AsRef<str>> From<T> for Span {
    fn from(text: T) -> Self {
        Self::new(Style::new(), text.as_ref())
    }
}

pub(crate) fn good(text: impl Display) -> Span {
    Span::new(AnsiColor::Green.on_default().bold(), text)
}

pub(crate) fn bad(text: impl Display) -> Span {
    Span::new(AnsiColor::Red.on_default().bold(), text)
}

pub(crate) fn caution(text: impl Display) -> Span {
    Span::new(AnsiColor::Yellow.on_default().bold(), text)
}

pub(crate) fn accent(text: impl Display) -> Span {
    Span::new(AnsiColor::Cyan.on_default().bold(), text)
}

pub(crate) fn bold(text: impl Display) -> Span {
    Span::new(Style::new().bold(), text)
}

pub(crate) fn dim(text: impl Display) -> Span {
    Span::new(Style::new().dimmed(), text)
}

/// Spells out, as JSON would, each character that could steer a terminal or reorder a line.
pub(super) fn escape(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (c.is_control() || reorders) && !kept.contains(&c) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_steer_a_terminal() {
        let line = spans!["a\x1b[2J\n", bad("\u{9b}\u{202e}é")];
        assert_eq!(line.to_string(), r"a\u001b[2J\u000a\u009b\u202eé");
    }

    #[test]
    fn colour_does_not_count_towards_a_columns_width() {
        let mut text = Text::default();
        text.table(1, [spans![good("ok"), "a", ""], spans!["failed", "b", "c"]]);
        assert_eq!(text.to_string(), " ok      a\n failed  b  c\n");
        assert!(format!("{text:#}").contains("ok\x1b[0m      a"));
    }
}
