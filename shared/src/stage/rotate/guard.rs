//! Manifests that are more often a slip than meant, and so wait for a confirmation.

use std::collections::BTreeSet;

use keywell_model::manifest::{KeySource, Manifest};
use keywell_model::stack::layout::Input;
use keywell_model::state::Phase;
use keywell_model::text::join;
use keywell_model::{Problem, Reason};

use super::draft::Draft;
use super::edit::Edit;

/// More objects than this go at once only with a confirmation, as do all.
const MAX_UNCONFIRMED_REMOVALS: usize = 5;

impl Draft {
    /// Why `manifest` needs a confirmation, if it does.
    pub(super) fn hold(&self, manifest: &Manifest) -> Option<Problem> {
        let edit = Edit::new(self, manifest);
        let causes =
            [mass_removal(&edit), self.source_change(manifest), self.sooner_expiry(manifest)]
                .into_iter()
                .flatten();
        let causes = Vec::from_iter(
            doubtful_renames(&edit).into_iter().chain(unstated_moves(&edit)).chain(causes),
        );
        let hint = format!(
            "if you mean it, run `keywell apply --allow-removal`, or upload the manifest's version ID as {}",
            Input::Confirm.key(&self.keyring.name),
        );
        let message = format!("the manifest {}", causes.join("; and it "));
        (!causes.is_empty()).then(|| Problem::new(Reason::RemovalHeld, message, hint))
    }

    /// A cluster that is meant to last may not have pushed for months.
    fn sooner_expiry(&self, manifest: &Manifest) -> Option<String> {
        let new = manifest.keys.expire_after?;
        let (old, has_keys) = match self.keyring.manifest() {
            Some(old) => (old.keys.expire_after, !self.keyring.keys.is_empty()),
            None => (self.traces.expire_after, self.keyring.pinned),
        };
        (has_keys && old.is_none_or(|old| new < old)).then(|| {
            format!(
                "sets `keys.expireAfter`, which removes every key that is not pushed within {new}"
            )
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

/// An object that moves to another connection counts, since its ID does not move with it.
fn mass_removal(edit: &Edit<'_>) -> Option<String> {
    let (count, before) = (edit.removed.len(), edit.before.len());
    let is_all =
        count == before && edit.removed.iter().any(|object| edit.moves_of(object).next().is_none());
    (count > MAX_UNCONFIRMED_REMOVALS || is_all)
        .then(|| format!("removes {count} of {before} objects: {}", join(&edit.removed)))
}

/// A `connection` line that is lost in an edit would put the object at another account or server.
fn unstated_moves(edit: &Edit<'_>) -> impl Iterator<Item = String> {
    edit.removed.iter().filter_map(|old| {
        let mut grants =
            edit.moves_of(old).filter_map(|it| edit.manifest.grant(&it.identity, &it.connection));
        let default = grants.find(|grant| !grant.names_connection())?.connection();
        Some(format!(
            "moves {old} to {default} by naming no connection: to keep it, write `connection: {}`",
            old.connection
        ))
    })
}

/// What looks like a rename, and would lose the objects.
fn doubtful_renames(edit: &Edit<'_>) -> Vec<String> {
    let pairs = BTreeSet::from_iter(edit.look_alikes().into_iter().map(|it| (it.former, it.heir)));
    let look_alikes = pairs.into_iter().map(|(old, new)| {
        let remedy = if edit.keeps(&old) {
            format!("name them in {new}'s `adopt`")
        } else {
            format!("give {new} `renamedFrom: {old}`")
        };
        format!("replaces objects of {old} with new ones of {new} for the same subject: to keep their IDs, {remedy}")
    });
    let mut causes = Vec::from_iter(look_alikes);
    let gone = join(edit.removed_identities());
    for (new, identity) in &edit.manifest.identities {
        let Some(old) = &identity.renamed_from else { continue };
        if edit.removed.iter().any(|object| object.identity == *old) && edit.had(new) {
            causes.push(format!("renames {old} to {new}, which has objects of its own"));
        } else if !edit.had(old) && !edit.had(new) && !gone.is_empty() {
            causes.push(format!(
                "removes {gone}, and has `renamedFrom: {old}`, which names no identity"
            ));
        }
    }
    causes
}

#[cfg(test)]
mod tests;
