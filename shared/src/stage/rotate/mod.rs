//! `rotate`: from the uploads to a keyring.

mod apply;
mod changes;
mod draft;
mod guard;
mod kms;
mod observe;
mod recover;
mod saved;
mod schedule;
mod search;
#[cfg(test)]
mod simulation;
mod site;
#[cfg(test)]
mod slips;
mod sources;
mod uploads;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use keywell_model::change::{Action, Change};
use keywell_model::event::{self, Preview, PreviewRequest};
use keywell_model::keys::PublicKey;
use keywell_model::stack::StageName;
use keywell_model::stack::layout::{self, INPUT_PREFIX, Input, RECOVERY_PREFIX};
use keywell_model::state::{Keyring, Published, Record, Status};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, Result};

use self::saved::Saved;
use self::uploads::Listing;
use super::sweep::{Bookmark, Sweep};
use super::{Health, Stage};
use crate::io::Environment;
use crate::io::cache::Freshness;
use crate::io::store::{Claims, Control, Kms, Secrets};

pub(crate) struct Rotate {
    env: Rc<Environment>,
    control: Control,
    kms: OnceCell<Kms>,
    secrets: OnceCell<Secrets>,
    /// What each issuer's key source has served in this run.
    fetched: RefCell<BTreeMap<Name, Vec<PublicKey>>>,
}

pub(crate) struct Inputs {
    issuer: Name,
    listing: Listing,
    saved: Saved,
    published: Option<Published>,
    status: Option<Status>,
    /// Read only when there is work to do.
    served_generation: u64,
}

impl Stage for Rotate {
    const NAME: StageName = StageName::Rotate;
    const FOLLOWS: &'static str = INPUT_PREFIX;
    type Inputs = Inputs;

    fn new(env: &Rc<Environment>) -> Self {
        Self {
            env: Rc::clone(env),
            control: Control::new(env),
            kms: OnceCell::new(),
            secrets: OnceCell::new(),
            fetched: RefCell::default(),
        }
    }

    fn control(&self) -> &Control {
        &self.control
    }

    /// Keys go on rotating and retiring even if all of an issuer's inputs are deleted.
    async fn issuers(&self) -> Result<BTreeSet<Name>> {
        let (uploaded, known, copied) = tokio::try_join!(
            self.control.issuers(INPUT_PREFIX),
            self.control.issuers(Keyring::PREFIX),
            self.control.issuers(RECOVERY_PREFIX)
        )?;
        Ok(uploaded.into_iter().chain(known).chain(copied).collect())
    }

    async fn forgotten_issuers(&self) -> Result<BTreeSet<Name>> {
        self.issuers_in_ssm().await
    }

    async fn read(&self, issuer: &Name) -> Result<Option<Inputs>> {
        let inputs = self.inputs(issuer).await?;
        let mut draft = inputs.begin();
        if draft.keyring.generation > 0 || !inputs.listing.is_empty() {
            return Ok(Some(inputs));
        }
        // The control bucket may have been emptied.
        Box::pin(self.read_traces(&mut draft, Freshness::Cached)).await?;
        Ok(draft.keyring.pinned.then_some(inputs))
    }

    async fn revoke(&self, issuer: &Name) -> Result<()> {
        self.save_revocations(issuer).await
    }

    /// Saving it is not all: it needs its verdict, and a revoked signer needs its successor.
    fn carries_revocation(inputs: &Inputs) -> bool {
        let is_judged =
            |path| inputs.saved.keyring().is_some_and(|ring| ring.inputs.contains_key(path));
        let mut paths = inputs.listing.present().map(|(path, _)| path);
        paths.any(|path| matches!(Input::parse(path), Some(Input::Revoke(_))) && !is_judged(path))
    }

    fn revision(inputs: &Inputs) -> String {
        join(inputs.listing.latest().map(|(path, version)| format!("{path} {}", version.id)))
    }

    async fn idle(&self, inputs: Inputs) -> Result<Option<Health>> {
        let stored =
            inputs.saved.keyring().filter(|&stored| inputs.saved.recovery() == Some(stored));
        let Some(stored) = stored.filter(|stored| !inputs.listing.has_upload_since(stored)) else {
            return Ok(None);
        };
        let problem = inputs.published.as_ref().and_then(|record| record.problem.as_ref());
        if problem.is_some_and(|problem| problem.reason == Reason::Conflict) {
            // `publish` may have found the key set to be newer than the keyring.
            return Ok(None);
        }
        let mut draft = inputs.begin();
        let uploads = inputs.listing.fetch(&self.control.bucket, &draft.keyring).await;
        let new_key =
            self.complete(&mut draft, &inputs.listing, &uploads, Freshness::Cached).await?;
        draft.record_verdicts(&uploads, &BTreeMap::new());
        let has_chores = new_key.is_some()
            || !uploads.private.is_empty()
            || !stored.kms.spent.is_empty()
            || !stored.unreleased.is_empty()
            || apply::is_withdrawn(&draft)
            || apply::has_leftovers(stored, &inputs.listing);
        if has_chores || draft.keyring != *stored {
            return Ok(None);
        }
        uploads.problem.map_or(Ok(Some(health(stored))), Err)
    }

    async fn converge(&self, mut inputs: Inputs) -> Result<Health> {
        inputs.served_generation = self.served_generation(&inputs.begin().keyring).await;
        Ok(health(&self.apply(inputs).await?))
    }

    async fn tend_stray(&self, key: &str) -> Result<()> {
        tracing::warn!(
            key,
            "ignored: inputs go under input/<issuer>/, and an issuer's name is a DNS label"
        );
        // The name of a stray may begin that of an issuer, whose inputs are not this run's business.
        let versions = self.control.bucket.recent_versions(key).await?;
        for version in
            versions.iter().filter(|version| version.key == key && version.size > Some(0))
        {
            let head = search::head(&self.control.bucket, version).await;
            self.delete_if_private(version, head, &mut Bookmark::default()).await?;
        }
        Ok(())
    }

    async fn after_sweep(&self, sweep: &mut Sweep) -> Result<()> {
        let key_sources = layout::key_sources_path(&self.env.stack.name);
        let (searched, sealed) = tokio::join!(
            self.search_inputs(sweep.bookmark.get_or_insert_default()),
            self.secrets().seal(&key_sources)
        );
        Problem::merge([searched.err(), sealed.err()].into_iter().flatten()).map_or(Ok(()), Err)
    }

    async fn preview(&self, request: PreviewRequest) -> Result<Preview> {
        let PreviewRequest::Uploads { issuer, manifest, keys } = request else {
            return Err(event::misdirected("plan"));
        };
        let inputs = self.inputs(&issuer).await?;
        let mut draft = inputs.begin();
        let mut uploads = inputs.listing.fetch(&self.control.bucket, &draft.keyring).await;
        if let Some(text) = &manifest {
            uploads.pretend(Input::Manifest, text);
            uploads.pretend(Input::Confirm, uploads::PRETENDED_VERSION);
        }
        for (source, text) in &keys {
            uploads.pretend(Input::Keys(source), text);
        }
        let new_key =
            self.complete(&mut draft, &inputs.listing, &uploads, Freshness::Fresh).await?;

        let mut changes = changes::between(inputs.saved.keyring(), &draft.keyring);
        changes.extend(new_key.map(|algorithm| {
            Change::new(Action::Create, "KMS key")
                .field("algorithm", "", algorithm)
                .note("it is published first, and signs after `publishAhead`")
        }));
        let is_pretended = |path: &String| {
            uploads.latest_versions.get(path).is_some_and(|id| id == uploads::PRETENDED_VERSION)
        };
        let (refusals, others): (Vec<_>, Vec<_>) =
            draft.refusals.into_iter().partition(|(path, _)| is_pretended(path));
        changes.extend(changes::newly_refused(inputs.saved.keyring(), others));
        Ok(Preview {
            changes,
            refusals: refusals.into_iter().map(|(path, problem)| problem.about(path)).collect(),
            problems: draft
                .confirmed
                .into_iter()
                .chain(draft.keyring.key_problem.clone())
                .collect(),
            keyring: Some(Box::new(draft.keyring)),
        })
    }
}

impl Rotate {
    async fn inputs(&self, issuer: &Name) -> Result<Inputs> {
        let control = &self.control;
        let recovery_key = layout::recovery_key(issuer);
        let (listing, keyring, recovery, published, status) = tokio::try_join!(
            Listing::read(&control.bucket, issuer),
            control.read(issuer),
            control.salvage(&recovery_key),
            control.consult(issuer),
            control.consult(issuer)
        )?;
        let saved = Saved { keyring, recovery };
        Ok(Inputs {
            issuer: issuer.clone(),
            listing,
            saved,
            published,
            status,
            served_generation: 0,
        })
    }

    fn secrets(&self) -> &Secrets {
        self.secrets.get_or_init(|| Secrets::new(&self.env))
    }

    fn kms(&self) -> &Kms {
        self.kms.get_or_init(|| Kms::new(&self.env))
    }

    fn claims(&self) -> Claims<'_> {
        Claims { control: &self.control, stage: Self::NAME }
    }
}

/// Never faltering: a second try right after a doubtful `CreateKey` could make a second key.
fn health(keyring: &Keyring) -> Health {
    let is_fine = keyring.inputs.values().all(|input| input.problem.is_none())
        && keyring.key_problem.as_ref().is_none_or(|problem| problem.reason == Reason::Pending);
    if is_fine { Health::Fine } else { Health::NotReady }
}
