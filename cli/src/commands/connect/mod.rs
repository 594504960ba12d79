mod aws;
mod draft;
mod entra;
mod google;
mod grafana;
mod key_source;
mod setup;
mod stored;
mod tailscale;
mod vault;
mod vault_env;

use keywell::base::Result;
use keywell_shared::party::Kind;

use crate::commands::common::Context;

/// Check how keywell reaches a party, and store that in SSM
///
/// A secret is read from a prompt or from stdin, never from a flag. Only Grafana needs one: to the
/// other parties, keywell proves itself with its own AWS identity.
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  keywell connect tailscale -f home.yaml
  keywell connect vault --url https://vault.example.com:8200")]
pub(crate) enum Command {
    Aws(aws::Args),
    Google(google::Args),
    Entra(entra::Args),
    Tailscale(tailscale::Args),
    Vault(vault::Args),
    Grafana(grafana::Args),
    KeySource(key_source::Args),
    /// List the stored connections, and the issuers that use each
    #[command(after_help = "\
Examples:
  keywell connect list")]
    List,
    Remove(stored::RemoveArgs),
}

// Does not compile until a new party has its subcommand, and so its file of flags.
const _: fn(Kind) = |party| match party {
    Kind::Aws => _ = Command::Aws,
    Kind::Entra => _ = Command::Entra,
    Kind::Google => _ = Command::Google,
    Kind::Grafana => _ = Command::Grafana,
    Kind::Tailscale => _ = Command::Tailscale,
    Kind::Vault => _ = Command::Vault,
};

pub(crate) async fn run(context: &Context, command: &Command) -> Result<()> {
    match command {
        Command::Aws(args) => aws::run(context, args).await,
        Command::Google(args) => google::run(context, args).await,
        Command::Entra(args) => entra::run(context, args).await,
        Command::Tailscale(args) => tailscale::run(context, args).await,
        Command::Vault(args) => vault::run(context, args).await,
        Command::Grafana(args) => grafana::run(context, args).await,
        Command::KeySource(args) => key_source::run(context, args).await,
        Command::List => stored::list(context).await,
        Command::Remove(args) => stored::remove(context, args).await,
    }
}
