//! Pushing, retiring and rotating an issuer's keys.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{ConditionType, IMPORTED, KeyState, Status};
use keywell_model::{Period, Problem, Reason};

use super::plan::accepted;
use super::source::{Source, check_takes_uploads};
use super::stack::Issuer;
use super::upload::Upload;
use super::wait::{self, Verdict, signer, standby_due};
use crate::base::{Error, Result, Waiting, count, moment, suggest};

impl Issuer<'_> {
    /// Returns the first status in which the keys are served.
    pub async fn push(&self, source: &Source, timeout: Period) -> Result<Status> {
        let status = self.status().await?;
        if let Some(key_source) = status.key_source {
            check_takes_uploads(self.name, key_source)?;
        }
        let upload = source.upload(self, Some(&status), status.expire_after.is_some()).await?;
        // A refused upload would leave the issuer not ready, so ask first, if this user may.
        if upload.is_needed()
            && let Err(problem) = self.preview(None, Some(source)).await.and_then(accepted)
            && problem.reason != Reason::Denied
        {
            return Err(problem.into());
        }
        let receipt = upload.send(self).await?;
        let verb = if upload.is_needed() { "now holds" } else { "already holds" };
        let keys = count(source.keys.set.keys.len(), "key");
        self.progress
            .note(&format!("The source `{}` of {} {verb} {keys}.", source.name, self.name));

        let status = wait::until(self, &[receipt], timeout, |now| served(source, now)).await?;
        for key in source.keys_in(&status).filter(|key| key.state == KeyState::Revoked) {
            self.progress.warn(&format!("{} is revoked, and stays unpublished", key.fingerprint));
        }
        Ok(status)
    }

    /// Waits until every verifier that honours `cacheFor` has the keys that were pushed.
    pub async fn wait_for_caches(&self, source: &Source, status: &Status) {
        if let Some(at) = source.keys_in(status).filter_map(|key| key.trusted_at).max()
            && let Ok(delay) = at.duration_since(Timestamp::now()).try_into()
        {
            let message = format!("waiting for verifiers' caches, until {}", moment(at));
            let _waiting = Waiting::start(self.progress, &message);
            tokio::time::sleep(delay).await;
        }
    }

    /// Removes a source that [`retiring`] has allowed.
    pub async fn retire(&self, source: &str, timeout: Period) -> Result<Status> {
        self.delete_source(source).await?;
        let judge = |status: &Status| match sources(status).get(source) {
            Some(_) => Verdict::waiting_for("the source to go"),
            None => Verdict::Done,
        };
        wait::until(self, &[], timeout, judge).await
    }

    /// Has a KMS issuer move on to its standby key.
    pub async fn rotate(&self, timeout: Period) -> Result<Status> {
        let (name, before) = (self.name, self.status().await?);
        if before.key_source != Some(KeySource::Kms) {
            let why = format!("keywell does not hold the private keys of {name}");
            let hint = "`keywell node init` has a cluster rotate its own; by hand, start with `keywell keys push --source next --wait`";
            let message = format!("{why}, so it cannot rotate them");
            return Err(Error::failed(Reason::InvalidInput, message, hint));
        }
        let request = Timestamp::now().as_millisecond().to_string();
        let receipt = Upload::new(Input::Rotate(&request), []).send(self).await?;
        let judge = |status: &Status| match standby_due(status) {
            _ if signer(status).is_some_and(|key| Some(key) != signer(&before)) => Verdict::Done,
            Some(at) => {
                let message = format!("the standby key takes over at {}", moment(at));
                let hint = "the request stands; verifiers need that long to have the key";
                Verdict::Until(at, Problem::new(Reason::Pending, message, hint))
            }
            None => Verdict::waiting_for("a standby key to be served"),
        };
        wait::until(self, &[receipt], timeout, judge).await
    }
}

/// How many keys only this source holds. Fails if the source cannot be removed.
pub fn retiring(status: &Status, source: &str) -> Result<usize> {
    let (name, sources) = (&status.name, sources(status));
    if !sources.contains(source) {
        let message = format!("{name} has no source `{source}`");
        let hint = suggest(source, sources).unwrap_or("it has no uploaded keys".into());
        return Err(Error::failed(Reason::NotFound, message, hint));
    }
    let current = status.keys.iter().filter(|key| key.state == KeyState::Current);
    let (going, staying): (Vec<_>, Vec<_>) = current.partition(|key| key.sources == [source]);
    if staying.is_empty() && !going.is_empty() && status.expire_after.is_none() {
        let message = format!("`{source}` holds the last keys of {name}");
        let hint = "push their successor first; to end the issuer, use `keywell destroy`";
        return Err(Error::failed(Reason::NoKeys, message, hint));
    }
    Ok(going.len())
}

/// Those that were uploaded, and the one of imported keys, which has no object.
pub(super) fn sources(status: &Status) -> BTreeSet<&str> {
    let uploaded = status.inputs.keys().filter_map(|path| match Input::parse(path)? {
        Input::Keys(source) => Some(source),
        _ => None,
    });
    let held = status.keys.iter().flat_map(|key| &key.sources).map(String::as_str);
    uploaded.chain(held.filter(|&source| source == IMPORTED)).collect()
}

fn served(source: &Source, status: &Status) -> Verdict {
    let (revoked, wanted): (Vec<_>, Vec<_>) =
        source.keys_in(status).partition(|key| key.state == KeyState::Revoked);
    if wanted.is_empty() && !revoked.is_empty() {
        let hint = "a revoked key is never published again; give the cluster a new one";
        return Verdict::Stuck(Error::failed(Reason::InvalidKeys, "these keys are revoked", hint));
    }
    match Verdict::on(status, &[ConditionType::Published]) {
        Verdict::Done if wanted.iter().any(|key| key.seen_at.is_none()) => {
            Verdict::waiting_for("the public URL to serve the keys")
        }
        verdict => verdict,
    }
}
