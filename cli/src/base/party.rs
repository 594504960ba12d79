//! Connections whose party is not known.

use std::collections::BTreeSet;

use keywell_model::state::Status;
use keywell_model::{Name, Problem, Reason};
use keywell_shared::party::Kind;

/// Why each connection that [`Kind::of`] cannot place is left out of what is worked out by party.
pub fn unknown_parties(status: &Status) -> impl Iterator<Item = (&Name, Problem)> {
    let connections: BTreeSet<_> = status.outputs.values().flat_map(|each| each.keys()).collect();
    connections.into_iter().filter(|name| Kind::of(status, name).is_none()).map(|name| {
        let (why, hint) = match status.parties.get(name) {
            Some(_) => ("this CLI does not know", "use the CLI of the stack's own release"),
            None => ("the status does not name", "upgrade the stack, or wait for its next sweep"),
        };
        let message = format!("{why} the party of the connection `{name}`");
        (name, Problem::new(Reason::InvalidStack, message, hint))
    })
}
