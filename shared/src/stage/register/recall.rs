//! Bringing `register`'s record up to date before it is worked from. Pure.

use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::manifest::{DeletionPolicy, Manifest};
use keywell_model::state::{
    Leftover, Lineage, Ownership, Purpose, Registered, Resource, Status, Suspensions,
};

use crate::party;
use crate::party::contract::SUSPENDED;

/// A status that is newer than the record says where else to look for markers.
pub(super) fn catch_up(record: &mut Registered, status: &Status) {
    for (connection, resources) in &mut record.connections {
        // What has been released since must not be taken for keywell's again.
        resources.identities.retain(|name, _| {
            status.outputs.get(name).is_some_and(|outputs| outputs.contains_key(connection))
        });
        resources.outgoing.clear();
    }
    let mut connections = Vec::from_iter(status.outputs.values().flat_map(BTreeMap::keys).cloned());
    if status.provider_arn.is_some() {
        connections.extend(party::built_in_connections());
    }
    for connection in connections {
        record.connections.entry(connection).or_default().settled = None;
    }
    for (identity, connections) in &status.parameters {
        for (connection, names) in connections {
            let has_object =
                status.outputs.get(identity).is_some_and(|it| it.contains_key(connection));
            let purpose = Purpose::of(identity, connection);
            let names = names.values().filter(|_| has_object);
            record.parameters.extend(names.map(|name| (name.clone(), purpose.clone())));
        }
    }
    record.left_behind.clone_from(&status.left_behind);
}

/// Files what renamed identities have under their new names.
pub(super) fn follow_renames(record: &mut Registered, lineage: &Lineage) {
    for resources in record.connections.values_mut() {
        for (former, heir) in &lineage.renamed {
            let Some(resource) = resources.identities.remove(former) else { continue };
            let resource = Resource { is_renamed: true, ..resource };
            if resources.identities.contains_key(heir) {
                resources.outgoing.push((heir.clone(), resource));
            } else {
                resources.identities.insert(heir.clone(), resource);
            }
        }
    }
    let outgoing = record.connections.values_mut().flat_map(|it| &mut it.outgoing);
    let holders = record.parameters.values_mut().flat_map(|purpose| &mut purpose.identity);
    for identity in outgoing.map(|(identity, _)| identity).chain(holders) {
        *identity = lineage.name_of(identity).clone();
    }
}

/// A `retain` counts once it is accepted, although the party may be down until the identity is gone.
pub(super) fn note_retention(record: &mut Registered, manifest: &Manifest) {
    let grants = manifest.grants().filter(|(_, it)| it.deletion_policy == DeletionPolicy::Retain);
    for (identity, grant) in grants {
        let resources = record.connections.get_mut(grant.connection());
        if let Some(resource) = resources.and_then(|it| it.identities.get_mut(identity)) {
            resource.ownership = resource.ownership.max(Ownership::Retained);
        }
    }
}

/// For suspensions that were carried out after the record was written.
pub(super) fn note_closings(record: &mut Registered, suspensions: &Suspensions) {
    let objects = record.connections.values_mut().flat_map(|it| &mut it.identities);
    for (_, resource) in objects.filter(|(identity, _)| suspensions.stop(Some(identity))) {
        resource.own.insert(SUSPENDED.to_owned());
    }
}

/// Forgets the objects at a connection, all but that they are there.
pub(super) fn abandon(record: &mut Registered, connection: &Name) {
    let Some(resources) = record.connections.remove(connection) else { return };
    if resources.party.as_ref().is_some_and(|party| !party::info(party).federates) {
        return;
    }
    let title = |resource| party::title(&resources, resource);
    let objects = resources
        .objects()
        .map(|(identity, it)| format!("{}, abandoned with {identity}", title(it)));
    // One that has outputs is of use without those objects, as a provider is.
    let shared = resources.shared.iter().filter(|it| !it.outputs.is_empty());
    let all = objects.chain(shared.map(|it| format!("{}, abandoned", title(it))));
    record
        .left_behind
        .extend(all.map(|object| Leftover { connection: connection.clone(), object }));
}
