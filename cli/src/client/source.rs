//! A named source of an issuer's keys, which stays bound to its cluster.

use std::collections::BTreeSet;

use keywell_model::keys::{Fingerprint, KeyFile};
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{KeyState, KeyStatus, Status};
use keywell_model::{Name, Problem, Reason, Result};

use super::stack::{Issuer, Object};
use super::upload::Upload;
use crate::base::{ClusterId, Keys};

/// The S3 metadata that binds a source to its cluster.
const UID: &str = "cluster-uid";
const AUTHORITY: &str = "cluster-ca";

/// What a source should hold.
pub struct Source {
    pub name: String,
    pub keys: Keys,
    /// Whether these keys may replace another cluster's.
    pub replace: bool,
}

impl Source {
    /// What `status` says of these keys.
    pub fn keys_in<'a>(&self, status: &'a Status) -> impl Iterator<Item = &'a KeyStatus> {
        let own = &self.keys.set.keys;
        let is_own = |known: &Fingerprint| own.iter().any(|key| key.fingerprint() == known);
        status.keys.iter().filter(move |key| is_own(&key.fingerprint))
    }

    pub(super) fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self.keys.set))
    }

    /// Readies the upload, unless the source belongs to another cluster and `replace` is off.
    pub(super) async fn upload(
        &self,
        issuer: &Issuer<'_>,
        status: Option<&Status>,
        expires: bool,
    ) -> Result<Upload> {
        let Self { name, keys, replace } = self;
        status.map_or(Ok(()), |status| self.check_leaves_nodes_alone(status))?;
        let input = Input::Keys(name);
        let stored = issuer.stack.read(&input.key(issuer.name)).await?;
        let held = if *replace { Held::default() } else { Held::by(name, stored.as_ref(), status) };
        let Some(ClusterId { uid, authority }) = held.binding_after(keys) else {
            let message = format!(
                "source `{name}` of {} has none of these keys, and they are not from the cluster \
                 that it is bound to, if any",
                issuer.name
            );
            let hint = "check --context or --keys; pass --source NAME to add a source, or \
                        --replace to take its keys out of service";
            return Err(Problem::new(Reason::Claimed, message, hint));
        };
        let mut upload = Upload::new(input, self.to_json());
        upload.metadata.extend(uid.map(|uid| (UID.to_owned(), uid)));
        upload.metadata.extend(authority.map(|hash| (AUTHORITY.to_owned(), hash)));
        // Keys that expire are renewed by the upload itself, so no earlier verdict stands in for it.
        Ok(upload.over(stored, status.filter(|_| !expires)))
    }

    /// What an API server serves includes keys that it only accepts, and that must stay unpublished.
    fn check_leaves_nodes_alone(&self, status: &Status) -> Result<()> {
        let mut holders = self.keys_in(status).flat_map(|key| &key.sources).chain([&self.name]);
        let Some(node) = holders.find(|source| status.due.contains_key(*source)) else {
            return Ok(());
        };
        let message = format!("the node {node} rotates and publishes its own keys");
        let hint = "leave out --context and --keys, and stop any `keywell keys push --watch`";
        Err(Problem::new(Reason::Claimed, message, hint))
    }
}

/// What a push would take from a source.
#[derive(Debug, Clone, Default)]
struct Held {
    keys: BTreeSet<Fingerprint>,
    cluster: ClusterId,
}

impl Held {
    /// The object may be one that was refused, and the keys in service then show only in the status.
    fn by(source: &str, stored: Option<&Object>, status: Option<&Status>) -> Self {
        let file = stored.and_then(|object| KeyFile::read(&object.body).ok());
        let mut keys: BTreeSet<_> =
            file.iter().flat_map(|file| &file.keys).map(|key| key.fingerprint().clone()).collect();
        for key in status.iter().flat_map(|status| &status.keys) {
            if key.state == KeyState::Revoked {
                keys.remove(&key.fingerprint);
            } else if key.sources.iter().any(|each| each == source) {
                keys.insert(key.fingerprint.clone());
            }
        }
        let metadata = |name| stored?.metadata.get(name).cloned();
        Self { keys, cluster: ClusterId { uid: metadata(UID), authority: metadata(AUTHORITY) } }
    }

    /// The source's cluster once `pushed` replaces these keys, or `None` if they may be another's.
    fn binding_after(self, pushed: &Keys) -> Option<ClusterId> {
        let (old, new) = (self.cluster, pushed.cluster.clone());
        let shares_a_key = pushed.set.keys.iter().any(|key| self.keys.contains(key.fingerprint()));
        let is_same = match (&old.uid, &new.uid) {
            (Some(old), Some(new)) => old == new,
            _ if old == ClusterId::default() && self.keys.is_empty() => true,
            _ => shares_a_key || (old.authority.is_some() && old.authority == new.authority),
        };
        if !is_same {
            return None;
        }
        Some(ClusterId { uid: new.uid.or(old.uid), authority: new.authority.or(old.authority) })
    }
}

pub fn check_takes_uploads(issuer: &Name, source: KeySource) -> Result<()> {
    if matches!(source, KeySource::Upload | KeySource::Url) {
        return Ok(());
    }
    let message = format!("{issuer} takes no uploaded keys, because of its `keys.source`");
    let hint = "leave out --context and --keys, or change that";
    Err(Problem::new(Reason::InvalidInput, message, hint))
}

#[cfg(test)]
mod tests {
    use keywell_model::keys::KeySet;

    use super::*;
    use crate::samples::public_key;

    fn keys(key: usize, uid: &str, authority: &str) -> Keys {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let cluster = ClusterId { uid: known(uid), authority: known(authority) };
        Keys { set: KeySet { keys: vec![public_key(key)] }, cluster }
    }

    fn held(Keys { set, cluster }: Keys) -> Held {
        Held { keys: set.keys.iter().map(|key| key.fingerprint().clone()).collect(), cluster }
    }

    #[test]
    fn a_source_stays_with_its_cluster() {
        let bound = held(keys(0, "uid", "ca"));
        for (why, pushed, is_allowed) in [
            ("its own new key", keys(1, "uid", "new ca"), true),
            ("a rebuilt cluster", keys(0, "other", "ca"), false),
            ("a user who may not read the UID", keys(1, "", "ca"), true),
            ("such a user on another cluster", keys(1, "", "other"), false),
            ("a file with one of its keys", keys(0, "", ""), true),
            ("any other file", keys(1, "", ""), false),
        ] {
            let uid = bound.clone().binding_after(&pushed).and_then(|id| id.uid);
            assert_eq!(uid.as_deref(), is_allowed.then_some("uid"), "{why}");
        }
    }

    #[test]
    fn a_source_that_came_from_a_file_takes_only_a_push_that_shares_a_key() {
        let from_file = || held(keys(0, "", ""));
        let own_cluster = keys(0, "uid", "ca");
        assert_eq!(from_file().binding_after(&own_cluster), Some(own_cluster.cluster));
        assert_eq!(from_file().binding_after(&keys(1, "uid", "ca")), None);
        assert_eq!(from_file().binding_after(&keys(1, "", "")), None);
    }
}
