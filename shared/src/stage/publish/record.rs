//! What `publish` remembers of a run: since when each key is served, and when one last left.

use jiff::Timestamp;
use keywell_model::Problem;
use keywell_model::keys::PublicKey;
use keywell_model::state::{Keyring, Leak, Published, Sighting, Versioned};

/// How the issuer stands after a run.
#[derive(Debug, Clone)]
pub(crate) enum Findings {
    /// The anonymous check passed.
    Served,
    Withdrawn,
    Failed(Problem),
}

/// The record that follows `previous`. `stored` has the bucket's keys before the run, if known.
pub(crate) fn record(
    keyring: &Keyring,
    previous: Option<&Published>,
    stored: Option<&[PublicKey]>,
    findings: Findings,
    now: Timestamp,
) -> Published {
    let previous =
        previous.filter(|old| old.keyring.uid == keyring.uid && old.keyring.url == keyring.url);
    let is_served = matches!(findings, Findings::Served);
    let sighting = |key: &PublicKey| {
        // A verifier may have cached the set while the key was missing, so its clock starts again.
        let was_missing = stored.is_some_and(|stored| !stored.contains(key));
        let at = match previous.and_then(|old| old.seen_at(key)) {
            Some(earlier) if !was_missing => earlier,
            _ if is_served => now,
            _ => return None,
        };
        Some((key.kid().to_owned(), Sighting { fingerprint: key.fingerprint().clone(), at }))
    };
    let is_gone = |fingerprint| keyring.public_keys().all(|key| key.fingerprint() != fingerprint);
    let mut seen = previous.iter().flat_map(|old| old.sightings.values());
    let has_left = keyring.revokes_more_than(previous.map(|old| &old.keyring))
        || seen.any(|seen| is_gone(&seen.fingerprint))
        || (is_served && stored.into_iter().flatten().any(|key| is_gone(key.fingerprint())));
    let key_left_at = if has_left { Some(now) } else { previous.and_then(|old| old.key_left_at) };
    Published {
        format: Published::FORMAT,
        keyring: keyring.clone(),
        was_served: is_served || previous.is_some_and(|old| old.was_served),
        sightings: keyring.public_keys().filter_map(sighting).collect(),
        key_left_at: key_left_at.max(keyring.last_revoked_at()),
        leak: leak(keyring, previous, &findings, now),
        withdrawn: matches!(findings, Findings::Withdrawn),
        problem: if let Findings::Failed(problem) = findings { Some(problem) } else { None },
        repairs: previous.map(|old| old.repairs.clone()).unwrap_or_default(),
    }
}

fn leak(
    keyring: &Keyring,
    previous: Option<&Published>,
    findings: &Findings,
    now: Timestamp,
) -> Option<Leak> {
    let revoked_at = keyring.last_leak()?;
    let Some(previous) = previous else {
        // The revocation may be years old, and a lost record must not sign every workload out.
        let lapses_at = keyring.caching.longest.map_or(revoked_at, |age| age.after(revoked_at));
        return Some(Leak { revoked_at, left_at: revoked_at, lapses_at });
    };
    let may_be_served =
        matches!(findings, Findings::Failed(problem) if !problem.reason.serves_no_key());
    let new = Leak { revoked_at, left_at: now, lapses_at: keyring.caching.trusted_at(now) };
    let known = previous.leak.filter(|known| known.revoked_at == revoked_at);
    known.or((!may_be_served).then_some(new))
}
