//! The inline policies that keywell writes for a workload's role.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::Name;
use keywell_model::iam::{Policy, Statement};
use keywell_model::stack::layout::{self, PROVIDER_ARN};
use keywell_model::stack::{MARKER_TAG, PARAMETER_CONTEXT, Stack};
use serde_json::{Map, Value, json};

use crate::party::contract::Scope;

/// The names of a role's inline policies.
pub(super) const STATED_POLICY: &str = "keywell";
pub(super) const SECRETS_POLICY: &str = "keywell-secrets";
pub(super) const GUARD_POLICY: &str = "keywell-guard";
pub(super) const SESSIONS_POLICY: &str = "keywell-sessions";
pub(super) const OUTPUTS_POLICY: &str = "keywell-outputs";
/// As a cutoff, it denies every session of a suspended role. The year is 9999.
pub(super) const FOREVER: Timestamp = Timestamp::constant(253_370_764_800, 0);
const ISSUE_TIME: &str = "aws:TokenIssueTime";

const READ: [&str; 2] = ["ssm:GetParameter", "ssm:GetParameters"];

/// Denies all to the sessions that began before `cutoff`.
pub(super) fn sessions(cutoff: Timestamp) -> Policy {
    let condition = json!({"DateLessThan": {ISSUE_TIME: format!("{cutoff:.3}")}});
    Policy::of([json!({"Effect": "Deny", "Action": "*", "Resource": "*", "Condition": condition})])
}

/// Whether `policy` is [`sessions`] for this cutoff or a later one.
pub(super) fn ends_sessions(policy: &Policy, cutoff: Timestamp) -> bool {
    let dates = policy.condition_values(ISSUE_TIME);
    let mut dates = dates.iter().filter_map(|date| date.parse::<Timestamp>().ok());
    dates.any(|date| {
        date.as_millisecond() >= cutoff.as_millisecond() && sessions(date).includes(policy)
    })
}

/// As much of `desired` as adds nothing to `current`.
pub(super) fn common(current: &Policy, desired: &Policy) -> Policy {
    let kept = desired.statements().filter(|&it| !it.allows() || current.has(it));
    with_denies(&desired.clone().with(kept.map(|it| it.0.clone())), current.denies())
}

/// `policy`, and those of `denies` that it lacks.
pub(super) fn with_denies<'a>(
    policy: &Policy,
    denies: impl IntoIterator<Item = Statement<'a>>,
) -> Policy {
    let mut all =
        if policy.statements().next().is_some() { policy.clone() } else { Policy::of([]) };
    for deny in denies {
        let mut copy = deny.0.clone();
        // IAM takes no two statements with one ID.
        if deny.sid().is_some_and(|sid| all.statements().any(|it| it.sid() == Some(sid)))
            && let Some(members) = copy.as_object_mut()
        {
            members.remove("Sid");
        }
        if !all.has(deny) && !all.has(Statement(&copy)) {
            let statements = Vec::from_iter(all.statements().map(|it| it.0.clone()).chain([copy]));
            all = all.with(statements);
        }
    }
    all
}

pub(super) fn inline(document: &Map<String, Value>) -> Policy {
    let mut document = document.clone();
    // Without it IAM falls back to the language of 2008.
    document.entry("Version").or_insert_with(|| "2012-10-17".into());
    Policy::from(document)
}

/// Lets an identity read its outputs and its issuer's. Decrypting a secret takes more.
pub(super) fn read_outputs(scope: &Scope<'_>, identity: &Name) -> Policy {
    let Scope { stack, issuer, .. } = *scope;
    let root = layout::issuer_parameters(&stack.name, issuer);
    let own = vec![
        layout::identity_parameters(&stack.name, issuer, identity) + "/*",
        format!("{root}/url"),
        format!("{root}/{PROVIDER_ARN}"),
        layout::mint_url_parameter(&stack.name),
    ];
    let allow = |names: &[String]| {
        let arns = Vec::from_iter(names.iter().map(|name| stack.parameter_arn(name)));
        json!({"Effect": "Allow", "Action": READ, "Resource": arns})
    };
    // A name of the user's choice may turn out to be someone else's. An adopted one has no marker.
    let mut chosen = BTreeMap::<_, Vec<_>>::new();
    let grants = scope.manifest.iter().flat_map(|it| it.identities.get(identity));
    for grant in grants.flat_map(|it| it.grants.iter()).filter(|it| !it.parameters.is_empty()) {
        let operator = if grant.adopt.is_some() { "StringEqualsIfExists" } else { "StringEquals" };
        chosen.entry(operator).or_default().extend(grant.parameters.values().cloned());
    }
    let moving = scope.custody.get(identity).into_iter().flat_map(|it| &it.moving);
    moving.for_each(|name| chosen.entry("StringEquals").or_default().push(name.clone()));
    let marked = chosen.into_iter().map(|(operator, names)| {
        let mut statement = allow(&names);
        let key = format!("aws:ResourceTag/{MARKER_TAG}");
        statement["Condition"][operator][key] = stack.issuer_marker(issuer).into();
        statement
    });
    Policy::of([allow(&own)].into_iter().chain(marked))
}

pub(super) fn read_parameters(stack: &Stack, names: &BTreeSet<String>) -> Policy {
    let arns = Vec::from_iter(names.iter().map(|name| stack.parameter_arn(name)));
    Policy::of([
        json!({"Effect": "Allow", "Action": READ, "Resource": arns}),
        // The key may not exist yet, so it is known by what it is asked to decrypt.
        json!({
            "Effect": "Allow", "Action": "kms:Decrypt", "Resource": "*",
            "Condition": {"StringEquals": {PARAMETER_CONTEXT: arns}},
        }),
    ])
}
