use jiff::Timestamp;
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::Status;
use keywell_model::{Name, Problem, Reason};

use super::list;
use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::ui::moment;
use crate::upload::Upload;
use crate::wait::{self, Timeout, Verdict, signer, standby_due};

const EXAMPLES: &str = "\
Examples:
  keywell keys rotate stable";

/// Have a KMS issuer move on to its standby key now
///
/// No valid token is refused: the old key stays published for `retain`, and a standby that has not
/// been served for `publishAhead` yet takes over only once it has.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, Args { issuer, timeout }: &Args) -> Result<Exit> {
    let stack = context.stack().await?;
    let before = stack.status(issuer).await?;
    if before.key_source != Some(KeySource::Kms) {
        return Err(Error::failed(
            Reason::InvalidInput,
            format!("keywell does not hold the private keys of {issuer}, so it cannot rotate them"),
            "give the cluster a new key, after `keywell keys push --source next --wait`",
        ));
    }
    let request = Timestamp::now().as_millisecond().to_string();
    let receipt = Upload::new(Input::Rotate(&request), []).send(stack, issuer).await?;

    let judge = |status: &Status| match standby_due(status) {
        _ if signer(status).is_some_and(|key| Some(key) != signer(&before)) => Verdict::Done,
        Some(at) => {
            let message = format!("the standby key takes over at {}", moment(at));
            let hint = "the request stands; verifiers need that long to have the key";
            Verdict::Until(at, Problem::new(Reason::Pending, message, hint))
        }
        None => Verdict::waiting_for("a standby key to be served"),
    };
    list::show(context, &wait::until(context, issuer, &[receipt], *timeout, judge).await?)
}
