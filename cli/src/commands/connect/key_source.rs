use std::path::PathBuf;

use keywell::base::{Result, count};
use keywell_model::Name;
use keywell_model::stack::layout;
use keywell_shared::io::key_source::KeySourceConnection;

use super::draft::{announce, parse_url, put, read_ca};
use crate::commands::common::{Context, files};

/// Connect an API server whose keys each sweep fetches, for `keys.source: url`
///
/// It must be reachable from AWS. Any service account may read the keys, so give the lasting token
/// of one that has no role.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell connect key-source home --url https://api.example.com:6443 --ca ca.crt < token.txt
  keywell connect key-source home --url https://example.com/openid/v1/jwks --anonymous")]
pub(crate) struct Args {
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

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    let ca_pem = read_ca(args.ca.as_deref())?;
    let parameter = layout::key_source_parameter(&context.stack().await?.name, &args.name);
    let mut connection = KeySourceConnection { url: args.url.clone(), token: None, ca_pem };
    if !args.anonymous {
        connection.token =
            Some(files::read_secret(files::STDIN.as_ref(), "service account token")?);
    }
    let keys = connection.fetch(context.http().await?).await?;
    context.ui.tell(format!("It serves {}.", count(keys.len(), "key")));
    put(context, &parameter, &connection).await?;
    announce(context, &parameter)
}
