//! The terminal, styled text, and the views that several commands show.

pub(crate) mod checks;
mod diagnostic;
pub(crate) mod keys;
pub(crate) mod outputs;
pub(crate) mod plan;
pub(crate) mod suspensions;
mod terminal;
mod text;

pub(crate) use self::terminal::Ui;
pub(crate) use self::text::{Line, Span, Text, accent, bad, bold, caution, dim, good, spans};
