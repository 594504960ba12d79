//! IAM in memory.

use std::collections::BTreeMap;

use keywell_model::iam::Policy;
use keywell_model::stack::Stack;
use keywell_model::state::Resource;
use serde_json::json;

use super::Aws;
use super::account::Account;
use super::plan::Write;
use super::provider::{Findings, Provider, RELEASED, Users};
use super::role::{self, Edit, Role};
use super::trust::Principal;
use crate::party::contract::{Observed, Scope};
use crate::party::memory::{Console, Door, Server};

#[derive(Default)]
pub(crate) struct Iam {
    provider: Option<Provider>,
    pub(super) roles: BTreeMap<String, Role>,
    made: usize,
}

impl Iam {
    fn create(&mut self, role: Role) -> String {
        self.made += 1;
        let id = format!("AROA{}", self.made);
        assert!(
            self.roles
                .insert(
                    role.name.clone(),
                    Role { account: Account::of(&Stack::example()), id: id.clone(), ..role }
                )
                .is_none()
        );
        id
    }

    fn edit(role: &mut Role, edit: Edit) {
        match edit {
            Edit::Mark(marker) => role.marker = marker,
            Edit::Unmark => role.marker.clear(),
            Edit::Boundary(arn) => role.boundary = arn,
            Edit::Trust(policy) => role.trust = policy,
            Edit::MaxSession(period) => role.max_session = Some(period),
            Edit::Tag(tags) => role.tags.extend(tags),
            Edit::Untag(keys) => role.tags.retain(|key, _| !keys.contains(key)),
            Edit::Attach(arn) => drop(role.attached.insert(arn)),
            Edit::Detach(arn) => drop(role.attached.remove(&arn)),
            Edit::Disarm(arn, name, denies) => {
                role.inline.insert(name, denies);
                role.attached.remove(&arn);
            }
            Edit::PutInline(name, policy) => drop(role.inline.insert(name, policy)),
            Edit::DeleteInline(name) => drop(role.inline.remove(&name)),
        }
    }
}

impl Server for Iam {
    type Party = Aws;

    fn observe(&self, _: &Scope<'_>) -> Observed<Aws> {
        let roles = self.roles.iter().map(|(name, role)| (name.clone(), role.trust.clone()));
        let users = Ok(Users { roles: roles.collect(), ..Users::default() });
        let shared = Findings {
            account: Account::of(&Stack::example()),
            provider: Ok(self.provider.clone()),
            users,
            documents: BTreeMap::new(),
        };
        Observed { shared, found: self.roles.values().cloned().map(Role::found).collect() }
    }

    fn deletes(write: &Write) -> bool {
        matches!(write, Write::DeleteRole(_) | Write::DeleteProvider { .. })
    }

    fn apply(&mut self, write: Write) -> Option<Resource> {
        let provider = self.provider.as_mut();
        match write {
            Write::CreateProvider { audiences, .. } => {
                self.provider = Some(Provider { audiences, marker: Stack::example().marker() });
            }
            Write::AddAudiences { audiences, .. } => provider?.audiences.extend(audiences),
            Write::RemoveAudiences { audiences, .. } => {
                provider?.audiences.retain(|it| !audiences.contains(it));
            }
            Write::ReleaseProvider { .. } => provider?.marker = RELEASED.to_owned(),
            Write::DeleteProvider { .. } => self.provider = None,
            Write::CreateRole(role, planned) => {
                return Some(Resource { id: self.create(*role), ..planned });
            }
            Write::DeleteRole(role) => drop(self.roles.remove(&role.name).unwrap()),
            Write::Edit(name, edit) => Self::edit(self.roles.get_mut(&name).unwrap(), edit),
        }
        None
    }
}

impl Console for Iam {
    /// A role with no provider lets no one in.
    fn doors(&self) -> Vec<Door> {
        let door = |role: &Role| Door {
            name: role.name.clone(),
            serial: role.id.clone(),
            subjects: self
                .provider
                .iter()
                .flat_map(|_| role.trust.condition_values(":sub"))
                .collect(),
            is_restricted: role.inline.contains_key("lock-down"),
        };
        self.roles.values().map(door).collect()
    }

    fn plant(&mut self, url: &str, subject: &str) -> String {
        let (stack, name) = (Stack::example(), format!("theirs-{}", self.made));
        let audiences = ["ci", super::DEFAULT_AUDIENCE].map(str::to_owned);
        let trust = Policy::of([Principal::new(&Account::of(&stack), url).statement(
            &[subject.to_owned()],
            &audiences,
            &BTreeMap::new(),
        )]);
        let path = role::workload_path(&stack);
        self.create(Role { name: name.clone(), path, trust, ..Role::default() });
        name
    }

    fn restrict(&mut self, door: &str) {
        let deny = Policy::of([json!({"Effect": "Deny", "Action": "*", "Resource": "*"})]);
        self.roles.get_mut(door).unwrap().inline.insert("lock-down".to_owned(), deny);
    }

    fn trust(&mut self, door: &str, subject: &str) {
        let trust = &mut self.roles.get_mut(door).unwrap().trust;
        let old = json!(trust.condition_values(":sub")[0]).to_string();
        *trust =
            Policy::parse(&trust.to_string().replace(&old, &json!(subject).to_string())).unwrap();
    }
}
