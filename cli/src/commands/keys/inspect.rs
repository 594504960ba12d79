use std::path::PathBuf;

use crate::context::Context;
use crate::error::{Exit, Result};
use crate::source::Keys;
use crate::ui::{Text, bold, spans};

const EXAMPLES: &str = "\
Examples:
  keywell keys inspect /etc/kubernetes/pki/sa.pub
  kubectl get --raw /openid/v1/jwks | keywell keys inspect -
  keywell keys inspect service.key --json   # the JWKS that would be published";

/// Show the public keys in a file, offline
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A JWKS, JWK or PEM file, or - for stdin
    file: PathBuf,
}

pub(super) fn run(context: &Context, args: &Args) -> Result<Exit> {
    let set = Keys::in_file(&context.ui, &args.file)?.set;
    let header = spans![bold("FINGERPRINT"), bold("ALG"), bold("KEY ID")];
    let rows = set.keys.iter().map(|key| {
        let fingerprint = key.fingerprint().as_str();
        let kid = if key.kid() == fingerprint { "(the fingerprint)" } else { key.kid() };
        spans![fingerprint, key.algorithm().as_str(), kid]
    });
    let mut text = Text::default();
    text.table(0, std::iter::once(header).chain(rows));
    context.ui.show(&set, &text)?;
    Ok(Exit::Fine)
}
