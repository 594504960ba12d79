//! `rotate`: from the uploads to a keyring.

mod apply;
mod changes;
mod draft;
mod kms;
mod observe;
mod schedule;
#[cfg(test)]
mod simulation;
mod site;
mod sources;
mod uploads;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use self::kms::Kms;
use self::uploads::Listing;
use super::{Health, Stage, event};
use crate::keys::{PublicKey, holds_private_material};
use crate::lambda::{self, Environment};
use crate::layout::{INPUT_PREFIX, Input, issuer_of};
use crate::manifest::Manifest;
use crate::memo::Recency;
use crate::preview::{Action, Change, Preview, PreviewRequest, join};
use crate::state::{Keyring, Published, Record, Status};
use crate::store::{Claims, Control, Stored};
use crate::{Name, Reason, Result};

pub async fn serve(env: Environment) -> Result<(), lambda::Error> {
    super::serve::<Rotate>(env).await
}

pub(super) const NAME: &str = "rotate";

struct Rotate {
    env: Rc<Environment>,
    control: Control,
    kms: OnceCell<Kms>,
    /// What each issuer's key source has served in this run.
    fetched: RefCell<BTreeMap<Name, Vec<PublicKey>>>,
}

struct Inputs {
    issuer: Name,
    listing: Listing,
    keyring: Option<Stored<Keyring>>,
    published: Option<Published>,
    status: Option<Status>,
}

impl Stage for Rotate {
    const NAME: &'static str = NAME;
    const FOLLOWS: &'static str = INPUT_PREFIX;
    type Inputs = Inputs;

    fn new(env: &Rc<Environment>) -> Self {
        Self {
            env: Rc::clone(env),
            control: Control::new(env),
            kms: OnceCell::new(),
            fetched: RefCell::default(),
        }
    }

    fn control(&self) -> &Control {
        &self.control
    }

    /// Keys go on rotating and retiring even if all of an issuer's inputs are deleted.
    async fn issuers(&self) -> Result<BTreeSet<Name>> {
        let (uploaded, known) = tokio::try_join!(
            self.control.issuers(INPUT_PREFIX),
            self.control.issuers(Keyring::PREFIX)
        )?;
        Ok(&uploaded | &known)
    }

    async fn read(&self, issuer: &Name) -> Result<Option<Inputs>> {
        let inputs = self.inputs(issuer).await?;
        Ok(Some(inputs).filter(|inputs| inputs.keyring.is_some() || !inputs.listing.is_empty()))
    }

    fn revision(inputs: &Inputs) -> String {
        join(inputs.listing.latest().map(|(path, version)| format!("{path} {}", version.id)))
    }

    async fn idle(&self, inputs: Inputs) -> Result<Option<Health>> {
        let stored = inputs.keyring.as_ref().map(|stored| &stored.value);
        let Some(stored) = stored.filter(|stored| !inputs.listing.has_upload_since(stored)) else {
            return Ok(None);
        };
        let mut draft = inputs.begin();
        let uploads = inputs.listing.fetch(&self.control.bucket, &draft.keyring).await;
        let new_key =
            self.complete(&mut draft, &inputs.listing, &uploads, Recency::ThisRun).await?;
        draft.record_verdicts(&uploads, &BTreeMap::new());
        let has_chores = new_key.is_some()
            || !uploads.private.is_empty()
            || !stored.kms.spent.is_empty()
            || !stored.unreleased.is_empty()
            || apply::is_withdrawn(&draft);
        if has_chores || draft.keyring != *stored {
            return Ok(None);
        }
        uploads.problem.map_or(Ok(Some(health(stored))), Err)
    }

    async fn converge(&self, inputs: Inputs) -> Result<Health> {
        Ok(health(&self.apply(inputs).await?))
    }

    /// A private key is deleted wherever under `input/` it lands.
    async fn tend_strays(&self) -> Result<()> {
        const MOST: usize = 100;
        let bucket = &self.control.bucket;
        let mut strays = bucket.list(INPUT_PREFIX).await?;
        strays.retain(|entry| entry != INPUT_PREFIX && !is_issuer_folder(entry));
        for stray in strays.iter().take(MOST) {
            tracing::warn!(
                key = stray,
                "ignored: inputs go under input/<issuer>/, and an issuer's name is a DNS label"
            );
            let versions = bucket.list_versions(stray).await?;
            let own = versions.iter().filter(|version| {
                version.size > Some(0) && (stray.ends_with('/') || version.key == *stray)
            });
            for version in own.take(MOST) {
                if uploads::body(bucket, version)
                    .await?
                    .is_some_and(|body| holds_private_material(&body))
                {
                    self.delete_private(version).await?;
                }
            }
        }
        Ok(())
    }

    async fn preview(&self, request: PreviewRequest) -> Result<Preview> {
        let PreviewRequest::Uploads { issuer, manifest, keys } = request else {
            return Err(event::misdirected("plan"));
        };
        let inputs = self.inputs(&issuer).await?;
        let mut draft = inputs.begin();
        let mut uploads = inputs.listing.fetch(&self.control.bucket, &draft.keyring).await;
        let mut held = None;
        if let Some(text) = &manifest {
            held = Manifest::parse(text.as_bytes())
                .ok()
                .and_then(|(manifest, _)| draft.check_removals(&manifest).err());
            uploads.pretend(Input::Manifest, text);
            uploads.pretend(Input::Confirm, uploads::PRETENDED_VERSION);
        }
        for (source, text) in &keys {
            uploads.pretend(Input::Keys(source), text);
        }
        let new_key = self.complete(&mut draft, &inputs.listing, &uploads, Recency::Fresh).await?;

        let mut changes =
            changes::between(inputs.keyring.as_ref().map(|stored| &stored.value), &draft.keyring);
        changes.extend(new_key.map(|algorithm| {
            Change::new(Action::Create, "KMS key")
                .field("algorithm", "", algorithm)
                .note("it is published first, and signs after `publishAhead`")
        }));
        let is_pretended = |path: &String| {
            uploads.latest_versions.get(path).is_some_and(|id| id == uploads::PRETENDED_VERSION)
        };
        let refusals = draft.refusals.into_iter().filter(|(path, _)| is_pretended(path));
        Ok(Preview {
            changes,
            refusals: refusals.map(|(path, problem)| problem.about(path)).collect(),
            problems: held.into_iter().chain(draft.keyring.key_problem.clone()).collect(),
            keyring: Some(Box::new(draft.keyring)),
        })
    }
}

impl Rotate {
    async fn inputs(&self, issuer: &Name) -> Result<Inputs> {
        let control = &self.control;
        let (listing, keyring, published, status) = tokio::try_join!(
            Listing::read(&control.bucket, issuer),
            control.read(issuer),
            control.consult(issuer),
            control.consult(issuer)
        )?;
        Ok(Inputs { issuer: issuer.clone(), listing, keyring, published, status })
    }

    fn kms(&self) -> &Kms {
        self.kms.get_or_init(|| Kms::new(&self.env))
    }

    fn claims(&self) -> Claims<'_> {
        Claims { control: &self.control, stage: NAME }
    }
}

fn is_issuer_folder(entry: &str) -> bool {
    entry.ends_with('/') && issuer_of(INPUT_PREFIX, entry).is_some()
}

fn health(keyring: &Keyring) -> Health {
    let key_problem =
        keyring.key_problem.iter().filter(|problem| problem.reason != Reason::Pending);
    Health::of(
        keyring
            .inputs
            .values()
            .filter_map(|input| input.problem.as_ref())
            .chain(key_problem)
            .next()
            .is_none(),
    )
}
