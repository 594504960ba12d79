//! Making Vault forget a key that has left the key set.
//!
//! Vault fetches the key set again only for a key ID that it does not know, or when the mount's
//! configuration is written. Where that cannot be done after a revocation, keywell's roles on the
//! mount are closed instead. Whoever has the key can forge any claim, so they are closed by address.

use jiff::Timestamp;
use serde_json::{Map, Value};

use super::plan::{Assignment, describe_mount};
use crate::keys::KeyFile;
use crate::state::Holding;
use crate::{Problem, Reason};

/// Reserved addresses, from which no caller comes.
pub(super) const NOWHERE: &str = "240.0.0.0/31";

/// A mount's configuration, as Vault gives it.
pub(super) type Settings = Map<String, Value>;

/// What has happened to the keys since a mount was last seen to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Staleness {
    Fresh,
    Retired,
    Revoked,
}

/// Also returns what the holding is to record, once that has been seen to.
pub(super) fn staleness(
    assignment: &Assignment<'_>,
    held: Option<&Holding>,
) -> (Staleness, Option<Timestamp>) {
    let as_of = held.and_then(|held| held.keys_as_of);
    match assignment.departure.filter(|departure| as_of < Some(departure.at)) {
        None => (Staleness::Fresh, as_of),
        Some(departure) if as_of < departure.revoked_at => (Staleness::Revoked, Some(departure.at)),
        Some(departure) => (Staleness::Retired, Some(departure.at)),
    }
}

/// What to write so that nothing changes.
pub(super) fn same_again(settings: &Settings) -> Settings {
    let mut settings = settings.clone();
    // OpenBao adds `status` to what it was given.
    settings.retain(|name, value| !value.is_null() && name != "status");
    settings
}

/// Why writing this configuration back would lose a part of it.
pub(super) fn obstacle(settings: &Settings) -> Option<&'static str> {
    let obstacles = [
        ("oidc_client_id", "has a client secret, which Vault does not give out"),
        ("provider_config", "has provider settings, which Vault does not give out whole"),
    ];
    let is_set = |name| match settings.get(name) {
        Some(Value::String(text)) => !text.is_empty(),
        Some(Value::Object(members)) => !members.is_empty(),
        _ => false,
    };
    obstacles.into_iter().find(|(name, _)| is_set(*name)).map(|(_, why)| why)
}

/// For a mount that lists its keys and so fetches none: whether one of them is revoked.
pub(super) fn lists_revoked_key(assignment: &Assignment<'_>, settings: &Settings) -> Option<bool> {
    let listed =
        settings.get("jwt_validation_pubkeys")?.as_array().filter(|keys| !keys.is_empty())?;
    let files = listed.iter().filter_map(|pem| KeyFile::read(pem.as_str()?.as_bytes()).ok());
    Some(
        files
            .flat_map(|file| file.keys)
            .any(|key| assignment.revoked.contains_key(key.fingerprint())),
    )
}

pub(super) fn closed_while_listed(mount: &str) -> Problem {
    Problem::new(
        Reason::Foreign,
        format!("the role is closed, since {} lists a revoked key", describe_mount(mount)),
        format!(
            "have its owner take that key out of `jwt_validation_pubkeys` in auth/{mount}/config; the role then reopens"
        ),
    )
}

/// For a role that only the mount's owner can reopen, since keywell cannot see when it is safe.
pub(super) fn closed_for_good(mount: &str, role: &str, obstacle: &str) -> Problem {
    Problem::new(
        Reason::Foreign,
        format!(
            "the role is closed, since {} may still accept a revoked key: its configuration {obstacle}, so keywell cannot write it again",
            describe_mount(mount),
        ),
        format!(
            "have its owner write auth/{mount}/config again, and then run `vault write auth/{mount}/role/{role} role_type=jwt token_bound_cidrs=`"
        ),
    )
}

/// For roles that reopen by themselves.
pub(super) fn closed_meanwhile(mount: &str, cause: Problem) -> Problem {
    let hint = format!(
        "they reopen once Vault can reach the issuer, and the connection may update auth/{mount}/config"
    );
    let object = describe_mount(mount);
    cause
        .about(format_args!(
            "keywell's roles are closed, since {object} may still accept a revoked key"
        ))
        .with_hint(hint)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::party::testing::Scene;
    use crate::party::{Departure, Tenure};

    #[test]
    fn a_revocation_counts_until_it_has_been_seen_to() {
        let at = |second| Timestamp::from_second(second).ok();
        let mut scene = Scene::new("vault", "{}");
        scene.departure = at(20).map(|left| Departure { at: left, revoked_at: at(10) });
        let since = |keys_as_of| {
            let held = Holding { keys_as_of, ..Holding::new("", Tenure::Owned, []) };
            staleness(&scene.at(30), Some(&held))
        };
        assert_eq!(since(None), (Staleness::Revoked, at(20)));
        assert_eq!(since(at(10)), (Staleness::Retired, at(20)));
        assert_eq!(since(at(25)), (Staleness::Fresh, at(25)));
    }

    #[test]
    fn only_a_part_that_is_set_is_an_obstacle() {
        let of = |settings: Value| obstacle(settings.as_object().unwrap());
        assert_eq!(
            of(json!({"oidc_client_id": "", "provider_config": {}, "default_role": "a"})),
            None
        );
        assert!(of(json!({"oidc_client_id": "a"})).is_some());
        assert!(of(json!({"provider_config": {"provider": "azure"}})).is_some());
    }
}
