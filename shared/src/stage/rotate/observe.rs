//! Builds the draft. Each decision is the draft's own; this fetches what the next one needs.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use keywell_model::hash::random_id;
use keywell_model::keys::{Algorithm, PublicKey};
use keywell_model::manifest::{KeySource, Manifest};
use keywell_model::stack::layout::{self, Input};
use keywell_model::state::{Claim, Keyring, Lifecycle};
use keywell_model::{Name, Problem, Reason, Result};
use secrecy::ExposeSecret;

use super::draft::Draft;
use super::site::{self, Location};
use super::sources::{self, FETCHED};
use super::uploads::{Listing, Uploads};
use super::{Inputs, Rotate, search};
use crate::io::cache::Freshness;
use crate::io::key_source::KeySourceConnection;

/// How far back to look for a good manifest when the state is lost and the newest one is bad.
const MAX_OLD_MANIFESTS: usize = 20;
const MAX_FETCHES: usize = 4;

impl Inputs {
    pub(super) fn begin(&self) -> Draft {
        let blank = Keyring::new(self.issuer.clone(), random_id());
        let published = self.published.as_ref().map(|record| &record.keyring);
        let copies = [published, self.saved.recovery(), self.saved.keyring()];
        let copies = Vec::from_iter(copies.into_iter().flatten());
        let (status, now) = (self.status.as_ref(), Timestamp::now());
        let mut draft = Draft::begin(blank, &copies, self.published.clone(), status, now);
        draft.catch_up(self.served_generation);
        draft.keyring.revoke(self.listing.revocations(), now);
        draft
    }
}

impl Rotate {
    /// Returns the algorithm of a KMS key that has to be created, if one has.
    pub(super) async fn complete(
        &self,
        draft: &mut Draft,
        listing: &Listing,
        uploads: &Uploads,
        freshness: Freshness,
    ) -> Result<Option<Algorithm>> {
        let had_manifest = draft.keyring.manifest.is_some();
        match draft.keyring.lifecycle {
            Lifecycle::Destroyed if uploads.bytes(Input::Manifest).is_some() => {
                draft.revive(random_id())
            }
            Lifecycle::Destroyed if freshness == Freshness::Cached => return Ok(None),
            // The tombstone may be a restored one, and the upload meant for a later issuer.
            Lifecycle::Destroyed => {
                let tombstone = draft.keyring.clone();
                draft.revive(random_id());
                Box::pin(self.read_traces(draft, freshness)).await?;
                if !draft.keyring.pinned {
                    draft.keyring = tombstone;
                    return Ok(None);
                }
            }
            _ if !had_manifest => Box::pin(self.read_traces(draft, freshness)).await?,
            _ => {}
        }
        draft.rebase(&self.env.stack);
        let may_add_keys = self.settle_manifest(draft, listing, uploads).await?;
        if draft.keyring.manifest.is_none() && draft.keyring.site.is_none() {
            Box::pin(self.find_documents(draft)).await?;
        }
        draft.take_requests(uploads);
        draft.keyring.key_problem = None;
        let is_recovered =
            !had_manifest && draft.keyring.pinned && draft.keyring.source() == Some(KeySource::Kms);
        if is_recovered {
            draft.keyring.kms.search_until.get_or_insert(draft.now);
            draft.keyring.kms.signer_lost = !draft.keyring.revoked.is_empty();
        }
        if draft.keyring.lifecycle == Lifecycle::Destroying {
            return Ok(None);
        }

        let search = draft.keyring.kms.search_until.is_some();
        let (kms, fetched) = tokio::join!(
            Box::pin(self.observe_kms(&draft.keyring, search, freshness)),
            self.fetch_keys(&draft.keyring)
        );
        if let Some(problem) = kms.problem.as_ref().filter(|_| is_recovered) {
            // Keys that were just recovered would be taken for ones that KMS no longer has.
            return Err(problem.clone());
        }
        let mut offers = sources::uploaded(uploads);
        offers.extend(fetched.map(|keys| (FETCHED.to_owned(), Some(keys))));
        draft.keep_imported(&mut offers, uploads);
        let offered = offers.values().flatten().flatten().flatten();
        let new = offered.filter(|&key| draft.keyring.public_keys().all(|known| known != key));
        let owners =
            self.other_owners(&draft.keyring.name, new.map(sources::claim).collect()).await?;

        // Deadlines count from as close to the keyring's write as can be.
        draft.now = Timestamp::now();
        if !may_add_keys {
            return Ok(None);
        }
        draft.take_offers(offers, &owners);
        Ok(draft.advance(kms))
    }

    /// Returns whether the manifest in force still has a place for its documents.
    async fn settle_manifest(
        &self,
        draft: &mut Draft,
        listing: &Listing,
        uploads: &Uploads,
    ) -> Result<bool> {
        if let Some(bytes) = uploads.bytes(Input::Manifest) {
            let version_id = uploads.latest_versions.get(&Input::Manifest.to_string());
            let is_confirmed = uploads.word(Input::Confirm).as_ref() == version_id;
            match self.try_manifest(draft, bytes, is_confirmed).await? {
                Ok(()) => return Ok(true),
                Err(problem) => draft.refuse(Input::Manifest, problem),
            }
        }
        match draft.keyring.manifest.clone() {
            // Until the first key, someone else can still publish at the path.
            Some(manifest) if draft.needs_location(&manifest) => {
                let warnings = draft.keyring.warnings.clone();
                let verdict = self.locate_and_accept(draft, manifest, warnings).await?;
                draft.refusals.extend(
                    verdict.clone().err().map(|problem| (Input::Manifest.to_string(), problem)),
                );
                return Ok(verdict.is_ok());
            }
            None if draft.keyring.pinned => {
                for version in listing.history(&Input::Manifest.to_string()).take(MAX_OLD_MANIFESTS)
                {
                    let bytes =
                        search::head(&self.control.bucket, version).await?.unwrap_or_default();
                    if self.try_manifest(draft, &bytes, false).await?.is_ok() {
                        break;
                    }
                }
            }
            _ => {}
        }
        Ok(true)
    }

    /// The outer error is a failure to find out; the inner one is a refusal.
    async fn try_manifest(
        &self,
        draft: &mut Draft,
        bytes: &[u8],
        is_confirmed: bool,
    ) -> Result<Result<()>> {
        let vetted = crate::party::reader().parse(bytes).and_then(|(manifest, warnings)| {
            draft.vet(&self.env.stack, &manifest)?;
            match draft.hold(&manifest) {
                Some(held) if !is_confirmed => return Err(held),
                held => draft.confirmed = held,
            }
            Ok((manifest, warnings))
        });
        match vetted {
            Ok((manifest, warnings)) => self.locate_and_accept(draft, manifest, warnings).await,
            Err(problem) => Ok(Err(problem)),
        }
    }

    async fn locate_and_accept(
        &self,
        draft: &mut Draft,
        manifest: Manifest,
        warnings: Vec<String>,
    ) -> Result<Result<()>> {
        if !draft.needs_location(&manifest) {
            return Ok(draft.accept(manifest, warnings, None));
        }
        let former_url = draft.keyring.url.as_deref().filter(|_| draft.keyring.pinned);
        let found =
            self.locate(&manifest.name, manifest.path(), manifest.adopt, former_url).await?;
        Ok(found.and_then(|location| draft.accept(manifest, warnings, Some(location))))
    }

    /// The outer error is a failure to find out; the inner one says why the place cannot be had.
    pub(super) async fn locate(
        &self,
        issuer: &Name,
        path: &str,
        may_adopt: bool,
        former_url: Option<&str>,
    ) -> Result<Result<Location>> {
        let stack = &self.env.stack;
        let bucket = self.control.bucket.sibling(&stack.public_bucket);
        let location =
            match Location::observe(&bucket, stack, issuer, path, may_adopt, former_url).await {
                Ok(location) => location,
                Err(problem) if problem.reason.is_transient() => return Err(problem),
                Err(problem) => return Ok(Err(problem)),
            };
        let owners = self.other_owners(issuer, site::claims(&location.site).into()).await?;
        Ok(owners
            .first_key_value()
            .map_or(Ok(location), |(claim, owner)| Err(claim.held_by(owner))))
    }

    async fn other_owners(
        &self,
        issuer: &Name,
        claims: Vec<Claim>,
    ) -> Result<BTreeMap<Claim, Name>> {
        let mut others = BTreeMap::new();
        for claims in claims.chunks(8) {
            let owners =
                try_join_all(claims.iter().map(|claim| self.claims().owner(claim))).await?;
            let owned = claims
                .iter()
                .zip(owners)
                .filter_map(|(claim, owner)| Some((claim.clone(), owner?)));
            others.extend(owned.filter(|(_, owner)| owner != issuer));
        }
        Ok(others)
    }

    /// `None` unless the manifest's key source is a URL.
    async fn fetch_keys(&self, keyring: &Keyring) -> Option<Result<Vec<PublicKey>>> {
        let settings =
            &keyring.manifest().filter(|manifest| manifest.keys.source == KeySource::Url)?.keys;
        let name = layout::key_source_parameter(
            &self.env.stack.name,
            settings.connection.as_ref().unwrap_or(&keyring.name),
        );
        let fetch = async {
            let json = self.secrets().read(&name).await?.ok_or_else(|| {
                Problem::new(
                    Reason::InvalidConnection,
                    "it does not exist",
                    "create it with `keywell connect`",
                )
            })?;
            let connection = KeySourceConnection::parse(json.expose_secret())?;
            // Behind a load balancer each API server may have other keys, so one reply proves no key gone.
            let mut keys = self.fetched.borrow().get(&keyring.name).cloned().unwrap_or_default();
            for _ in 0..MAX_FETCHES {
                let new: Vec<_> = connection
                    .fetch(&self.env.http)
                    .await?
                    .into_iter()
                    .filter(|key| !keys.contains(key))
                    .collect();
                keys.extend(new);
                if keyring
                    .keys
                    .iter()
                    .all(|key| !key.sources.contains(FETCHED) || keys.contains(&key.public))
                {
                    break;
                }
            }
            self.fetched.borrow_mut().insert(keyring.name.clone(), keys.clone());
            Ok::<_, Problem>(keys)
        };
        Some(Box::pin(fetch).await.map_err(|problem| {
            problem.about(format_args!("the published keys stay as they are: key source {name}"))
        }))
    }
}
