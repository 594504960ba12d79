//! Whether a parameter that the manifest does not call for may go yet.

use std::collections::BTreeMap;

use keywell_model::state::{Purpose, Secret};
use keywell_model::{Name, Reason};

use super::Progress;
use crate::party;
use crate::stage::register::outputs::{Fate, Output};

impl Progress<'_> {
    /// For a parameter of keywell's that is not among the `desired`.
    pub(super) fn fate(
        &self,
        name: &str,
        purpose: &Purpose,
        desired: &BTreeMap<String, Output>,
    ) -> Fate {
        let is_held = self.problems.iter().any(|it| it.reason == Reason::RemovalHeld);
        if is_held && purpose.secret == Some(Secret::Found) {
            return Fate::Stays;
        }
        let Some((identity, connection)) = purpose.grant() else {
            let resources =
                purpose.connection.as_ref().and_then(|at| self.record.connections.get(at));
            let shared = resources.and_then(|resources| resources.shared.as_ref());
            // After a restore, the record may not know of the object that held ones share.
            return if is_held || shared.is_some_and(|it| !it.outputs.is_empty()) {
                Fate::Stays
            } else {
                Fate::Goes
            };
        };
        if self.issuer.is_occupied(name) {
            // The next holder's secret must not be there while the last one's role can read it.
            let may_go = self.reader_is_ready(identity) && !self.unobserved.contains(connection);
            return if may_go { Fate::Goes } else { Fate::Stays };
        }
        let grant = self.issuer.manifest().and_then(|it| it.grant(identity, connection));
        let Some(grant) = grant else {
            let is_there =
                self.has_object(identity, connection) || self.is_in_doubt(identity, connection);
            return if is_there { Fate::Stays } else { Fate::Goes };
        };
        if party::info(&grant.party).secret_output.is_none() {
            return Fate::Moves;
        }
        // The role has been let at the new parameter in this pass, or an earlier one.
        let readable = self.issuer.custody.get(identity).map(|custody| &custody.readable);
        let mut successors =
            desired.iter().filter(|(_, it)| it.is_secret && it.purpose.grant() == purpose.grant());
        let has_moved = self.is_served(identity, connection)
            && self.reader_is_ready(identity)
            && successors.all(|(name, _)| readable.is_some_and(|it| it.contains(name)));
        if has_moved { Fate::Moves } else { Fate::Stays }
    }

    /// Whether the identity's role, if it has one, may read what the custody says and no more.
    fn reader_is_ready(&self, identity: &Name) -> bool {
        !self.issuer.readers().iter().any(|connection| self.is_in_doubt(identity, connection))
    }
}
