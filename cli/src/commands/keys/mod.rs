mod push;
mod revoke;

use std::path::PathBuf;

use keywell::base::{Result, count};
use keywell::client::retiring;
use keywell_model::Name;

use crate::commands::common::{Context, Timeout, files};
use crate::ui::keys;

/// Upload, list, rotate and revoke an issuer's keys
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  keywell keys push home --context home --wait
  keywell keys list home")]
pub(crate) enum Command {
    /// Show the public keys in a file, offline
    #[command(after_help = "\
Examples:
  keywell keys inspect /etc/kubernetes/pki/sa.pub
  kubectl get --raw /openid/v1/jwks | keywell keys inspect -
  keywell keys inspect service.key --json   # the JWKS that would be published")]
    Inspect {
        /// A JWKS, JWK or PEM file, or - for stdin
        file: PathBuf,
    },
    Push(Box<push::Args>),
    /// List an issuer's keys, and what happens to them next
    #[command(after_help = "\
Examples:
  keywell keys list home")]
    List {
        /// The issuer's name
        issuer: Name,
    },
    /// Remove a source of keys
    ///
    /// Keys that no other source holds stay published for the manifest's `retain`, and then go. To
    /// withdraw a key at once, revoke it.
    #[command(after_help = "\
Examples:
  keywell keys retire home next       # the cluster itself serves that key now
  keywell keys retire home node-3
  keywell keys retire home imported   # adopted keys that no cluster has")]
    Retire {
        /// The issuer's name
        issuer: Name,
        /// The source, as `keywell keys list` shows it
        source: String,
        #[command(flatten)]
        timeout: Timeout,
    },
    /// Have a KMS issuer move on to its standby key now
    ///
    /// No valid token is refused: the old key stays published for `retain`, and a standby that has not
    /// been served for `publishAhead` yet takes over only once it has.
    #[command(after_help = "\
Examples:
  keywell keys rotate stable")]
    Rotate {
        /// The issuer's name
        issuer: Name,
        #[command(flatten)]
        timeout: Timeout,
    },
    Revoke(revoke::Args),
}

pub(crate) async fn run(context: &Context, command: &Command) -> Result<()> {
    let ui = &context.ui;
    match command {
        Command::Inspect { file } => keys::show_set(ui, &files::read_keys(ui, file)?.set),
        Command::Push(args) => push::run(context, args).await,
        Command::List { issuer } => keys::show(ui, &context.issuer(issuer).await?.status().await?),
        Command::Retire { issuer, source, timeout } => {
            let issuer = context.issuer(issuer).await?;
            let going = count(retiring(&issuer.status().await?, source)?, "key");
            ui.confirm(&format!("Remove the source `{source}`, and retire {going}?"))?;
            keys::show(ui, &issuer.retire(source, timeout.limit).await?)
        }
        Command::Rotate { issuer, timeout } => {
            keys::show(ui, &context.issuer(issuer).await?.rotate(timeout.limit).await?)
        }
        Command::Revoke(args) => revoke::run(context, args).await,
    }
}
