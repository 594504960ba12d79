use std::path::PathBuf;

use keywell_model::Name;
use keywell_model::stack::layout;
use keywell_shared::io::key_source::KeySourceConnection;

use super::{STDIN, parse_url, read_ca, store};
use crate::context::Context;
use crate::error::{Exit, Result};
use crate::files;
use crate::ui::count;

const EXAMPLES: &str = "\
Examples:
  keywell connect key-source home --url https://api.example.com:6443 --ca ca.crt < token.txt
  keywell connect key-source home --url https://example.com/openid/v1/jwks --anonymous";

/// Connect an API server whose keys each sweep fetches, for `keys.source: url`
///
/// It must be reachable from AWS. Any service account may read the keys, so give the lasting token
/// of one that has no role.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The manifest's `keys.connection`, which by default is the issuer's name
    name: Name,
    /// The API server's address, or the URL of a key set
    #[arg(long, value_parser = parse_url)]
    url: String,
    /// A PEM file with the cluster's CA
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Send no token
    #[arg(long)]
    anonymous: bool,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let ca_pem = read_ca(args.ca.as_deref())?;
    let parameter = layout::key_source_parameter(&context.stack().await?.name, &args.name);
    let token =
        (!args.anonymous).then(|| files::read_secret(STDIN.as_ref(), "service account token"));
    let connection =
        KeySourceConnection { url: args.url.clone(), token: token.transpose()?, ca_pem };
    let keys = connection.fetch(context.http().await?).await?;
    context.ui.note(format!("It serves {}.", count(keys.len(), "key")));
    store(context, &parameter, &connection).await
}
