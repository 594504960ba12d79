//! Reading what lies under `input/<issuer>/`.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};

use crate::keys::holds_private_material;
use crate::layout::{self, Input};
use crate::state::Keyring;
use crate::store::{Bucket, Version};
use crate::{Name, Problem, Result, manifest, text};

pub(super) const MAX_SOURCES: usize = 20;
pub(super) const PRETENDED_VERSION: &str = "preview";
const READS_AT_ONCE: usize = 8;

/// Every version of every input, by path, newest first.
#[derive(Debug, Clone, Default)]
pub(super) struct Listing(BTreeMap<String, Vec<Version>>);

#[derive(Debug, Default)]
pub(super) struct Uploads {
    /// The objects that exist now, by path.
    pub present: BTreeMap<String, Upload>,
    /// Every path that has a version left, deleted or not.
    pub latest_versions: BTreeMap<String, String>,
    /// Versions, current or not, that hold a private key.
    pub private: Vec<(String, Version)>,
    pub scanned: BTreeMap<String, String>,
    /// Why some version could not be read.
    pub problem: Option<Problem>,
}

#[derive(Debug)]
pub(super) struct Upload {
    pub version_id: String,
    pub content: Content,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Content {
    Bytes(Vec<u8>),
    /// It does not matter, or has been accepted already.
    NotNeeded,
    Private,
    /// Whatever was known of the input stays.
    Unreadable,
}

impl Listing {
    pub(super) async fn read(bucket: &Bucket, issuer: &Name) -> Result<Self> {
        let prefix = layout::input_prefix(issuer);
        let mut paths: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for version in bucket.list_versions(&prefix).await? {
            // The S3 console makes an empty object for each folder.
            if let Some(path) =
                version.key.strip_prefix(&prefix).filter(|_| !version.key.ends_with('/'))
            {
                paths.entry(path.to_owned()).or_default().push(version);
            }
        }
        Ok(Self(paths))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The newest version of each path, which may be a delete marker.
    pub(super) fn latest(&self) -> impl Iterator<Item = (&String, &Version)> {
        self.0.iter().filter_map(|(path, versions)| {
            Some((path, versions.iter().find(|version| version.is_latest)?))
        })
    }

    pub(super) fn present(&self) -> impl Iterator<Item = (&String, &Version)> {
        self.latest().filter(|(_, version)| version.size.is_some())
    }

    pub(super) fn has_upload_since(&self, keyring: &Keyring) -> bool {
        self.present().any(|(path, version)| keyring.scanned.get(path) != Some(&version.id))
    }

    /// The versions of `path` that have content.
    pub(super) fn history(&self, path: &str) -> impl Iterator<Item = &Version> + use<'_> {
        self.0.get(path).into_iter().flatten().filter(|version| version.size.is_some())
    }

    /// Reads what `keyring` needs, and searches each version that is new to it for private keys.
    pub(super) async fn fetch(&self, bucket: &Bucket, keyring: &Keyring) -> Uploads {
        let mut uploads = Uploads::default();
        let needed = self.needed(keyring);
        let mut reads = Vec::new();
        for (path, latest) in self.latest() {
            uploads.latest_versions.insert(path.clone(), latest.id.clone());
            let is_needed = needed.contains(&path);
            if latest.size.is_some() {
                let content =
                    if is_needed { Content::Bytes(Vec::new()) } else { Content::NotNeeded };
                uploads
                    .present
                    .insert(path.clone(), Upload { version_id: latest.id.clone(), content });
            }
            let scanned = keyring.scanned.get(path);
            let mut unseen: Vec<_> =
                self.history(path).take_while(|version| Some(&version.id) != scanned).collect();
            if is_needed && !unseen.contains(&latest) {
                unseen.push(latest);
            }
            reads.extend(
                unseen
                    .into_iter()
                    .filter(|version| version.size > Some(0))
                    .map(|version| (path, version)),
            );
            uploads
                .scanned
                .extend(self.history(path).next().map(|newest| (path.clone(), newest.id.clone())));
        }

        let read = async |(path, version)| (path, version, body(bucket, version).await);
        let mut bodies = std::pin::pin!(stream::iter(reads).map(read).buffered(READS_AT_ONCE));
        while let Some((path, version, body)) = bodies.next().await {
            let path: &String = path;
            let content = match body {
                Ok(Some(body)) if holds_private_material(&body) => {
                    uploads.private.push((path.clone(), version.clone()));
                    Content::Private
                }
                Ok(Some(body)) if needed.contains(&path) => Content::Bytes(body),
                Ok(Some(_)) => Content::NotNeeded,
                Ok(None) => Content::Unreadable,
                Err(problem) => {
                    uploads.problem = Some(problem);
                    Content::Unreadable
                }
            };
            if matches!(content, Content::Private | Content::Unreadable) {
                // So that the next run looks at this version again.
                uploads.scanned.remove(path);
            }
            if let Some(upload) = uploads.present.get_mut(path).filter(|_| version.is_latest) {
                upload.content = content;
            }
        }
        uploads
    }

    /// The paths whose content counts. Past the limit on sources, those in use come first.
    fn needed(&self, keyring: &Keyring) -> Vec<&String> {
        let (mut needed, mut sources) = (Vec::new(), Vec::new());
        for (path, version) in self.present() {
            let record = keyring.inputs.get(path);
            let is_accepted = record
                .is_some_and(|record| record.version_id == version.id && record.problem.is_none());
            match Input::parse(path) {
                Some(Input::Manifest) if is_accepted && keyring.manifest.is_some() => {}
                Some(Input::Manifest | Input::Confirm | Input::Destroy) => needed.push(path),
                Some(Input::Keys(source)) => {
                    let is_in_use =
                        is_accepted || keyring.keys.iter().any(|key| key.sources.contains(source));
                    sources.push((!is_in_use, path));
                }
                _ => {}
            }
        }
        sources.sort();
        needed.extend(sources.into_iter().take(MAX_SOURCES).map(|(_, path)| path));
        needed
    }
}

/// Cut one byte past the largest limit, so that the readers can tell that it is too long.
pub(super) async fn body(bucket: &Bucket, version: &Version) -> Result<Option<Vec<u8>>> {
    Ok(bucket.get_version(version, manifest::MAX_BYTES as u64).await?.map(|object| object.body))
}

impl Uploads {
    pub(super) fn bytes(&self, input: Input<'_>) -> Option<&[u8]> {
        match &self.present.get(&input.to_string())?.content {
            Content::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The content of a one-word input, as `echo` or an editor may have saved it.
    pub(super) fn word(&self, input: Input<'_>) -> Option<String> {
        let text = text::decode(self.bytes(input)?);
        Some(text.trim().trim_matches('"').to_owned())
    }

    /// For a preview: as if this had been uploaded.
    pub(super) fn pretend(&mut self, input: Input<'_>, text: &str) {
        let upload = Upload {
            version_id: PRETENDED_VERSION.to_owned(),
            content: Content::Bytes(text.into()),
        };
        self.latest_versions.insert(input.to_string(), upload.version_id.clone());
        self.present.insert(input.to_string(), upload);
    }
}
