use keywell_shared::party;

use super::{PartyArgs, STDIN, parse_url};
use crate::context::Context;
use crate::error::{Exit, Result};
use crate::files;

const EXAMPLES: &str = "\
Examples:
  keywell connect grafana --url https://example.grafana.net
  keywell connect grafana --url https://example.grafana.net < token.txt";

/// Connect a Grafana organization
///
/// Grafana cannot federate, so this takes the token of a service account that has the Admin role.
/// Make one under Administration, Users and access, Service accounts.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Grafana's address
    #[arg(long, value_parser = parse_url)]
    url: String,
    #[command(flatten)]
    party: PartyArgs,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let mut draft = args.party.draft::<party::grafana::GrafanaSettings, _>(
        &context.ui,
        "grafana",
        &args.url,
        |url, ca_pem| party::grafana::GrafanaConnection { url, ca_pem, ..Default::default() },
    )?;
    // A wrong stack should show before the user goes to find a token.
    context.stack().await?;
    draft.connection.settings.token =
        Some(files::read_secret(STDIN.as_ref(), "token of an Admin service account")?);
    party::check(context.http().await?, &draft.connection).await?;
    draft.store(context).await
}
