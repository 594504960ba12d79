use std::collections::BTreeMap;

use keywell_model::state::Status;
use keywell_model::{Name, Problem, Reason};

use crate::context::Context;
use crate::error::{Error, Exit, Result, suggest};
use crate::ui::{Line, Text, bold, dim, spans};

const EXAMPLES: &str = "\
Examples:
  keywell outputs home
  keywell outputs home tailscale-operator client-id   # the bare value, for a script
  keywell outputs home crossplane vault/audience      # where two parties have the field";

/// Print the client IDs, audiences and role ARNs of an issuer's identities
///
/// The same values are in SSM. A Grafana token is only there, and is never printed.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// Print this identity's alone
    identity: Option<Name>,
    /// Print this one value: FIELD, or CONNECTION/FIELD
    field: Option<String>,
}

/// One identity's values, by connection and field.
type Values = BTreeMap<Name, BTreeMap<String, String>>;

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let status = context.stack().await?.status(&args.issuer).await?;
    match (&args.identity, &args.field) {
        (None, _) => context.ui.show(&status.outputs, &render(&status))?,
        (Some(identity), None) => {
            let values = values_of(&status, identity)?;
            let mut text = Text::default();
            text.table(0, rows(values));
            context.ui.show(values, &text)?;
        }
        (Some(identity), Some(field)) => {
            let value = pick(values_of(&status, identity)?, field)?;
            context.ui.show(&value, &Text::from_iter([value]))?;
        }
    }
    if status.ready || args.identity.is_some() {
        return Ok(Exit::Fine);
    }
    Err(incomplete(&status, "some outputs may be missing"))
}

/// Everything that the issuer has to show.
pub(super) fn render(status: &Status) -> Text {
    let mut text = Text::default();
    let own = [("url", status.url.as_ref()), ("provider-arn", status.provider_arn.as_ref())];
    text.table(0, own.into_iter().filter_map(|(field, value)| Some(spans![dim(field), value?])));
    for (identity, values) in &status.outputs {
        text.gap();
        text.push(bold(identity));
        text.table(2, rows(values));
    }
    text
}

pub(super) fn rows(values: &Values) -> impl Iterator<Item = Line> {
    flatten(values).map(|(path, value)| spans![dim(path), value])
}

fn flatten(values: &Values) -> impl Iterator<Item = (String, &str)> {
    values.iter().flat_map(|(connection, fields)| {
        fields.iter().map(move |(field, value)| (format!("{connection}/{field}"), value.as_str()))
    })
}

fn values_of<'a>(status: &'a Status, identity: &Name) -> Result<&'a Values> {
    status.outputs.get(identity).ok_or_else(|| {
        if !status.subjects.contains_key(identity) {
            let message = format!("{} has no identity `{identity}`", status.name);
            let hint = suggest(identity.as_str(), status.subjects.keys());
            return Error::failed(Reason::NotFound, message, hint.unwrap_or_default());
        }
        if status.ready {
            let hint = "a Grafana token is in SSM only";
            return Error::failed(Reason::NotFound, format!("`{identity}` has no outputs"), hint);
        }
        incomplete(status, &format!("`{identity}` has no outputs yet"))
    })
}

fn pick<'a>(values: &'a Values, wanted: &str) -> Result<&'a str> {
    let ending = format!("/{wanted}");
    let (paths, found): (Vec<_>, Vec<_>) =
        flatten(values).filter(|(path, _)| path == wanted || path.ends_with(&ending)).unzip();
    match found[..] {
        [value] => Ok(value),
        [] => {
            let hint = suggest(wanted, flatten(values).map(|(path, _)| path)).unwrap_or_default();
            Err(Error::failed(Reason::NotFound, format!("there is no output `{wanted}`"), hint))
        }
        _ => Err(Error::usage(
            format!("more than one connection has `{wanted}`"),
            format!("ask for {}", paths.join(" or ")),
        )),
    }
}

fn incomplete(Status { name, .. }: &Status, message: &str) -> Error {
    let hint = format!("`keywell status {name}` says why");
    Error::not_ready(Problem::new(Reason::Pending, message, hint))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    #[test]
    fn all_outputs() {
        insta::assert_snapshot!(render(&samples::ready()));
    }

    #[test]
    fn a_field_needs_its_connection_only_when_two_have_it() {
        let values = &samples::ready().outputs["crossplane"];
        assert_eq!(pick(values, "mount"), Ok("keywell-home"));
        assert_eq!(pick(values, "aws/audience"), Ok("sts.amazonaws.com"));
        let ambiguous = pick(values, "audience").unwrap_err();
        assert_eq!(ambiguous.problem.hint, "ask for aws/audience or vault/audience");
        assert_eq!(pick(values, "arn").unwrap_err().exit, Exit::Failed);
    }
}
