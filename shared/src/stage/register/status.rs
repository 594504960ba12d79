//! The status: all three stages' records, told for a user.

use jiff::Timestamp;

use super::outputs;
use crate::layout::Input;
use crate::manifest::{Identity, KeySource, Manifest};
use crate::stack::Stack;
use crate::state::{
    Condition, ConditionType, InputStatus, Key, KeyState, KeyStatus, Keyring, Lifecycle, Outputs,
    Phase, Published, Registered, Status, Versioned,
};
use crate::{Name, Problem, Reason, Result, issuer};

pub(super) fn build(
    stack: &Stack,
    published: &Published,
    registered: &Registered,
    previous: Option<&Status>,
    now: Timestamp,
) -> Status {
    let keyring = &published.keyring;
    let manifest = keyring.manifest();
    let verdicts = [
        (ConditionType::Accepted, accepted(keyring)),
        (ConditionType::KeysReady, keys_ready(published)),
        (ConditionType::Published, served(published)),
        (ConditionType::Registered, trusted(keyring, registered)),
    ];
    let conditions = verdicts.map(|(kind, verdict)| condition(kind, verdict, previous, now));
    let inputs = keyring.inputs.iter().map(|(path, input)| {
        let problem = input.problem.as_ref();
        let status = InputStatus {
            version_id: input.version_id.clone(),
            accepted: problem.is_none(),
            reason: problem.map(|problem| problem.reason),
            message: problem.map(|problem| problem.message.clone()),
            hint: problem.map(|problem| problem.hint.clone()),
        };
        (path.clone(), status)
    });
    let identities = manifest.iter().flat_map(|manifest| &manifest.identities);
    let mut repairs = [&published.repairs[..], &registered.repairs].concat();
    repairs.sort_by_key(|repair| repair.at);
    Status {
        format: Status::FORMAT,
        name: keyring.name.clone(),
        uid: keyring.uid.clone(),
        url: keyring.url.clone(),
        generation: keyring.generation,
        ready: conditions.iter().all(|condition| condition.status),
        lifecycle: keyring.lifecycle,
        key_source: manifest.map(|manifest| manifest.keys.source),
        inputs: inputs.collect(),
        keys: keys(published),
        subjects: identities.map(|(name, identity)| (name.clone(), identity.subject())).collect(),
        outputs: values(registered),
        parameters: manifest.map(|manifest| parameter_names(stack, manifest)).unwrap_or_default(),
        provider_arn: outputs::provider_arn(&registered.connections).map(str::to_owned),
        conditions: conditions.into(),
        warnings: keyring.warnings.clone(),
        repairs,
    }
}

/// Whether all that is amiss is that a new KMS issuer's first key waits out `publishAhead`.
pub(super) fn awaits_first_signer(published: &Published, status: &Status) -> bool {
    let keyring = &published.keyring;
    let mut others = status.conditions.iter().filter(|each| each.kind != ConditionType::KeysReady);
    keyring.source() == Some(KeySource::Kms)
        && keyring.key_problem.is_none()
        && !keyring.kms.signer_lost
        && others.all(|each| each.status)
}

fn condition(
    kind: ConditionType,
    verdict: Result<String>,
    previous: Option<&Status>,
    now: Timestamp,
) -> Condition {
    let status = verdict.is_ok();
    let mut earlier = previous.iter().flat_map(|previous| &previous.conditions);
    let unchanged = earlier.find(|old| old.kind == kind && old.status == status);
    let (reason, message, hint) = match verdict {
        Ok(message) => (format!("{kind:?}"), message, None),
        Err(Problem { reason, message, hint }) => (reason.to_string(), message, Some(hint)),
    };
    Condition {
        kind,
        status,
        reason,
        message,
        hint,
        last_transition_time: unchanged.map_or(now, |old| old.last_transition_time),
    }
}

fn accepted(keyring: &Keyring) -> Result<String> {
    match keyring.lifecycle {
        Lifecycle::Active => {}
        Lifecycle::Destroying => return Err(destroying("the issuer is being destroyed")),
        Lifecycle::Destroyed => return Err(no_manifest(keyring)),
    }
    let refusals =
        keyring.inputs.iter().filter_map(|(path, input)| Some(input.problem.clone()?.about(path)));
    match Problem::merge(refusals) {
        Some(problem) => Err(problem),
        None if keyring.inputs.contains_key(&Input::Manifest.to_string()) => {
            Ok("every input is accepted".to_owned())
        }
        None => Err(no_manifest(keyring)),
    }
}

fn keys_ready(published: &Published) -> Result<String> {
    let keyring = &published.keyring;
    let source = keyring.manifest().ok_or_else(|| no_manifest(keyring))?.keys.source;
    keyring.key_problem.clone().map_or(Ok(()), Err)?;
    match (source, keyring.kms_key(Phase::Current)) {
        (KeySource::External, _) => Ok("the issuer keeps its own keys".to_owned()),
        (KeySource::Kms, Some(key)) => Ok(format!("{} signs", key.public.kid())),
        (KeySource::Kms, None) => {
            let message =
                match keyring.kms_key(Phase::Next).and_then(|key| changes_at(published, key)) {
                    Some(at) => format!("no key signs until the first sweep after {at:.0}"),
                    None => "no key signs until one has been served for `publishAhead`".to_owned(),
                };
            Err(Problem::new(
                Reason::Pending,
                message,
                "wait; verifiers need that time to fetch the key",
            ))
        }
        _ if keyring.has_cluster_key() => Ok("the issuer has a current key".to_owned()),
        _ if keyring.keys.iter().any(|key| key.kms_arn.is_some()) => Err(Problem {
            message: format!(
                "the source `{source}` has given no key, and the KMS keys stay until it does"
            ),
            ..issuer::no_keys()
        }),
        _ if keyring.pinned => Err(Problem {
            message: "the issuer has no current key left".to_owned(),
            ..issuer::no_keys()
        }),
        _ => Err(issuer::no_keys()),
    }
}

fn served(published: &Published) -> Result<String> {
    let keyring = &published.keyring;
    let url = keyring.url.as_ref().ok_or_else(|| no_manifest(keyring))?;
    if published.withdrawn {
        return Err(destroying("keywell no longer publishes the documents"));
    }
    published.problem.clone().map_or_else(|| Ok(format!("anyone can fetch the keys of {url}")), Err)
}

fn trusted(keyring: &Keyring, registered: &Registered) -> Result<String> {
    registered.problem.clone().map_or(Ok(()), Err)?;
    keyring.manifest().ok_or_else(|| no_manifest(keyring))?;
    if registered.cleared {
        return Err(destroying("all trust has been removed"));
    }
    Ok("every identity and parameter is as the manifest says".to_owned())
}

fn no_manifest(keyring: &Keyring) -> Problem {
    let (reason, message) = match (keyring.lifecycle, &keyring.manifest) {
        (Lifecycle::Destroyed, _) => (Reason::Destroyed, "the issuer was destroyed"),
        (_, Some(_)) => {
            (Reason::NoManifest, "the manifest is missing, and the last one stays in force")
        }
        (_, None) => (Reason::NoManifest, "no manifest has been accepted"),
    };
    Problem::new(reason, message, "upload a manifest with `keywell apply`")
}

fn destroying(message: &str) -> Problem {
    Problem::new(
        Reason::Destroying,
        message,
        "the next sweeps finish that; `keywell destroy` does it at once",
    )
}

fn keys(published: &Published) -> Vec<KeyStatus> {
    let keyring = &published.keyring;
    let live = keyring.keys.iter().map(|key| {
        let seen_at = published.seen_at(&key.public);
        KeyStatus {
            kid: key.public.kid().to_owned(),
            fingerprint: key.public.fingerprint().clone(),
            state: match key.phase {
                Phase::Next => KeyState::Next,
                Phase::Current => KeyState::Current,
                Phase::Retiring => KeyState::Retiring,
            },
            alg: Some(key.public.algorithm()),
            sources: key.sources.iter().cloned().collect(),
            since: key.since,
            changes_at: changes_at(published, key),
            seen_at,
            trusted_at: seen_at.map(|at| keyring.caching.trusted_at(at)),
        }
    });
    let revoked = keyring.revoked.iter().map(|(fingerprint, revocation)| KeyStatus {
        kid: revocation.kid.clone().unwrap_or_else(|| fingerprint.to_string()),
        fingerprint: fingerprint.clone(),
        state: KeyState::Revoked,
        alg: None,
        sources: Vec::new(),
        since: revocation.at,
        changes_at: None,
        seen_at: None,
        trusted_at: None,
    });
    live.chain(revoked).collect()
}

/// When the key is due to move on. A KMS key's successor takes over at the same moment.
fn changes_at(published: &Published, key: &Key) -> Option<Timestamp> {
    let keyring = &published.keyring;
    if key.phase == Phase::Retiring {
        return key.keep_until;
    }
    let is_rotated = key.kms_arn.is_some() && keyring.source() == Some(KeySource::Kms);
    let settings = &keyring.manifest().filter(|_| is_rotated)?.keys;
    let find = |phase| keyring.kms_key(phase);
    let ready = find(Phase::Next).and_then(|next| {
        Some(keyring.signs_from(next, published.seen_at(&next.public)?, settings))
    })?;
    let due = find(Phase::Current).map(|current| keyring.rotation_due(current, settings));
    Some(due.map_or(ready, |due| due.max(ready)))
}

fn values(registered: &Registered) -> Outputs {
    let mut outputs = Outputs::new();
    for (connection, holdings) in &registered.connections {
        for (identity, holding) in &holdings.identities {
            outputs
                .entry(identity.clone())
                .or_default()
                .insert(connection.clone(), holding.outputs.clone());
        }
    }
    outputs
}

fn parameter_names(stack: &Stack, manifest: &Manifest) -> Outputs {
    let of_identity = |(name, identity): (&Name, &Identity)| {
        let grants = identity.grants.iter().map(|grant| {
            let named = |field: &&str| {
                ((*field).to_owned(), grant.parameter(&stack.name, &manifest.name, name, field))
            };
            (grant.connection.clone(), grant.fields.iter().map(named).collect())
        });
        (name.clone(), grants.collect())
    };
    manifest.identities.iter().map(of_identity).collect()
}
