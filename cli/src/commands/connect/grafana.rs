use keywell::base::Result;
use keywell_shared::party::grafana::{GrafanaConnection, GrafanaSettings};
use keywell_shared::party::{self, Kind};

use super::draft::{PartyArgs, parse_url};
use crate::commands::common::{Context, files};

/// Connect a Grafana organization
///
/// Grafana cannot federate, so this takes the token of a service account that has the Admin role.
/// Make one under Administration, Users and access, Service accounts.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell connect grafana --url https://example.grafana.net
  keywell connect grafana --url https://example.grafana.net < token.txt")]
pub(crate) struct Args {
    /// Grafana's address
    #[arg(long, value_parser = parse_url)]
    url: String,
    #[command(flatten)]
    party: PartyArgs,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    let draft = args.party.draft::<GrafanaSettings>(&context.ui, Kind::Grafana)?;
    // A wrong stack should show before the user goes to find a token.
    context.stack().await?;
    let token =
        Some(files::read_secret(files::STDIN.as_ref(), "token of an Admin service account")?);
    let settings = GrafanaConnection { url: args.url.clone(), ca_pem: draft.ca_pem.clone(), token };
    party::check(context.http().await?, &draft.with(&settings)).await?;
    draft.store(context, &settings).await
}
