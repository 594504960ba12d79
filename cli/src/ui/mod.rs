//! The terminal. A command's result goes to stdout; progress, questions and errors go to stderr.

mod diagnostic;
mod text;
mod words;

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use keywell_model::{Problem, Reason};
use serde::Serialize;
use serde_json::json;

use self::text::escape;
pub(crate) use self::text::{Line, Span, Text, accent, bad, bold, caution, dim, good, spans};
pub(crate) use self::words::{count, moment, relative};
use crate::error::{Error, Exit, Result};

pub(crate) struct Ui {
    is_json: bool,
    assumes_yes: bool,
    /// Whether stdout already holds its one JSON document.
    has_answered: Cell<bool>,
    /// Hidden unless there is a wait on a terminal.
    spinner: RefCell<ProgressBar>,
}

impl Ui {
    pub(crate) fn new(is_json: bool, assumes_yes: bool) -> Self {
        let spinner = RefCell::new(ProgressBar::hidden());
        Self { is_json, assumes_yes, has_answered: Cell::new(false), spinner }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.is_json
    }

    /// Prints a command's result: `value` under `--json`, and otherwise `text`.
    pub(crate) fn show(&self, value: &impl Serialize, text: &Text) -> Result<()> {
        if self.is_json { self.json(value) } else { self.stdout(&format!("{text:#}")) }
    }

    pub(crate) fn json(&self, value: &impl Serialize) -> Result<()> {
        let json =
            serde_json::to_string_pretty(value).map_err(|error| unwritable(&error.into()))?;
        self.has_answered.set(true);
        self.verbatim(&format!("{json}\n"))
    }

    /// Prints a file's worth of text, with its line breaks and tabs.
    pub(crate) fn verbatim(&self, text: &str) -> Result<()> {
        self.stdout(&escape(text, &['\n', '\t']))
    }

    /// Tells the user something that is not the result.
    pub(crate) fn note(&self, line: impl Into<Line>) {
        self.stderr(&format!("{:#}\n", line.into()));
    }

    pub(crate) fn notes(&self, text: &Text) {
        self.stderr(&format!("{text:#}"));
    }

    pub(crate) fn warn(&self, message: impl AsRef<str>) {
        self.note(spans![caution("warning"), ": ", message]);
    }

    /// Prints a problem, with its hint.
    pub(crate) fn problem(&self, label: Span, problem: &Problem) {
        self.note(spans![label, ": ", &problem.message]);
        if !problem.hint.is_empty() {
            self.note(spans![accent("hint"), ": ", &problem.hint]);
        }
    }

    /// Prints the error that ends the command.
    pub(crate) fn report(&self, Error { problem, exit }: &Error) -> Exit {
        let label = if *exit == Exit::NotReady { caution("not ready") } else { bad("error") };
        self.problem(label, problem);
        if self.is_json && !self.has_answered.get() {
            // The error is on stderr already.
            let _ = self.json(&json!({"error": problem}));
        }
        *exit
    }

    /// Shows what is being waited for, until the result is dropped.
    pub(crate) fn progress(&self, message: &str) -> Progress<'_> {
        let style = ProgressStyle::with_template("{spinner:.cyan} {elapsed:.dim} {wide_msg}");
        let spinner = ProgressBar::new_spinner();
        spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        spinner.enable_steady_tick(Duration::from_millis(100));
        self.spinner.replace(spinner);
        let progress = Progress(self);
        progress.update(message);
        progress
    }

    /// Fails unless the user agrees, now or with `--yes`.
    pub(crate) fn confirm(&self, question: &str) -> Result<()> {
        self.confirm_by(&format!("{question} [y/N]"), &["y", "yes"])
    }

    /// Like [`confirm`](Self::confirm), but the user must type one of `answers`.
    pub(crate) fn confirm_by(&self, question: &str, answers: &[&str]) -> Result<()> {
        if self.assumes_yes {
            return Ok(());
        }
        let message = "this needs a confirmation, and there is no terminal to ask on";
        let answer = self.ask(question).ok_or_else(|| Error::usage(message, "pass --yes"))?;
        if answers.contains(&answer.to_lowercase().as_str()) {
            return Ok(());
        }
        Err(Error::failed(Reason::Refused, "cancelled; nothing was changed", ""))
    }

    /// Reads one line, or gives `None` where there is no terminal to ask on.
    pub(crate) fn ask(&self, question: &str) -> Option<String> {
        if !io::stdin().is_terminal() {
            return None;
        }
        self.stderr(&format!("{:#}", spans![bold(question), " "]));
        let answer = io::stdin().lines().next().and_then(io::Result::ok).unwrap_or_default();
        Some(answer.trim().to_owned())
    }

    fn stdout(&self, styled: &str) -> Result<()> {
        let mut stdout = anstream::stdout();
        let write = || stdout.write_all(styled.as_bytes()).and_then(|()| stdout.flush());
        match self.spinner.borrow().suspend(write) {
            // A reader such as `head` has seen enough.
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(unwritable(&error)),
            _ => Ok(()),
        }
    }

    fn stderr(&self, styled: &str) {
        // A failure here has nowhere to be reported.
        let _ = self.spinner.borrow().suspend(|| anstream::stderr().write_all(styled.as_bytes()));
    }
}

/// A spinner on a terminal, and elsewhere one line for each new message.
pub(crate) struct Progress<'a>(&'a Ui);

impl Progress<'_> {
    pub(crate) fn update(&self, message: &str) {
        let message = escape(message, &[]);
        let spinner = self.0.spinner.borrow();
        if spinner.is_hidden() && spinner.message() != message {
            self.0.note(format!("{message}…"));
        }
        spinner.set_message(message);
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.0.spinner.replace(ProgressBar::hidden()).finish_and_clear();
    }
}

fn unwritable(error: &io::Error) -> Error {
    let message = format!("cannot write the output: {error}");
    Error::failed(Reason::Unavailable, message, "check where stdout is redirected")
}
