//! A tailnet in memory.

use std::collections::BTreeMap;
use std::rc::Rc;

use keywell_model::state::Resource;

use super::Tailscale;
use super::identity::Federated;
use super::plan::{Tailnet, Write};
use crate::party::contract::{Observed, Scope};
use crate::party::memory::{Console, Door, Server};

#[derive(Default)]
pub(crate) struct Keys {
    identities: BTreeMap<String, Federated>,
    made: usize,
}

impl Keys {
    fn create(&mut self, identity: Federated) -> String {
        self.made += 1;
        let id = format!("k{}", self.made);
        self.identities.insert(id.clone(), Federated { audience: id.clone(), ..identity });
        id
    }
}

impl Server for Keys {
    type Party = Tailscale;

    fn observe(&self, _: &Scope<'_>) -> Observed<Tailscale> {
        let scopes = vec!["all".to_owned()];
        let shared = Tailnet { tag_owners: Ok(Rc::default()), may_edit_policy: false, scopes };
        let found = self.identities.clone().into_iter().map(|(id, identity)| identity.found(id));
        Observed { shared, found: found.collect() }
    }

    fn deletes(write: &Write) -> bool {
        matches!(write, Write::Delete(_))
    }

    fn apply(&mut self, write: Write) -> Option<Resource> {
        match write {
            Write::Create(identity, planned) => {
                let id = self.create(identity);
                return Some(self.identities[&id].resource(&id, &planned));
            }
            Write::Update(id, identity) => *self.identities.get_mut(&id).unwrap() = identity,
            Write::Delete(id) => drop(self.identities.remove(&id).unwrap()),
            Write::AddTagOwners(_) => unreachable!("no manifest here has tagOwners"),
        }
        None
    }
}

impl Console for Keys {
    fn doors(&self) -> Vec<Door> {
        let door = |(id, identity): (&String, &Federated)| Door {
            name: id.clone(),
            serial: id.clone(),
            subjects: vec![identity.subject.clone()],
            is_restricted: identity.custom_claim_rules.contains_key("site"),
        };
        self.identities.iter().map(door).collect()
    }

    fn plant(&mut self, url: &str, subject: &str) -> String {
        let (issuer, subject, scopes) = (url.into(), subject.into(), ["dns".to_owned()].into());
        self.create(Federated { issuer, subject, scopes, ..Federated::default() })
    }

    fn restrict(&mut self, door: &str) {
        let identity = self.identities.get_mut(door).unwrap();
        identity.custom_claim_rules.insert("site".into(), "office".into());
    }

    fn trust(&mut self, door: &str, subject: &str) {
        self.identities.get_mut(door).unwrap().subject = subject.into();
    }
}
