//! A cluster whose nodes rotate their own keys.

use keywell_model::Result;

use super::check::{Check, Outcome};
use crate::base::Roster;

const NAME: &str = "original key";

/// A key that is only accepted can still ask for tokens that a published one signs.
pub fn examine(roster: Result<Roster>) -> Option<Check> {
    let roster = match roster {
        Ok(roster) => roster,
        Err(problem) => return Some(Check::unchecked(NAME, problem)),
    };
    match roster.keeper_of_original() {
        Some(keeper) => {
            let message = format!("the API servers still accept it, since {keeper}");
            Some(Check::new(Outcome::Wait, NAME, message, keeper.hint()))
        }
        None if roster.nodes.is_empty() => None,
        None => Some(Check::pass(NAME, "no node signs with it, or keeps it")),
    }
}
