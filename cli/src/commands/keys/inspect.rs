use std::path::PathBuf;

use keywell::base::Result;

use crate::commands::common::{Context, files};
use crate::ui::{Text, spans};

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

pub(super) fn run(context: &Context, args: &Args) -> Result<()> {
    let set = files::read_keys(&context.ui, &args.file)?.set;
    let rows = set.keys.iter().map(|key| {
        let fingerprint = key.fingerprint().as_str();
        let kid = if key.kid() == fingerprint { "(the fingerprint)" } else { key.kid() };
        spans![fingerprint, key.algorithm().as_str(), kid]
    });
    context.ui.show(&set, Text::listing(&["FINGERPRINT", "ALG", "KEY ID"], rows))
}
