//! `register`'s record: what it has, or is about to have, at each party and in SSM.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Claim, Leftover, Ownership, Record, Repair, Versioned};
use crate::{Name, Problem};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registered {
    pub format: u32,
    /// The `uid` and `generation` of the keyring that was last worked through.
    pub uid: String,
    pub generation: u64,
    /// Its `confirmation`, which counts only once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confirmation: Option<String>,
    /// Its URL, which a tombstone no longer has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// A connection is entered before anything is made there, and stays until all of it is gone.
    pub connections: BTreeMap<Name, Resources>,
    /// Parameters are entered before they are written, too.
    pub parameters: BTreeMap<String, Purpose>,
    pub claims: BTreeSet<Claim>,
    pub problem: Option<Problem>,
    /// Why mint rules can take no token. It holds nothing up, as `problem` would.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dead_rules: Option<Problem>,
    /// The connections at which what is suspended is not known to be closed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unclosed: BTreeSet<Name>,
    /// In a teardown: all trust and all parameters are gone.
    pub cleared: bool,
    pub repairs: Vec<Repair>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub left_behind: BTreeSet<Leftover>,
}

impl Versioned for Registered {
    const FORMAT: u32 = 2;

    fn upgrade(&mut self) {
        // Format 1's roles lack their guard and their limits, and adding those undoes nobody's change.
        if self.format == 1 {
            self.connections.values_mut().for_each(|resources| resources.settled = None);
        }
        self.format = Self::FORMAT;
    }
}

impl Record for Registered {
    const PREFIX: &'static str = "state/registered/";
}

/// What one issuer has at one party.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// The party that the connection led to. `None` until it has been reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub party: Option<Name>,
    /// Which of that party's servers or accounts, in the party's own terms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    pub identities: BTreeMap<Name, Resource>,
    /// Objects that have a successor in `identities`, and are yet to go.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outgoing: Vec<(Name, Resource)>,
    /// What the identities have in common, such as a provider or a mount.
    pub shared: Option<Resource>,
    /// A hash of the manifest that was last reached in full. Further changes for it undo drift.
    pub settled: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
    /// While there is a doubt: where creates were sent that no listing would lead to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub sought: BTreeSet<String>,
    /// The last version of `abandon/<connection>` that was seen. It excuses no later change of server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abandonment: Option<String>,
    /// The one that was there when a manifest last took the connection up. It gives up nothing more.
    #[serde(default, rename = "spentAbandonment", skip_serializing_if = "Option::is_none")]
    pub spent_abandonment: Option<String>,
}

impl Resources {
    /// The objects of all identities, outgoing ones included.
    pub fn objects(&self) -> impl Iterator<Item = (&Name, &Resource)> {
        let outgoing = self.outgoing.iter().map(|(identity, resource)| (identity, resource));
        self.identities.iter().chain(outgoing)
    }

    pub fn objects_mut(&mut self) -> impl Iterator<Item = &mut Resource> {
        self.identities.values_mut().chain(self.outgoing.iter_mut().map(|(_, it)| it))
    }

    pub fn with_id(&self, id: &str) -> Option<(&Name, &Resource)> {
        self.objects().find(|(_, resource)| resource.id == id)
    }

    pub fn is_empty(&self) -> bool {
        self.objects().next().is_none() && self.shared.is_none()
    }
}

/// A create that was not seen to succeed may still land, so its connection stays in view.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Doubt {
    /// No run has succeeded there since. With a time in it, a lasting failure would be written anew.
    Open,
    Until(Timestamp),
}

/// Whose output a parameter holds. Both are `None` for one of the issuer's own.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purpose {
    pub identity: Option<Name>,
    pub connection: Option<Name>,
    /// Set for a secret, except by format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Secret>,
}

impl Purpose {
    pub fn of(identity: &Name, connection: &Name) -> Self {
        Self {
            identity: Some(identity.clone()),
            connection: Some(connection.clone()),
            secret: None,
        }
    }

    /// The identity and the connection, if it is an identity's output.
    pub fn grant(&self) -> Option<(&Name, &Name)> {
        self.identity.as_ref().zip(self.connection.as_ref())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Secret {
    /// The parameter may yet turn out to hold someone else's.
    Awaited,
    /// It can hold none but the identity's.
    Held,
    /// The identity's secret was seen there, although no known manifest has put it there.
    Found,
}

/// One object at a party.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    /// The party's own ID, which proves that the object is keywell's if its marker is erased.
    pub id: String,
    #[serde(rename = "tenure")]
    pub ownership: Ownership,
    /// By field.
    pub outputs: BTreeMap<String, String>,
    /// The settings that keywell answers for, in the party's words. Of a restriction, that tells
    /// whether keywell may lift it. They are entered before they are made.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub own: BTreeSet<String>,
    /// The parameters with secrets that it may read. These too are entered beforehand.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reads: BTreeSet<String>,
    /// Whether its marker may still have a former name of the identity.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_renamed: bool,
    /// What others have restricted, and keywell leaves so.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub restrictions: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shortfall: Option<Box<Shortfall>>,
    /// For a party that caches keys for good: keys that had left by then have been seen to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys_as_of: Option<Timestamp>,
    /// For a party that is slow to honour a new object: its forerunner stays until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub works_from: Option<Timestamp>,
    /// When keywell last ended what the party had issued through the object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    /// Set while it is suspended, if it has issued what keywell cannot end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unended: Option<Box<Unended>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unended {
    pub what: String,
    /// `None` if time alone is not known to end it.
    pub until: Option<Timestamp>,
}

/// Why an object that is as the manifest says gives its workload less than the manifest means.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Shortfall {
    pub problem: Problem,
    /// Whether it gives nothing at all.
    pub is_total: bool,
}

impl Resource {
    /// `outputs` is a struct of strings, whose fields are the party's outputs.
    pub fn new(id: &str, ownership: Ownership, outputs: impl Serialize) -> Self {
        Self {
            id: id.to_owned(),
            ownership,
            outputs: serde_json::from_value(serde_json::json!(outputs)).unwrap_or_default(),
            own: BTreeSet::new(),
            reads: BTreeSet::new(),
            is_renamed: false,
            restrictions: BTreeSet::new(),
            shortfall: None,
            keys_as_of: None,
            works_from: None,
            ended_at: None,
            unended: None,
        }
    }

    /// Enters the settings of `planned`, while it is not known whether they were made.
    pub fn intend(&mut self, planned: Option<&Self>) {
        if let Some(planned) = planned.filter(|planned| planned.id == self.id) {
            self.own.extend(planned.own.iter().cloned());
            self.reads.extend(planned.reads.iter().cloned());
        }
    }
}
