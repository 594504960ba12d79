use keywell::base::{Result, count};
use keywell_model::Name;
use keywell_model::state::{Lifecycle, Status};
use serde::Serialize;

use super::common::{Context, Timeout};
use crate::ui::{Text, bad, bold, caution, dim, outputs, spans};

/// Tear an issuer down: first the trust in it, then its documents and keys
///
/// What was adopted, or has `deletionPolicy: retain`, stays and is listed. Revocations stay too.
/// Run it again to carry on with a teardown that has stalled.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell destroy lab
  keywell destroy lab --abandon vault   # that Vault is gone for good")]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// Forget what cannot be removed at this connection; it may go on trusting the issuer's URL
    #[arg(long, value_name = "CONNECTION")]
    abandon: Vec<Name>,
    #[command(flatten)]
    timeout: Timeout,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<()> {
    let (ui, Args { issuer: name, abandon, timeout }) = (&context.ui, args);
    let issuer = context.issuer(name).await?;
    let mut status = issuer.status_to_destroy(timeout.limit).await?;
    let minting_issuers = issuer.minting_issuers(&status).await;
    if status.lifecycle != Lifecycle::Destroyed {
        if status.lifecycle == Lifecycle::Active || !abandon.is_empty() {
            let mut text = consequences(&status, abandon);
            text.append(minting(&minting_issuers));
            ui.tell(text);
            ui.confirm_by(&format!("Type `{name}` to destroy it:"), &[name.as_str()])?;
        }
        status = issuer.destroy(&status.uid, abandon, timeout.limit).await?;
    }
    let mut text = Text::from(spans![bold(name), " is destroyed"]);
    text.append(outputs::left_behind(&status));
    text.append(minting(&minting_issuers));
    ui.show(&Report { status, minting_issuers }, text)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    status: Status,
    minting_issuers: Vec<Name>,
}

fn minting(issuers: &[Name]) -> Text {
    let mut text = Text::default();
    let heading = "Issuers whose mint rules trust it, and would trust the next of its name";
    text.section(heading, issuers.iter().map(|issuer| spans![issuer.as_str()]));
    text
}

fn consequences(status: &Status, abandoned: &[Name]) -> Text {
    let Status { name, url, keys, subjects, outputs, .. } = status;
    let extent = ", with all that keywell made for it:";
    let mut text = Text::from(spans!["This ", bad("destroys"), " ", bold(name), extent]);
    let identities = subjects.keys().map(|identity| {
        let connections = outputs.get(identity).into_iter().flat_map(|values| values.keys());
        let connections: Vec<_> = connections.map(Name::as_str).collect();
        spans![format!("identity {identity}"), dim(connections.join(", "))]
    });
    let documents =
        url.iter().map(|url| spans![format!("issuer, {}", count(keys.len(), "key")), dim(url)]);
    text.table(2, identities.chain(documents));
    if !status.due.is_empty() {
        let nodes = keywell_model::text::join(status.due.keys());
        let warning =
            format!(": {nodes} can no longer rotate; first run `keywell node leave` there");
        text.push(spans![caution("warning"), warning]);
    }
    for connection in abandoned {
        let warning =
            format!(": what cannot be removed at `{connection}` is forgotten; remove it by hand");
        text.push(spans![caution("warning"), warning]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_question_says_what_goes() {
        let abandoned = ["vault".parse().unwrap()];
        insta::assert_snapshot!(consequences(&crate::samples::ready(), &abandoned));
    }
}
