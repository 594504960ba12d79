//! Views of an issuer's outputs.

use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::state::Status;

use super::text::{Line, Text, bold, dim, spans};

/// One identity's outputs, by connection and field.
pub(crate) type Values = BTreeMap<Name, BTreeMap<String, String>>;

/// Everything that the issuer has to show.
pub(crate) fn render(status: &Status) -> Text {
    let mut text = Text::default();
    text.facts(0, &[("url", status.url.clone()), ("provider-arn", status.provider_arn.clone())]);
    for (identity, values) in &status.outputs {
        text.gap();
        text.push(bold(identity));
        text.table(2, rows(values));
    }
    text
}

pub(crate) fn rows(values: &Values) -> impl Iterator<Item = Line> {
    by_path(values).map(|(path, value)| spans![dim(path), value])
}

/// Each value, after its `CONNECTION/FIELD`.
pub(crate) fn by_path(values: &Values) -> impl Iterator<Item = (String, &str)> {
    values.iter().flat_map(|(connection, fields)| {
        fields.iter().map(move |(field, value)| (format!("{connection}/{field}"), value.as_str()))
    })
}

/// What keywell has let go of. Empty if there is none.
pub(crate) fn left_behind(status: &Status) -> Text {
    let mut text = Text::default();
    let rows = status.left_behind.iter().map(|left| spans![dim(&left.connection), &left.object]);
    text.section("Left behind, and trusting the issuer's URL unless removed since", rows);
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn all_outputs() {
        insta::assert_snapshot!(super::render(&crate::samples::ready()));
    }
}
