//! AWS IAM: one OIDC provider for the issuer, and one role for each identity.

mod guard;
mod iam;
mod plan;
mod policy;
mod settings;

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};

use self::iam::{Iam, Trusting};
use self::plan::{Action, Assignment, Leaving, Observed, RELEASED};
pub(super) use self::settings::manifest_flaws;
pub use self::settings::{AwsSettings, DEFAULT_AUDIENCE};
pub(crate) use self::settings::{MAX_AUDIENCES, manifest_warnings};
use super::grant::Listed;
use super::{OVERLAP, Party, Plan, Services};
use crate::connection::{Access, Connection};
use crate::lambda::Environment;
use crate::memo::{Memo, Recency};
use crate::stack::Stack;
use crate::state::{Holding, Keyring, Lifecycle, Published, Record};
use crate::store::Control;
use crate::{Name, Result};

/// AWS needs no stored connection, but its outputs are filed under this one.
pub(crate) fn connection_name() -> Name {
    Name::literal(AwsSettings::PARTY)
}

pub(super) struct Aws {
    env: Rc<Environment>,
    iam: Iam,
    workload_roles: Memo<Trusting>,
}

impl Party for Aws {
    type Settings = AwsSettings;
    type Observed = Observed;
    type Action = Action;

    async fn connect(services: &Services, _: &Connection) -> Result<Self> {
        let env = Rc::clone(&services.aws()?.0);
        let iam = Iam::new(&env.sdk);
        Ok(Self { env, iam, workload_roles: Memo::default() })
    }

    fn access(&self) -> Access {
        Access::default()
    }

    async fn observe(&self, assignment: &Assignment<'_>, recency: Recency) -> Result<Observed> {
        let arn = policy::provider_arn(assignment.stack, assignment.url);
        let path = &workload_path(assignment.stack);
        let roles = async {
            let listed = self.workload_roles.get(recency, self.iam.roles_by_provider(path)).await?;
            let listed = listed.get(&arn).into_iter().flatten().cloned();
            let held = assignment.held.identities.values().filter_map(plan::held_name);
            let wanted =
                assignment.wanted.values().map(|wanted| plan::role_name(assignment, wanted));
            let names: BTreeMap<_, _> =
                held.chain(listed).chain(wanted).map(|name| (name.to_lowercase(), name)).collect();
            let read =
                async |(key, name): (String, String)| (key, self.iam.role(&name, path).await);
            Result::<_>::Ok(stream::iter(names).map(read).buffered(OVERLAP).collect().await)
        };
        let (provider, roles) = tokio::join!(self.iam.provider(&arn), roles);
        Ok(Observed { provider, roles: roles? })
    }

    fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
        plan::plan(assignment, observed)
    }

    async fn apply(&self, action: &Action) -> Result<Option<Holding>> {
        let stack = &self.env.stack;
        match action {
            Action::CreateProvider { url, audiences } => {
                if !self.iam.create_provider(url, audiences, &stack.marker()).await? {
                    self.iam.add_audiences(&policy::provider_arn(stack, url), audiences).await?;
                }
            }
            Action::AddAudiences { arn, audiences } => {
                self.iam.add_audiences(arn, audiences).await?
            }
            Action::DeleteProvider(leaving) => self.leave(leaving).await?,
            Action::CreateRole { role, tenure, audience } => {
                let id = self.iam.create_role(role).await?;
                return Ok(Some(Holding { id, ..role.holding(*tenure, audience) }));
            }
            Action::DeleteRole(role) => self.iam.delete_role(role).await?,
            Action::Edit(role, edit) => self.iam.edit(role, edit).await?,
        }
        Ok(None)
    }
}

impl Aws {
    async fn leave(&self, leaving: &Leaving) -> Result<()> {
        if leaving.url_ends {
            return self.iam.delete_provider(&leaving.arn).await;
        }
        if self.is_asked_for(leaving).await? {
            return Ok(());
        }
        let roles = self.iam.roles_by_provider("/").await?;
        if roles.get(&leaving.arn).is_some_and(|roles| !roles.is_subset(&leaving.deleted_roles)) {
            return self.iam.mark_provider(&leaving.arn, RELEASED).await;
        }
        self.iam.delete_provider(&leaving.arn).await
    }

    /// Whether another issuer of this stack wants the provider.
    async fn is_asked_for(&self, leaving: &Leaving) -> Result<bool> {
        let control = &Control::new(&self.env);
        let asks_for_it = |keyring: &Keyring| {
            keyring.lifecycle == Lifecycle::Active
                && keyring.url.as_ref() == Some(&leaving.url)
                && keyring.manifest().is_some_and(|manifest| !plan::audiences(manifest).is_empty())
        };
        stream::iter(control.issuers(Published::PREFIX).await?)
            .map(async |issuer| control.read::<Published>(&issuer).await)
            .buffer_unordered(4 * OVERLAP)
            .try_any(async |record| record.is_some_and(|record| asks_for_it(&record.value.keyring)))
            .await
    }
}

fn workload_path(stack: &Stack) -> String {
    format!("/{}/workloads/", stack.name)
}
