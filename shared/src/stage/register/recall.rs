//! Bringing `register`'s record up to date before it is worked from. Pure.

use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::state::{Leftover, Lineage, Purpose, Registered, Status};

use crate::party;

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

/// Forgets the objects at a connection, all but that they are there.
pub(super) fn abandon(record: &mut Registered, connection: &Name) {
    let Some(resources) = record.connections.remove(connection) else { return };
    if resources.party.as_ref().is_some_and(|party| !party::info(party).federates) {
        return;
    }
    record.left_behind.extend(resources.objects().map(|(identity, resource)| Leftover {
        connection: connection.clone(),
        object: format!("{}, abandoned with {identity}", resource.id),
    }));
}
