use keywell::base::{Progress, Result};
use keywell::client::{SignOut, key_to_revoke, sign_outs};
use keywell_model::Name;
use keywell_model::keys::Fingerprint;
use keywell_model::state::KeyState::{Current, Next};
use serde_json::json;

use crate::commands::common::{Context, Timeout};
use crate::ui::{Text, bad, spans};

/// Withdraw a key at once and for good
///
/// Every token that it signed is refused from then on, valid or not, and no later upload brings it
/// back. This succeeds only once the issuer's URL no longer serves it. A KMS issuer moves on to its standby key.
///
/// If the key was ever served, role sessions are denied, Grafana tokens replaced and Vault tokens
/// revoked: at once, and again at the first sweep after `cacheFor`.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell keys revoke home JQJzTtnLR6qxuXvcDgO0DTmYVlbMFXXJnDGkQyaNIu0
  keywell keys revoke home -QJzTtnLR6qxuXvcDgO0DTmYVlbMFXXJnDGkQyaNIu0   # a hyphen is fine")]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// The key's fingerprint, or its key ID
    #[arg(allow_hyphen_values = true)]
    key: String,
    /// Revoke a fingerprint that the issuer does not have, so that it never will
    #[arg(long)]
    unseen: bool,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    let (ui, name) = (&context.ui, &args.issuer);
    let issuer = context.issuer(name).await?;
    issuer.restore_status().await;
    let status = match (issuer.status().await, args.key.parse::<Fingerprint>()) {
        (Ok(status), _) => status,
        (Err(cause), Ok(key)) if issuer.has_manifest().await? => {
            ui.confirm(&format!("{name} has no usable status. Revoke {key} for good? If it was served, workloads must sign in again."))?;
            return Err(issuer.revoke_blindly(&key, cause).await.into());
        }
        (Err(cause), _) => return Err(cause.into()),
    };
    let key = key_to_revoke(&status, &args.key, args.unseen)?;
    let usable = status.keys.iter().filter(|each| matches!(each.state, Current | Next));
    if usable.map(|each| &each.fingerprint).eq([&key]) {
        ui.warn(&format!("{name} has no other key to sign with; no new token will be accepted"));
    }
    let sign_outs = sign_outs(&issuer.stack.name, &status, &key);
    if !sign_outs.is_empty() {
        ui.tell(render_sign_outs(&sign_outs));
    }
    ui.confirm(&format!("Revoke {key} for good?"))?;
    let revocation = issuer.revoke(&status, key, args.timeout.limit).await?;
    ui.show(&json!(revocation), render(&revocation.revoked, &revocation.still_exposed))
}

fn render_sign_outs(sign_outs: &[SignOut]) -> Text {
    let mut text = Text::from(
        "These workloads must sign in again: now, and once more at the first sweep after `cacheFor`.",
    );
    text.table(
        2,
        sign_outs.iter().map(|it| spans![format!("{}/{}", it.identity, it.connection), it.ended]),
    );
    text
}

fn render(key: &Fingerprint, exposure: &[String]) -> Text {
    let mut text = Text::from(spans![key.as_str(), " is ", bad("revoked"), ", and not served"]);
    text.section("What stays exposed", exposure.iter().map(|what| spans![what]));
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_says_what_stays_exposed() {
        let status = crate::samples::ready();
        let exposure = keywell::client::exposure("keywell", &status);
        insta::assert_snapshot!(super::render(&status.keys[0].fingerprint, &exposure));
    }
}
