//! Relying parties. Each is one module that implements [`Party`], and one line in the list below.

mod aws;
mod grafana;
mod grant;
mod marker;
mod plan;
mod rest;
mod session;
mod tailscale;
#[cfg(test)]
mod testing;
mod vault;

use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::aws::{AwsSettings, DEFAULT_AUDIENCE as AWS_AUDIENCE};
pub(crate) use self::aws::{
    MAX_AUDIENCES, connection_name as aws_connection, manifest_warnings as warnings,
};
pub use self::grafana::{GrafanaRole, GrafanaSettings};
pub use self::grant::{DeletionPolicy, Grant};
pub(crate) use self::grant::{GrantView, Settings, flaws};
pub(crate) use self::marker::Tenure;
pub(crate) use self::plan::{Assignment, Brief, Departure, Effect, Plan, Step, Track, Wanted};
pub(crate) use self::session::{Deferred, Services, Session, Sessions};
pub use self::tailscale::{TailscaleSettings, has_scope as has_tailscale_scope};
pub use self::vault::VaultSettings;
use crate::connection::{Access, Connection};
use crate::http::Http;
use crate::manifest::Manifest;
use crate::memo::Recency;
use crate::state::Holding;
use crate::{Name, Problem, Reason, Result};

/// How many calls one issuer has under way at one service.
pub(crate) const OVERLAP: usize = 4;

/// A service that is told to trust an issuer's tokens. A value is a logged-in client that serves
/// one run.
///
/// The stage does the rest: it holds back steps that widen trust until the issuer is served,
/// claims names, writes outputs to SSM, reports drift, and keeps one failure from spreading.
pub(crate) trait Party: Sized + 'static {
    /// The party's block in an identity.
    type Settings: Settings;
    type Observed;
    /// One write, in so much detail that [`apply`](Self::apply) has no choice left.
    type Action: 'static;

    /// Logs in, and so checks the credential.
    async fn connect(services: &Services, connection: &Connection) -> Result<Self>;

    fn access(&self) -> Access;

    /// Reads, and never writes. It must find every object that carries the issuer's marker,
    /// recorded or not, and must fail rather than call absent what it could not see.
    async fn observe(
        &self,
        assignment: &Assignment<'_, Self::Settings>,
        recency: Recency,
    ) -> Result<Self::Observed>;

    /// Pure. Once its steps are applied, planning again gives none.
    fn plan(
        assignment: &Assignment<'_, Self::Settings>,
        observed: &Self::Observed,
    ) -> Plan<Self::Action>;

    /// Returns the holding if the action created the object. A create carries the marker, and is
    /// never repeated blindly; deleting what is already gone succeeds.
    async fn apply(&self, action: &Self::Action) -> Result<Option<Holding>>;
}

macro_rules! parties {
    ($($(#[$doc:meta])* $name:ident: $party:ident($settings:ty),)*) => {
        /// What an identity may do at each party.
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub struct Grants {
            $($(#[$doc])*
            #[serde(skip_serializing_if = "Option::is_none")]
            pub $name: Option<Grant<$settings>>,)*
        }

        impl Grants {
            pub(crate) fn iter(&self) -> impl Iterator<Item = GrantView<'_>> {
                [$(self.$name.as_ref().map(Grant::view)),*].into_iter().flatten()
            }
        }

        $(impl grant::Listed for $settings {
            const PARTY: &'static str = stringify!($name);

            fn of(grants: &Grants) -> Option<&Grant<Self>> {
                grants.$name.as_ref()
            }
        })*

        async fn connect(services: &Services, connection: &Connection) -> Result<Rc<dyn Session>> {
            match connection.party.as_str() {
                $(stringify!($name) => session::open::<$name::$party>(services, connection).await,)*
                other => Err(Problem::new(
                    Reason::InvalidConnection,
                    format!("`{other}` is not a party"),
                    format!("set `party` to one of {}", [$(stringify!($name)),*].join(", ")),
                )),
            }
        }
    };
}

parties! {
    /// A Tailscale federated identity.
    tailscale: Tailscale(TailscaleSettings),
    /// An IAM role.
    aws: Aws(AwsSettings),
    /// A role on a Vault or OpenBao JWT auth mount.
    vault: Vault(VaultSettings),
    /// A Grafana service account, with an expiring token in SSM.
    grafana: Grafana(GrafanaSettings),
}

impl Grants {
    /// Whether any of these parties checks the identity's tokens, and so needs its subject.
    pub(crate) fn trusts_tokens(&self) -> bool {
        self.iter().any(|grant| grant.federates)
    }
}

/// Logs in with a connection that holds a secret. One that holds none needs `register`'s own AWS
/// identity, so only that function can check it.
pub async fn check(http: &Http, connection: &Connection) -> Result<Access> {
    let services = Services { http: http.clone(), aws: None };
    Ok(connect(&services, connection).await?.access())
}

/// The connections at which a manifest wants something.
pub(crate) fn connections(manifest: &Manifest) -> impl Iterator<Item = Name> {
    let grants = manifest.identities.values().flat_map(|identity| identity.grants.iter());
    let provider = manifest.aws.as_ref().map(|_| aws::connection_name());
    grants.map(|grant| grant.connection).chain(provider)
}

/// The one output that belongs to an issuer as a whole.
pub(crate) const PROVIDER_ARN: &str = "provider-arn";
