//! Manifests that are more often a slip than meant, and so wait for a confirmation.

use std::collections::BTreeSet;

use keywell_model::manifest::{KeySource, Manifest};
use keywell_model::stack::layout::Input;
use keywell_model::state::Phase;
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason};

use super::draft::Draft;

/// More removals than this at once need a confirmation, as does removing all.
const MAX_UNCONFIRMED_REMOVALS: usize = 5;

impl Draft {
    /// Why `manifest` needs a confirmation, if it does.
    pub(super) fn hold(&self, manifest: &Manifest) -> Option<Problem> {
        let causes = [self.mass_removal(manifest), self.source_change(manifest)];
        let causes = Vec::from_iter(causes.into_iter().flatten());
        let hint = format!(
            "if you mean it, run `keywell apply --allow-removal`, or upload the manifest's version ID as {}",
            Input::Confirm.key(&self.keyring.name),
        );
        let message = format!("the manifest {}", causes.join("; and it "));
        (!causes.is_empty()).then(|| Problem::new(Reason::RemovalHeld, message, hint))
    }

    fn mass_removal(&self, manifest: &Manifest) -> Option<String> {
        let before =
            self.keyring.manifest().map_or_else(|| self.traces.identities.clone(), granted);
        let removed = &before - &granted(manifest);
        let is_many =
            removed.len() > MAX_UNCONFIRMED_REMOVALS || (removed == before && !removed.is_empty());
        is_many.then(|| {
            format!("removes {} of {} identities: {}", removed.len(), before.len(), join(&removed))
        })
    }

    /// A manifest that is cut short says `upload`, by saying nothing.
    fn source_change(&self, manifest: &Manifest) -> Option<String> {
        let old = self.keyring.source().or(self.traces.has_kms_keys.then_some(KeySource::Kms))?;
        let new = manifest.keys.source;
        let is_undo = new == KeySource::Kms
            && self.keyring.kms_key(Phase::Current).or(self.keyring.kms_key(Phase::Next)).is_some();
        (old != new && self.keyring.pinned && !is_undo)
            .then(|| format!("changes `keys.source` from {old} to {new}, which replaces the keys"))
    }
}

fn granted(manifest: &Manifest) -> BTreeSet<Name> {
    let identities = manifest.identities.iter();
    let granted = identities.filter(|(_, identity)| identity.grants.iter().next().is_some());
    granted.map(|(name, _)| name.clone()).collect()
}
