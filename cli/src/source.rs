//! Public keys from a cluster or a file, and the named source that they are uploaded as.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use keywell_model::keys::{Fingerprint, KeyFile, KeySet};
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{KeyState, Status};
use keywell_model::{Name, Problem, Reason, Result};

use crate::cluster::{Cluster, ClusterId};
use crate::files;
use crate::stack::{Object, Stack};
use crate::ui::Ui;
use crate::upload::Upload;

/// The S3 metadata that binds a source to its cluster.
const UID: &str = "cluster-uid";
const AUTHORITY: &str = "cluster-ca";

/// Where keys come from, and which source they become.
#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("origin")))]
pub(crate) struct SourceArgs {
    /// Take the public keys from this kubeconfig context's cluster
    #[arg(long, value_name = "NAME", group = "origin")]
    pub context: Option<String>,
    /// Take them from a JWKS, JWK or PEM file, or - for stdin; private halves stay here
    #[arg(long, value_name = "FILE", group = "origin")]
    pub keys: Option<PathBuf>,
    /// The source to upload them as; the keys of all sources are published
    #[arg(long, value_name = "NAME", default_value = "cluster", requires = "origin")]
    #[arg(value_parser = parse_name)]
    pub source: String,
    /// Replace all of the source's keys, as for a rebuilt cluster; client IDs stay
    #[arg(long, requires = "origin")]
    pub replace: bool,
}

impl SourceArgs {
    /// `None` if no flag says from where.
    pub(crate) async fn fetch(&self, ui: &Ui) -> Result<Option<Keys>> {
        match (&self.context, &self.keys) {
            (Some(context), _) => Keys::of_cluster(context).await.map(Some),
            (None, Some(path)) => Keys::in_file(ui, path).map(Some),
            (None, None) => Ok(None),
        }
    }
}

/// Keys that may leave this machine: the type has no room for a private half.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Keys {
    pub set: KeySet,
    /// Empty for a file.
    pub cluster: ClusterId,
}

impl Keys {
    pub(crate) async fn of_cluster(context: &str) -> Result<Self> {
        let cluster = Cluster::open(context).await?;
        let file = KeyFile::read(&cluster.key_set().await?);
        let file = file.map_err(|problem| problem.about(format_args!("context `{context}`")))?;
        Ok(Self { set: KeySet { keys: file.keys }, cluster: cluster.id().await? })
    }

    pub(crate) fn in_file(ui: &Ui, path: &Path) -> Result<Self> {
        let name = files::name(path);
        let file = KeyFile::read(&files::read(path)?).map_err(|problem| problem.about(&name))?;
        for note in &file.notes {
            ui.warn(format!("{name}: {note}"));
        }
        if file.had_private {
            ui.note(format!("{name} holds private keys; only their public halves are used."));
        }
        Ok(Self { set: KeySet { keys: file.keys }, cluster: ClusterId::default() })
    }

    pub(crate) fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self.set))
    }

    /// Readies the upload, unless the source belongs to another cluster and `replace` is off.
    pub(crate) async fn prepare<'a>(
        &self,
        stack: &Stack,
        issuer: &Name,
        status: Option<&Status>,
        source: &'a str,
        replace: bool,
    ) -> Result<Upload<'a>> {
        let input = Input::Keys(source);
        let stored = stack.read(&input.key(issuer)).await?;
        let held =
            if replace { Held::default() } else { Held::by(source, stored.as_ref(), status) };
        let ClusterId { uid, authority } = self.binding_after(held).ok_or_else(|| {
            Problem::new(
                Reason::Claimed,
                format!(
                    "source `{source}` of {issuer} has none of these keys, and they are not from the \
                     cluster that it is bound to, if any"
                ),
                "check --context or --keys; pass --source NAME to add a source, or --replace to take \
                 its keys out of service",
            )
        })?;
        let metadata = [(UID, uid), (AUTHORITY, authority)].into_iter();
        let metadata: HashMap<_, _> =
            metadata.filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        Ok(Upload::new(input, self.to_json()).with_metadata(metadata).over(stored, status))
    }

    /// The source's cluster once these keys replace what it holds, or `None` if they may be another's.
    fn binding_after(&self, held: Held) -> Option<ClusterId> {
        let (old, new) = (held.cluster, self.cluster.clone());
        let shares_a_key = self.set.keys.iter().any(|key| held.keys.contains(key.fingerprint()));
        let is_same = match (&old.uid, &new.uid) {
            (Some(old), Some(new)) => old == new,
            _ if old == ClusterId::default() && held.keys.is_empty() => true,
            _ => shares_a_key || (old.authority.is_some() && old.authority == new.authority),
        };
        is_same.then(|| ClusterId {
            uid: new.uid.or(old.uid),
            authority: new.authority.or(old.authority),
        })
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
        let [uid, authority] = [UID, AUTHORITY].map(|name| stored?.metadata.get(name).cloned());
        Self { keys, cluster: ClusterId { uid, authority } }
    }
}

pub(crate) fn check_takes_uploads(issuer: &Name, source: KeySource) -> Result<()> {
    if matches!(source, KeySource::Upload | KeySource::Url) {
        return Ok(());
    }
    let message = format!("{issuer} takes no uploaded keys, because of its `keys.source`");
    Err(Problem::new(
        Reason::InvalidInput,
        message,
        "leave out --context and --keys, or change that",
    ))
}

/// Wider than a DNS label, since a source is often named after a node or a file.
fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_valid = text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_allowed);
    is_valid.then(|| text.to_owned()).ok_or("use up to 63 letters, digits, `-`, `_` and `.`")
}

#[cfg(test)]
mod tests {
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
            let binding = pushed.binding_after(bound.clone());
            assert_eq!(
                binding.and_then(|id| id.uid).as_deref(),
                is_allowed.then_some("uid"),
                "{why}"
            );
        }
    }

    #[test]
    fn a_source_that_came_from_a_file_takes_only_a_push_that_shares_a_key() {
        let from_file = || held(keys(0, "", ""));
        let own_cluster = keys(0, "uid", "ca");
        assert_eq!(own_cluster.binding_after(from_file()), Some(own_cluster.cluster));
        assert_eq!(keys(1, "uid", "ca").binding_after(from_file()), None);
        assert_eq!(keys(1, "", "").binding_after(from_file()), None);
    }
}
