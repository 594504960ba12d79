//! When a service account's token is replaced, and which tokens may go.
//!
//! A token's name says when it was issued, and which version of its SSM parameter it is to become.
//! Comparing that with the parameter tells a stored token from one that a crash left unstored,
//! with no record and without reading the secret. The parameter's description names its token, since
//! the versions of a parameter that is made anew start over.

use jiff::Timestamp;
use keywell_model::{Name, Period};

use super::Grafana;
use super::account::Token;
use super::settings::token_parameter;
use crate::party::contract::{Desired, Scope};

/// For this long, SSM may answer as if a write had not happened.
const SSM_LAG: Period = Period::from_secs(10 * 60);

/// The parameter's latest version, as SSM showed it.
#[derive(Debug, Clone)]
pub(crate) struct StoredToken {
    /// What its description calls the token.
    pub name: Option<String>,
    pub version: i64,
    pub written_at: Timestamp,
    /// Whether anyone who may read SSM can read it.
    pub is_exposed: bool,
    /// Whether keywell created the parameter.
    pub is_ours: bool,
}

impl StoredToken {
    /// The identity that it was issued for, at whichever connection.
    pub(super) fn holder(&self) -> Option<Name> {
        self.name.as_ref()?.strip_prefix("keywell-")?.split(' ').nth(1)?.parse().ok()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Chore {
    DeleteOld(u64),
    DeleteUnstored(u64),
    /// The stored token is due to be replaced.
    Renew,
    /// No token that works is stored.
    Restore,
}

#[derive(Debug)]
pub(crate) struct NewToken {
    pub(super) name: String,
    pub(super) seconds_to_live: u64,
    pub(super) parameter: String,
    /// Set if the parameter has to be created.
    pub(super) marker: Option<String>,
    /// Whether the parameter is deleted first, since its old versions would stay exposed.
    pub(super) clears_history: bool,
}

pub(super) struct Rotation<'a> {
    pub scope: &'a Scope<'a>,
    pub identity: &'a Desired<Grafana>,
    pub stored: Option<&'a StoredToken>,
    /// Tokens from until then are being deleted.
    pub cutoff: Option<Timestamp>,
}

/// One of keywell's tokens, with what its name says.
struct Issued<'a> {
    token: &'a Token,
    identity: &'a str,
    version: i64,
    at: Timestamp,
}

impl Rotation<'_> {
    pub(super) fn chores(&self, tokens: &[Token]) -> Vec<Chore> {
        let now = self.scope.now;
        let every = self.identity.grant.settings.rotate_every;
        let half = Period::from_secs(every.as_secs() / 2);
        let ours = tokens.iter().filter_map(|token| issued(self.scope, token));
        let (ours, ended): (Vec<_>, Vec<_>) =
            ours.partition(|issued| Some(issued.at) > self.cutoff);
        let is_named =
            |token: &Token| self.stored.is_some_and(|s| s.name.as_ref() == Some(&token.name));
        let is_for_stored =
            |issued: &Issued<'_>| self.stored.is_some_and(|s| s.version == issued.version);
        let is_later = |issued: &Issued<'_>| self.stored.is_none_or(|s| s.written_at < issued.at);
        let candidates = ours.iter().filter(|issued| is_for_stored(issued) && !is_later(issued));
        let current =
            candidates.map(|issued| issued.token).max_by_key(|token| (is_named(token), token.id));
        let current = current.filter(|token| token.is_revoked != Some(true));
        let age_reaches = |period: Period| {
            current.is_some_and(|token| token.created.is_none_or(|at| period.after(at) <= now))
        };

        let mut chores = Vec::new();
        for issued in ours.iter().filter(|other| current.is_none_or(|own| own.id != other.token.id))
        {
            // It may be in SSM for all that a read shows. Storing another token settles that.
            let may_be_stored =
                is_later(issued) && !is_for_stored(issued) && now < SSM_LAG.after(issued.at);
            // One that has been used was stored, in a parameter that has since been deleted.
            // So was one from before a rename.
            let is_unstored = issued.token.last_used_at.is_none()
                && issued.identity == self.identity.name.as_str()
                && (is_later(issued) || is_for_stored(issued));
            if may_be_stored {
                continue;
            }
            if is_unstored {
                chores.push(Chore::DeleteUnstored(issued.token.id));
            } else if age_reaches(half) {
                chores.push(Chore::DeleteOld(issued.token.id));
            }
        }
        let Some(current) = current else {
            chores.push(if ended.is_empty() { Chore::Restore } else { Chore::Renew });
            return chores;
        };
        // The second test matters once `rotateEvery` has been raised past the token's own life.
        if age_reaches(every)
            || current.has_spent_three_quarters(now)
            || self.stored.is_some_and(|stored| stored.is_exposed)
        {
            chores.push(Chore::Renew);
        } else if !is_named(current) {
            chores.push(Chore::Restore);
        }
        chores
    }

    pub(super) fn new_token(&self) -> NewToken {
        let Self { scope, identity, stored, .. } = self;
        let every = identity.grant.settings.rotate_every.as_secs();
        let clears_history = stored.is_some_and(|stored| stored.is_exposed && stored.is_ours);
        let version = match stored {
            Some(stored) if !clears_history => stored.version + 1,
            _ => 1,
        };
        let issued_at = scope.now.as_millisecond();
        NewToken {
            name: format!("{} {} v{version} {issued_at}", scope.marker, identity.name),
            // Enough for the overlap, and for some missed sweeps.
            seconds_to_live: every + every.max(3600),
            parameter: token_parameter(scope, identity),
            marker: (version == 1).then(|| scope.stack.issuer_marker(scope.issuer)),
            clears_history,
        }
    }
}

/// The IDs of the tokens that keywell made until `cutoff`.
pub(super) fn issued_until(
    scope: &Scope<'_>,
    tokens: &[Token],
    cutoff: Timestamp,
) -> impl Iterator<Item = u64> {
    let ours = tokens.iter().filter_map(|token| issued(scope, token));
    ours.filter(move |issued| issued.at <= cutoff).map(|issued| issued.token.id)
}

/// `None` for a token that someone else made.
fn issued<'t>(scope: &Scope<'_>, token: &'t Token) -> Option<Issued<'t>> {
    match Vec::from_iter(token.name.split(' '))[..] {
        [marker, identity, version, at] if marker == scope.marker => Some(Issued {
            token,
            identity,
            version: version.strip_prefix('v')?.parse().ok()?,
            at: Timestamp::from_millisecond(at.parse().ok()?).ok()?,
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::party::contract::testing::Scene;

    /// The changes at `now`. The parameter and each token are a version and the second at which it
    /// was made. Rotation is every 100 seconds.
    fn changes(now: i64, parameter: Option<(i64, i64)>, made: &[(i64, i64)]) -> Vec<String> {
        let mut scene =
            Scene::new("grafana", serde_json::json!({"app": {"grafana": {"rotateEvery": "100s"}}}));
        scene.now = Timestamp::from_second(now).unwrap();
        let scope = &scene.scope();
        let token = |(id, &(version, at)): (u64, &(i64, i64))| Token {
            id,
            name: format!("{} app v{version} {}", scope.marker, at * 1000),
            created: Timestamp::from_second(at).ok(),
            expiration: None,
            last_used_at: None,
            is_revoked: None,
        };
        let mut tokens: Vec<_> = (1..).zip(made).map(token).collect();
        tokens.push(Token { name: "a person's".to_owned(), ..token((99, &(1, 0))) });
        let stored = parameter.map(|(version, at)| StoredToken {
            name: Some(token((0, &(version, at))).name),
            version,
            written_at: Timestamp::from_second(at).unwrap(),
            is_exposed: false,
            is_ours: true,
        });
        let rotation = Rotation {
            scope,
            identity: &scene.desired()[0],
            stored: stored.as_ref(),
            cutoff: None,
        };
        let words = |chore| match chore {
            Chore::DeleteOld(id) | Chore::DeleteUnstored(id) => format!("delete {id}"),
            Chore::Renew | Chore::Restore => "create".to_owned(),
        };
        rotation.chores(&tokens).into_iter().map(words).collect()
    }

    #[test]
    fn a_token_is_replaced_when_due_and_goes_after_the_overlap() {
        assert!(changes(99, Some((1, 0)), &[(1, 0)]).is_empty());
        assert_eq!(changes(100, Some((1, 0)), &[(1, 0)]), ["create"]);
        assert!(changes(149, Some((2, 100)), &[(1, 0), (2, 100)]).is_empty());
        assert_eq!(changes(150, Some((2, 100)), &[(1, 0), (2, 100)]), ["delete 1"]);
    }

    #[test]
    fn a_read_alone_never_condemns_a_new_token() {
        assert_eq!(changes(1, None, &[(1, 0)]), ["create"]);
        assert_eq!(changes(101, Some((1, 0)), &[(1, 0), (2, 100)]), ["create"]);
        assert_eq!(changes(700, Some((1, 0)), &[(1, 0), (2, 100)]), ["delete 2", "create"]);
    }

    #[test]
    fn a_parameter_that_was_made_anew_gets_a_new_token() {
        assert_eq!(changes(9, Some((1, 5)), &[(1, 0)]), ["create"]);
    }

    #[test]
    fn of_two_tokens_for_one_version_the_stored_one_stays() {
        assert_eq!(changes(9, Some((1, 0)), &[(1, 0), (1, 5)]), ["delete 2"]);
        assert_eq!(changes(9, Some((1, 5)), &[(1, 0), (1, 5)]), ["delete 1"]);
    }
}
