//! Whose secret each parameter holds, and so who may read it. Pure.
//!
//! A workload's role and its secret are written by different parties, in no order. So a role is let
//! at a parameter only once the record shows that no one else's secret can be there, and the run
//! makes another pass whenever that changes.

use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::manifest::Manifest;
use keywell_model::stack::{Stack, layout};
use keywell_model::state::{Purpose, Registered, Secret};

use super::outputs::{self, Output};
use crate::party;
use crate::party::contract::Custody;

/// For each identity that has a secret output, or one that is moving.
pub(super) fn of(
    stack: &Stack,
    manifest: &Manifest,
    record: &Registered,
) -> BTreeMap<Name, Custody> {
    let mut wanted = outputs::desired(stack, manifest, None, &BTreeMap::new());
    let own = layout::issuer_parameters(&stack.name, &manifest.name) + "/";
    let moving = Vec::from_iter(record.parameters.iter().filter(|(name, purpose)| {
        purpose.secret.is_none() && !name.starts_with(&own) && !wanted.contains_key(*name)
    }));
    wanted.retain(|_, output| output.is_secret);

    let readers = record.connections.iter().filter(|(name, _)| party::reads_secrets(name));
    let readers = Vec::from_iter(readers.flat_map(|(_, resources)| resources.objects()));

    let mut all = BTreeMap::<Name, Custody>::new();
    for (name, output) in &wanted {
        let Some(identity) = &output.purpose.identity else { continue };
        let custody = all.entry(identity.clone()).or_default();
        let recorded = record.parameters.get(name);
        let readers = readers.iter().filter(|(_, resource)| resource.reads.contains(name));
        let mut holders = recorded
            .and_then(|it| it.identity.as_ref())
            .into_iter()
            .chain(readers.map(|(reader, _)| *reader));
        if let Some(holder) = holders.find(|&it| it != identity) {
            custody.occupied.insert(name.clone(), holder.clone());
        } else if secret(output, recorded) == Secret::Held {
            custody.readable.insert(name.clone());
        }
    }
    // One that is on its way out serves until its successor does.
    for (name, purpose) in record.parameters.iter().filter(|(name, _)| !wanted.contains_key(*name))
    {
        if purpose.secret == Some(Secret::Held)
            && let Some(custody) = purpose.identity.as_ref().and_then(|it| all.get_mut(it))
        {
            custody.readable.insert(name.clone());
        }
    }
    for (identity, resource) in readers {
        if let Some(custody) = all.get_mut(identity) {
            custody.exposed_until = custody.exposed_until.max(resource.ended_at);
        }
    }
    for (name, purpose) in moving {
        if let Some(identity) = &purpose.identity {
            all.entry(identity.clone()).or_default().moving.insert(name.clone());
        }
    }
    all
}

/// How a secret output stands before a run, given what is recorded for the same identity.
pub(super) fn secret(output: &Output, recorded: Option<&Purpose>) -> Secret {
    match recorded {
        Some(recorded) => recorded.secret.unwrap_or(Secret::Held),
        None if output.is_custom => Secret::Awaited,
        None => Secret::Held,
    }
}
