//! Keys that a cluster holds: the union of all sources is published.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::keys::{KeyFile, PublicKey, Terms};
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{Claim, IMPORTED, Key, Keyring, Phase};
use keywell_model::{Name, Period, Problem, Reason, Result};

use super::draft::Draft;
use super::uploads::{Content, MAX_SOURCES, Uploads};

/// The source of fetched keys. No upload can have this name.
pub(super) const FETCHED: &str = "(url)";

/// What each source holds. `None` where that is unknown, and its last good keys stay.
pub(super) type Offers = BTreeMap<String, Option<Result<Vec<PublicKey>>>>;

pub(super) fn uploaded(uploads: &Uploads) -> Offers {
    let offers = uploads.present.iter().filter_map(|(path, upload)| {
        let Some(Input::Keys(source)) = Input::parse(path) else {
            return None;
        };
        let offer = match &upload.content {
            Content::Bytes(bytes) => Some(read(source, bytes)),
            Content::NotNeeded => Some(Err(Problem::new(
                Reason::LimitExceeded,
                format!("an issuer has at most {MAX_SOURCES} key sources"),
                "put several keys in one file, or remove a source with `keywell keys retire`",
            ))),
            Content::Private | Content::Unreadable => None,
        };
        Some((source.to_owned(), offer))
    });
    offers.collect()
}

pub(super) fn claim(key: &PublicKey) -> Claim {
    Claim::new("key", key.fingerprint())
}

impl Draft {
    /// Imported keys have no object of their own, so only a deletion since then says that they go.
    pub(super) fn keep_imported(&self, offers: &mut Offers, uploads: &Uploads) {
        let deleted = uploads.deleted.get(&Input::Keys(IMPORTED).to_string());
        let deleted_by = deleted.map(|at| Period::from_secs(1).after(*at));
        let mut imported = self.keyring.keys.iter().filter(|key| key.sources.contains(IMPORTED));
        if imported.any(|key| deleted_by <= Some(key.since)) {
            offers.entry(IMPORTED.to_owned()).or_default();
        }
    }

    /// `owners` has the keys that other issuers have claimed.
    pub(super) fn take_offers(&mut self, offers: Offers, owners: &BTreeMap<Claim, Name>) {
        let present: BTreeSet<_> = offers.keys().cloned().collect();
        for key in &mut self.keyring.keys {
            key.sources.retain(|source| present.contains(source));
        }
        for (source, offer) in offers {
            match offer.map(|keys| self.take_offer(&source, keys?, owners)) {
                Some(Err(problem)) if source == FETCHED => self.keyring.key_problem = Some(problem),
                Some(Err(problem)) => self.refuse(Input::Keys(&source), problem),
                Some(Ok(())) | None => {}
            }
        }
        // Once a key's own source has spoken up, the key comes and goes with that.
        for key in self.keyring.keys.iter_mut().filter(|key| key.sources.len() > 1) {
            key.sources.remove(IMPORTED);
        }
    }

    /// All or nothing.
    fn take_offer(
        &mut self,
        source: &str,
        mut offered: Vec<PublicKey>,
        owners: &BTreeMap<Claim, Name>,
    ) -> Result<()> {
        match self.keyring.source() {
            Some(KeySource::Upload | KeySource::Url) => {}
            // The file is sound, and is read again when the manifest comes.
            None => return Ok(()),
            Some(KeySource::Kms | KeySource::External) => {
                let hint =
                    "delete this source with `keywell keys retire`, or set `keys.source: upload`";
                return Err(Problem::new(
                    Reason::InvalidKeys,
                    "this issuer takes no uploaded keys",
                    hint,
                ));
            }
        }
        let keyring = &mut self.keyring;
        offered.retain(|key| !keyring.revoked.contains_key(key.fingerprint()));
        let new: Vec<_> = offered.iter().filter(|key| !keyring.has_key(key)).collect();
        for key in &new {
            if keyring.public_keys().any(|known| known.kid() == key.kid()) {
                let message = format!("another published key has the key ID {}", key.kid());
                return Err(Problem::new(
                    Reason::InvalidKeys,
                    message,
                    "give the new key its own ID, or revoke the old one",
                ));
            }
            if let Some(owner) = owners.get(&claim(key)) {
                return Err(claim(key).held_by(owner));
            }
        }
        if !new.is_empty() && keyring.keys.len() + new.len() > Keyring::MAX_KEYS {
            return Err(Problem::new(
                Reason::LimitExceeded,
                format!("it would take the issuer past {} published keys", Keyring::MAX_KEYS),
                "wait for retiring keys to go, or revoke those that no token uses",
            ));
        }
        keyring
            .keys
            .extend(new.into_iter().map(|key| Key::new(key.clone(), Phase::Current, self.now)));
        for key in &mut keyring.keys {
            if offered.contains(&key.public) {
                key.sources.insert(source.to_owned());
            } else {
                key.sources.remove(source);
            }
        }
        Ok(())
    }
}

fn read(source: &str, bytes: &[u8]) -> Result<Vec<PublicKey>> {
    check_name(source)?;
    let keys = KeyFile::read(bytes)?.keys;
    Terms::read(bytes)?;
    Ok(keys)
}

fn check_name(source: &str) -> Result<()> {
    let is_plain = source.len() <= 128
        && source.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain {
        return Ok(());
    }
    let hint = "upload it under a name of letters, digits and `-_.`, and delete this one";
    Err(Problem::new(Reason::InvalidInput, "this is not a valid name for a key source", hint))
}
