//! Looking outside the control bucket, for when all of it has been emptied or restored.

use std::collections::BTreeSet;

use keywell_model::keys::discovery;
use keywell_model::stack::layout;
use keywell_model::state::Keyring;
use keywell_model::{Name, Result};

use super::Rotate;
use super::draft::Draft;
use super::guard::Traces;
use super::site::Location;
use crate::io::cache::Freshness;

impl Rotate {
    /// Zero if it cannot be read: a key change must go on, and `publish` makes the same check.
    pub(super) async fn served_generation(&self, keyring: &Keyring) -> u64 {
        let Some(site) = keyring.site.as_ref().filter(|_| keyring.pinned) else {
            return 0;
        };
        let key_set = self.control.bucket.sibling(&site.bucket).get(&site.key_set_key).await;
        key_set.ok().flatten().map_or(0, |object| {
            keyring.generation_of(&object.body, object.headers.stamp.as_deref())
        })
    }

    /// An issuer that was ever served has its URL and its identities' outputs in SSM.
    pub(super) async fn read_traces(&self, draft: &mut Draft, freshness: Freshness) -> Result<()> {
        let path = layout::issuer_parameters(&self.env.stack.name, &draft.keyring.name);
        let mut values = self.secrets().parameters.values_under(&path).await?;
        let Some(url) = values.remove(&format!("{path}/url")) else {
            return Ok(());
        };
        draft.keyring.url.get_or_insert(url);
        draft.keyring.pinned = true;
        let identity = |name: &String| Some(layout::owner_of_output(&path, name)?.0);
        let has_kms_keys = self.has_marked_keys(&draft.keyring.name, freshness).await;
        draft.traces = Traces {
            identities: values.keys().filter_map(identity).collect(),
            // KMS being down must neither stop a revocation nor let a held manifest through.
            has_kms_keys: has_kms_keys.unwrap_or(true),
        };
        Ok(())
    }

    /// The issuers that have been served, and not destroyed since.
    pub(super) async fn issuers_in_ssm(&self) -> Result<BTreeSet<Name>> {
        let path = layout::issuers_path(&self.env.stack.name);
        let names = self.secrets().parameters.values_under(&path).await?.into_keys();
        let issuer = |name: String| {
            name.strip_prefix(&path)?.strip_prefix('/')?.strip_suffix("/url")?.parse().ok()
        };
        Ok(names.filter_map(issuer).collect())
    }

    /// With no manifest to name the path, so that a revocation still reaches the documents.
    pub(super) async fn find_documents(&self, draft: &mut Draft) -> Result<()> {
        let (name, url) = (draft.keyring.name.clone(), draft.keyring.url.clone());
        let paths = match &url {
            Some(url) => discovery::possible_paths(url).collect(),
            None => vec![name.as_str()],
        };
        for path in paths {
            match self.locate(&name, path, false, url.as_deref()).await? {
                Ok(found @ Location { is_occupied: true, .. })
                    if url.as_ref().is_none_or(|url| *url == found.url) =>
                {
                    draft.settle_at(found);
                    break;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
