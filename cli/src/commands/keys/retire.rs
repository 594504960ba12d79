use std::collections::BTreeSet;

use keywell_model::stack::layout::Input;
use keywell_model::state::{IMPORTED, KeyState, Status};
use keywell_model::{Name, Reason};

use super::list;
use crate::context::Context;
use crate::error::{Error, Exit, Result, suggest};
use crate::ui::count;
use crate::wait::{self, Timeout, Verdict};

const EXAMPLES: &str = "\
Examples:
  keywell keys retire home next       # the cluster itself serves that key now
  keywell keys retire home node-3
  keywell keys retire home imported   # adopted keys that no cluster has";

/// Remove a source of keys
///
/// Keys that no other source holds stay published for the manifest's `retain`, and then go. To
/// withdraw a key at once, revoke it.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
    /// The source, as `keywell keys list` shows it
    source: String,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let Args { issuer, source, timeout } = args;
    let stack = context.stack().await?;
    let retiring = retiring(&stack.status(issuer).await?, source)?;
    context.ui.confirm(&format!(
        "Remove the source `{source}`, and retire {}?",
        count(retiring, "key")
    ))?;

    stack.delete(issuer, Input::Keys(source)).await?;
    let judge = |status: &Status| match sources(status).get(source.as_str()) {
        Some(_) => Verdict::waiting_for("the source to go"),
        None => Verdict::Done,
    };
    list::show(context, &wait::until(context, issuer, &[], *timeout, judge).await?)
}

/// Those that were uploaded, and the one of imported keys, which has no object.
fn sources(status: &Status) -> BTreeSet<&str> {
    let uploaded = status.inputs.keys().filter_map(|path| match Input::parse(path)? {
        Input::Keys(source) => Some(source),
        _ => None,
    });
    let held = status.keys.iter().flat_map(|key| &key.sources).map(String::as_str);
    uploaded.chain(held.filter(|&source| source == IMPORTED)).collect()
}

/// How many keys only this source holds.
fn retiring(status: &Status, source: &str) -> Result<usize> {
    let Status { name, keys, .. } = status;
    let sources = sources(status);
    if !sources.contains(source) {
        let hint = suggest(source, sources).unwrap_or_else(|| "it has no uploaded keys".to_owned());
        return Err(Error::failed(
            Reason::NotFound,
            format!("{name} has no source `{source}`"),
            hint,
        ));
    }
    let current = keys.iter().filter(|key| key.state == KeyState::Current);
    let (going, staying): (Vec<_>, Vec<_>) = current.partition(|key| key.sources == [source]);
    if staying.is_empty() && !going.is_empty() {
        return Err(Error::failed(
            Reason::NoKeys,
            format!("`{source}` holds the last keys of {name}"),
            "push their successor first; to end the issuer, use `keywell destroy`",
        ));
    }
    Ok(going.len())
}
