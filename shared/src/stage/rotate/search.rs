//! Searching what was uploaded for private keys, which must not stay in the bucket.

use std::ops::Range;
use std::pin::pin;

use futures_util::{StreamExt, stream};
use jiff::SignedDuration;
use keywell_model::keys::holds_private_material;
use keywell_model::stack::layout::INPUT_PREFIX;
use keywell_model::{Problem, Result, manifest};

use super::Rotate;
use crate::io::bucket::{Bucket, Position, Version};
use crate::io::metrics::Metric;
use crate::stage::sweep::Bookmark;

pub(super) const READS_AT_ONCE: usize = 8;
/// One byte past the largest limit, so that the readers can tell that an input is too long.
const WINDOW: u64 = manifest::MAX_BYTES as u64 + 1;
/// Windows overlap by more than the longest key, and start at even bytes for UTF-16's sake.
const STRIDE: u64 = manifest::MAX_BYTES as u64 - 32 * 1024;
/// Up to this size an upload's own event has it searched whole.
pub(super) const LARGE: u64 = 16 << 20;
/// S3 dates a version by the start of its upload, in whole seconds.
const DATE_SLACK: SignedDuration = SignedDuration::from_secs(5);
/// By then the bucket's lifecycle rule has aborted any upload in parts.
const LONGEST_UPLOAD: SignedDuration = SignedDuration::from_hours(72);

/// The start of a version: all of it, if it can be a valid input. `None` if it is gone.
pub(super) async fn head(bucket: &dyn Bucket, version: &Version) -> Result<Option<Vec<u8>>> {
    bucket.get_part(version, window(0)).await
}

/// Searches past the [`head`], from `offset` on, which it moves along.
pub(super) async fn tail_is_private(
    bucket: &dyn Bucket,
    version: &Version,
    offset: &mut u64,
) -> Result<bool> {
    while version.size > Some(window(*offset).end) {
        let part = bucket.get_part(version, window(*offset + STRIDE)).await?;
        if part.is_some_and(|part| holds_private_material(&part)) {
            return Ok(true);
        }
        *offset += STRIDE;
    }
    Ok(false)
}

fn is_new(version: &Version, bookmark: &Bookmark) -> bool {
    let age = bookmark.since.duration_since(version.modified);
    match version.size {
        None | Some(0) => false,
        Some(..=LARGE) => !age.is_positive(),
        Some(_) => age <= LONGEST_UPLOAD && !bookmark.large.contains_key(&version.id),
    }
}

fn window(offset: u64) -> Range<u64> {
    offset..offset + WINDOW
}

impl Rotate {
    /// Searches the versions under `input/` that `bookmark` has not been through. It may be
    /// dropped at any point, and then goes on from there.
    pub(super) async fn search_inputs(&self, bookmark: &mut Bookmark) -> Result<()> {
        let bucket = &*self.env.control.bucket;
        bookmark.next_since.get_or_insert_with(|| self.env.now() - DATE_SLACK);
        let mut problems = Vec::new();
        loop {
            let page = bucket.versions(INPUT_PREFIX, bookmark.after.as_ref()).await;
            if page.as_ref().is_err_and(|problem| !problem.reason.is_transient()) {
                // The position may be the cause, so the next sweep starts over.
                bookmark.after = None;
            }
            let page = page?;
            let new =
                Vec::from_iter(page.versions.iter().filter(|version| is_new(version, bookmark)));
            let read = async |version| (version, head(bucket, version).await);
            let heads = stream::iter(new).map(read);
            let mut heads = pin!(heads.buffered(READS_AT_ONCE));
            let mut has_deleted = false;
            while let Some((version, head)) = heads.next().await {
                match self.delete_if_private(version, head, bookmark).await {
                    // A deleted version is no place to go on from.
                    Ok(true) => has_deleted = true,
                    outcome => {
                        let (key, id) = (version.key.clone(), version.id.clone());
                        bookmark.after = Some(Position { key, version: Some(id) });
                        if let Err(problem) = outcome {
                            bookmark.next_since = bookmark.next_since.min(Some(version.modified));
                            problems.push(problem);
                        } else if version.size > Some(LARGE) {
                            bookmark.large.insert(version.id.clone(), version.modified);
                        }
                    }
                }
            }
            match page.next {
                None => break,
                Some(_) if has_deleted => {}
                next => bookmark.after = next,
            }
        }
        bookmark.since = bookmark.next_since.take().unwrap_or(bookmark.since);
        bookmark.large.retain(|_, date| bookmark.since.duration_since(*date) <= LONGEST_UPLOAD);
        (bookmark.after, bookmark.within) = (None, None);
        Problem::fail_on_any(problems)
    }

    pub(super) async fn delete_if_private(
        &self,
        version: &Version,
        head: Result<Option<Vec<u8>>>,
        bookmark: &mut Bookmark,
    ) -> Result<bool> {
        let Some(head) = head? else {
            return Ok(false);
        };
        bookmark.within.take_if(|(id, _)| *id != version.id);
        let (_, offset) = bookmark.within.get_or_insert((version.id.clone(), 0));
        let is_private = holds_private_material(&head)
            || tail_is_private(&*self.env.control.bucket, version, offset).await?;
        if is_private {
            self.delete_private(version).await?;
        }
        Ok(is_private)
    }

    /// The alarm comes first, so that no crash can delete the evidence unannounced.
    pub(super) async fn delete_private(&self, version: &Version) -> Result<()> {
        Metric::PrivateKeyUploads.emit(&self.env.stack, 1);
        tracing::error!(
            security_event = "private_key_uploaded",
            version.key,
            version.id,
            "a private key was uploaded"
        );
        self.env.control.bucket.delete_version(version).await
    }
}
