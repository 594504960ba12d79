//! The sources of nodes that rotate their own keys: their due dates, and their leaks. Pure.

use std::collections::BTreeSet;

use keywell_model::keys::{Fingerprint, Terms};
use keywell_model::stack::layout::Input;

use super::draft::Draft;
use super::uploads::Uploads;

impl Draft {
    /// Comes after the offers, so that it knows which files are refused and who holds each key.
    pub(super) fn take_terms(&mut self, uploads: &Uploads) {
        let last_dates = std::mem::take(&mut self.keyring.due);
        let mut leaked = BTreeSet::new();
        for path in uploads.present.keys() {
            let Some(input @ Input::Keys(source)) = Input::parse(path) else { continue };
            let file = uploads.bytes(input).filter(|_| !self.refusals.contains_key(path));
            let due = match file.map(Terms::read) {
                Some(Ok(terms)) => terms.map(|terms| {
                    leaked.extend(terms.leaked);
                    terms.due
                }),
                Some(Err(_)) | None => last_dates.get(source).copied(),
            };
            self.keyring.due.extend(due.map(|due| (source.to_owned(), due)));
        }
        leaked.retain(|key| self.is_let_go(key));
        self.keyring.revoke(leaked, self.now);
    }

    /// Whether it is a cluster's key that the issuer has or had, and that no source holds.
    fn is_let_go(&self, leaked: &Fingerprint) -> bool {
        match self.keyring.keys.iter().find(|key| key.public.fingerprint() == leaked) {
            Some(key) => key.sources.is_empty() && key.kms_arn.is_none(),
            None => self.keyring.retired.contains(leaked),
        }
    }
}
