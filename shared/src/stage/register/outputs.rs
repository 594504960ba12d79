//! The SSM parameters that hold an issuer's outputs.

use std::collections::{BTreeMap, BTreeSet};

use crate::manifest::Manifest;
use crate::party::{PROVIDER_ARN, aws_connection, connections};
use crate::preview::{Action, Change};
use crate::stack::Stack;
use crate::state::{Holdings, Purpose};
use crate::store::Claim;
use crate::{Name, Problem, Reason, layout};

/// A parameter that the manifest calls for.
#[derive(Debug)]
pub(super) struct Output {
    pub purpose: Purpose,
    /// `None` while it is unknown, and for a secret. Whatever SSM holds then stays.
    pub value: Option<String>,
    pub is_secret: bool,
    /// A name of the user's choice may be someone else's, unlike those under the stack's path.
    pub is_custom: bool,
    pub may_adopt: bool,
}

/// What SSM holds.
#[derive(Debug, Clone, Default)]
pub(super) struct Observed {
    pub values: BTreeMap<String, String>,
    /// Those of the [`doubtful`] ones that carry the issuer's marker.
    pub marked: BTreeSet<String>,
    /// Those of them that another issuer has claimed.
    pub owners: BTreeMap<String, Name>,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub writes: Vec<Write>,
    pub problems: Vec<Problem>,
}

#[derive(Debug)]
pub(super) struct Write {
    pub change: Change,
    pub name: String,
    /// `None` for a delete.
    pub value: Option<String>,
    pub claim: Option<Claim>,
    /// For a delete: the output has a new name, which has to be written first.
    pub is_move: bool,
}

/// By parameter name. `url` is `None` until the issuer has been served.
pub(super) fn wanted(
    stack: &Stack,
    manifest: &Manifest,
    url: Option<&str>,
    held: &BTreeMap<Name, Holdings>,
) -> BTreeMap<String, Output> {
    let mut outputs = BTreeMap::new();
    let mut of_issuer = |field: &str, connection, value: Option<&str>| {
        let name = format!("{}/{field}", layout::issuer_parameters(&stack.name, &manifest.name));
        let (purpose, value) = (Purpose { identity: None, connection }, value.map(str::to_owned));
        outputs.insert(
            name,
            Output { purpose, value, is_secret: false, is_custom: false, may_adopt: false },
        );
    };
    of_issuer("url", None, url);
    if connections(manifest).any(|name| name == aws_connection()) {
        of_issuer(PROVIDER_ARN, Some(aws_connection()), provider_arn(held));
    }
    for (name, identity) in &manifest.identities {
        for grant in identity.grants.iter() {
            let holding =
                held.get(&grant.connection).and_then(|holdings| holdings.identities.get(name));
            for &field in grant.fields {
                let output = Output {
                    purpose: Purpose {
                        identity: Some(name.clone()),
                        connection: Some(grant.connection.clone()),
                    },
                    value: holding.and_then(|holding| holding.outputs.get(field)).cloned(),
                    is_secret: grant.secret_field == Some(field),
                    is_custom: grant.custom_parameters.contains_key(field),
                    may_adopt: grant.adopt.is_some(),
                };
                outputs.insert(grant.parameter(&stack.name, &manifest.name, name, field), output);
            }
        }
    }
    outputs
}

pub(super) fn provider_arn(held: &BTreeMap<Name, Holdings>) -> Option<&str> {
    held.get(&aws_connection())?.shared.as_ref()?.outputs.get(PROVIDER_ARN).map(String::as_str)
}

pub(super) fn claim(name: &str) -> Claim {
    Claim::new("parameter", name)
}

/// The parameters that may be changed only if they turn out to carry the marker.
pub(super) fn doubtful<'a>(
    wanted: &BTreeMap<String, Output>,
    values: &'a BTreeMap<String, String>,
) -> Vec<&'a String> {
    let is_doubtful = |(name, value): &(&String, &String)| {
        wanted.get(*name).is_none_or(|output| {
            output.is_custom && output.value.as_ref().is_some_and(|wanted| wanted != *value)
        })
    };
    values.iter().filter(is_doubtful).map(|(name, _)| name).collect()
}

/// `is_in_use` says whether the object behind a parameter may still exist, unwanted.
pub(super) fn plan(
    wanted: &BTreeMap<String, Output>,
    recorded: &BTreeMap<String, Purpose>,
    observed: &Observed,
    is_in_use: impl Fn(&Purpose) -> bool,
) -> Plan {
    let mut plan = Plan::default();
    for (name, output) in wanted {
        let current = observed.values.get(name);
        let Some(value) = output.value.as_ref().filter(|&value| current != Some(value)) else {
            continue;
        };
        if let Some(owner) = observed.owners.get(name) {
            plan.problems.push(claim(name).held_by(owner));
            continue;
        }
        if current.is_some()
            && output.is_custom
            && !output.may_adopt
            && !observed.marked.contains(name)
        {
            let message = format!("the parameter {name} exists, and keywell did not make it");
            plan.problems.push(Problem::new(
                Reason::Foreign,
                message,
                "delete it, or choose another name under `parameters`",
            ));
            continue;
        }
        let action = if current.is_some() { Action::Update } else { Action::Create };
        // What someone else put there could be a secret, so the old value is not shown.
        let change = Change {
            identity: output.purpose.identity.clone(),
            ..change(action, name).field("value", "", value)
        };
        let claim = output.is_custom.then(|| claim(name));
        plan.writes.push(Write {
            change,
            name: name.clone(),
            value: Some(value.clone()),
            claim,
            is_move: false,
        });
    }
    for name in observed.marked.iter().filter(|&name| !wanted.contains_key(name)) {
        let purpose = recorded.get(name).cloned().unwrap_or_default();
        let successors = || {
            wanted
                .iter()
                .filter(|(_, output)| output.purpose == purpose && purpose.identity.is_some())
        };
        let is_in_place = |(name, output): (&String, &Output)| {
            let is_right = |current| output.value.as_ref().is_none_or(|value| value == current);
            observed.values.get(name).is_some_and(is_right)
                || plan.writes.iter().any(|write| write.name == *name)
        };
        let is_move = successors().next().is_some();
        let stays = if is_move { !successors().all(is_in_place) } else { is_in_use(&purpose) };
        if !stays {
            let change = Change { identity: purpose.identity, ..change(Action::Delete, name) };
            plan.writes.push(Write {
                change,
                name: name.clone(),
                value: None,
                claim: None,
                is_move,
            });
        }
    }
    plan
}

pub(super) fn change(action: Action, name: &str) -> Change {
    Change::new(action, format!("parameter {name}"))
}
