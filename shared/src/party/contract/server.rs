//! Whether a connection still leads to where the issuer's objects are. Anywhere else they would seem
//! to be gone, and go on trusting unseen.

use keywell_model::stack::layout::Input;
use keywell_model::{Name, Problem, Reason, Result};

use super::{Observed, Planner, Scope};

pub(crate) fn check_party(scope: &Scope<'_>, party: &Name) -> Result<()> {
    match &scope.recorded.party {
        Some(other) if other != party && !scope.recorded.is_empty() => Err(refusal(
            scope,
            &format!("the connection is to {party}, and the issuer still has objects at {other}"),
        )),
        _ => Ok(()),
    }
}

/// `server` is what the party [calls](super::Party::server) the one that was observed.
pub(crate) fn check_server<P: Planner>(
    scope: &Scope<'_>,
    server: Option<&str>,
    observed: &Observed<P>,
) -> Result<()> {
    let recorded = scope.recorded;
    if recorded.server.as_deref() == server || recorded.is_empty() || P::recognises(scope, observed)
    {
        return Ok(());
    }
    let message = "the connection leads to another server than before, which has none of the issuer's objects";
    Err(refusal(scope, message))
}

fn refusal(scope: &Scope<'_>, message: &str) -> Problem {
    let hint = format!(
        "point it back, and give the new server a connection of its own; or, to leave the objects behind, upload an empty {}",
        Input::Abandon(scope.connection.as_str()).key(scope.issuer),
    );
    Problem::new(Reason::OtherServer, message, hint)
}
