//! Listing a bucket. Keys are asked for URL-encoded, since XML cannot carry a control character.

use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::EncodingType;
use jiff::Timestamp;
use keywell_model::stack::layout::decode_key;
use keywell_model::{Problem, Reason, Result};
use serde::{Deserialize, Serialize};

use super::Bucket;
use crate::io::sdk::SdkResult;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Version {
    pub key: String,
    pub id: String,
    pub is_latest: bool,
    /// `None` for a delete marker.
    pub size: Option<u64>,
    /// S3 cuts this to the second.
    pub modified: Timestamp,
}

/// A place in a listing: after that version, or with none after all versions of the key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub key: String,
    pub version: Option<String>,
}

pub(crate) struct Page {
    /// The versions of one key that have content come newest first.
    pub versions: Vec<Version>,
    pub next: Option<Position>,
}

impl Bucket {
    /// The keys and folders directly under `prefix`.
    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let request = (self.client.list_objects_v2().bucket(&self.name).prefix(prefix))
            .expected_bucket_owner(&self.owner)
            .delimiter("/")
            .encoding_type(EncodingType::Url);
        let mut pages = request.into_paginator().send();
        let mut names = Vec::new();
        while let Some(page) = pages.next().await {
            let page = page.or_cannot(format!("list {prefix}"))?;
            names.extend(page.contents.into_iter().flatten().filter_map(|object| object.key));
            names.extend(page.common_prefixes.into_iter().flatten().filter_map(|dir| dir.prefix));
        }
        Ok(names.iter().map(|name| decode_key(name)).collect())
    }

    /// The newest version of every key under `prefix`, and the older ones that share its page.
    /// However long a key's history is, it so costs one request.
    pub(crate) async fn recent_versions(&self, prefix: &str) -> Result<Vec<Version>> {
        const MAX_PAGES: usize = 50;
        let (mut versions, mut after) = (Vec::new(), None);
        for _ in 0..MAX_PAGES {
            let page = self.versions(prefix, after.as_ref()).await?;
            versions.extend(page.versions);
            match page.next {
                Some(Position { key, .. }) => after = Some(Position { key, version: None }),
                None => return Ok(versions),
            }
        }
        Err(Problem::new(
            Reason::LimitExceeded,
            format!("{prefix} holds too many objects to list in {MAX_PAGES} requests"),
            "delete those that are no inputs, with all their versions",
        ))
    }

    pub(crate) async fn versions(&self, prefix: &str, after: Option<&Position>) -> Result<Page> {
        let request = (self.client.list_object_versions().bucket(&self.name).prefix(prefix))
            .expected_bucket_owner(&self.owner)
            .encoding_type(EncodingType::Url)
            .set_key_marker(after.map(|after| after.key.clone()))
            .set_version_id_marker(after.and_then(|after| after.version.clone()));
        let page = Box::pin(request.send()).await.or_cannot(format!("list {prefix}"))?;
        let objects = page.versions.into_iter().flatten().filter_map(|object| {
            let size = object.size.and_then(|size| size.try_into().ok()).or(Some(0));
            version(object.key, object.version_id, object.is_latest, size, object.last_modified)
        });
        let markers = page.delete_markers.into_iter().flatten().filter_map(|marker| {
            version(marker.key, marker.version_id, marker.is_latest, None, marker.last_modified)
        });
        let next = page.next_key_marker.filter(|_| page.is_truncated == Some(true));
        Ok(Page {
            versions: objects.chain(markers).collect(),
            next: next.map(|key| Position {
                key: decode_key(&key),
                version: page.next_version_id_marker,
            }),
        })
    }
}

fn version(
    key: Option<String>,
    id: Option<String>,
    is_latest: Option<bool>,
    size: Option<u64>,
    modified: Option<DateTime>,
) -> Option<Version> {
    let modified = modified.and_then(|at| Timestamp::from_second(at.secs()).ok());
    Some(Version {
        key: decode_key(&key?),
        id: id?,
        is_latest: is_latest == Some(true),
        size,
        modified: modified.unwrap_or(Timestamp::MAX),
    })
}
