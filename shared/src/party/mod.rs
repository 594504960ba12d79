//! Relying parties. Each is one folder that fulfils the `contract`, and one line in the list below.

mod client;
pub(crate) mod contract;
#[cfg(test)]
pub(crate) mod memory;
mod rules;

use std::collections::BTreeMap;
use std::rc::Rc;

use keywell_model::manifest::Grant;
use keywell_model::state::{Resource, Resources, Status};
use keywell_model::{Name, Problem, Reason, Result};
use serde::de::DeserializeOwned;
use strum::VariantArray;

pub(crate) use self::client::{Call, Client, Clients, Observation};
pub use self::client::{Connection, check};
pub use self::contract::{Caller, ClaimRule, Info, Verdict};
use self::contract::{Party, Rules, Services};
use self::rules::Checks;
pub use self::rules::{clashes, reader};

macro_rules! parties {
    ($($folder:ident::$party:ident,)*) => {
        $(pub mod $folder;)*

        /// The parties that keywell knows. Each is written as its block in a manifest is named.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, VariantArray)]
        #[strum(serialize_all = "lowercase")]
        pub enum Kind {
            $($party,)*
        }

        impl Kind {
            pub fn info(self) -> Info {
                match self {
                    $(Self::$party => $folder::$party::INFO,)*
                }
            }

            /// Trades the caller's token as an identity's workload would. `outputs` are from the
            /// status. An error means that it could not be tried.
            pub async fn exchange(
                self,
                caller: &Caller<'_>,
                outputs: &BTreeMap<String, String>,
            ) -> Result<Verdict> {
                match self {
                    $(Self::$party => $folder::$party::exchange(caller, typed(outputs)?).await,)*
                }
            }

            fn checks(self) -> Checks {
                match self {
                    $(Self::$party => Checks::of::<$folder::$party>(),)*
                }
            }

            async fn connect(self, services: &Services, json: &str) -> Result<Rc<dyn Client>> {
                match self {
                    $(Self::$party => client::open::<$folder::$party>(self, services, json).await,)*
                }
            }
        }
    };
}

parties! {
    aws::Aws,
    entra::Entra,
    google::Google,
    grafana::Grafana,
    tailscale::Tailscale,
    vault::Vault,
}

impl Kind {
    /// The party of one of an issuer's connections. Where the status does not say, a connection
    /// that has a party's name is to that party.
    pub fn of(status: &Status, connection: &Name) -> Option<Self> {
        status.parties.get(connection).unwrap_or(connection).as_str().parse().ok()
    }

    /// The party that this connection reaches without being stored, if it is such a one.
    pub fn built_in(connection: &Name) -> Option<Self> {
        connection.as_str().parse().ok().filter(|kind: &Self| kind.info().is_built_in)
    }

    /// Also that of its default connection.
    pub fn name(self) -> Name {
        Name::literal(self.into())
    }

    /// An identity's outputs at each of its connections to this party, as that party's type.
    pub fn outputs<O: DeserializeOwned>(self, status: &Status, identity: &Name) -> Vec<(Name, O)> {
        let all = status.outputs.get(identity).into_iter().flatten();
        all.filter(|(connection, _)| Self::of(status, connection) == Some(self))
            .filter_map(|(connection, fields)| Some((connection.clone(), typed(fields).ok()?)))
            .collect()
    }

    /// What a token must claim for this grant, besides its subject and audience.
    pub fn claim_rules(self, grant: &Grant) -> Vec<ClaimRule> {
        (self.checks().claim_rules)(grant)
    }
}

/// The connections that exist without being stored.
pub(crate) fn built_in_connections() -> impl Iterator<Item = Name> {
    Kind::VARIANTS.iter().filter(|kind| kind.info().is_built_in).map(|kind| kind.name())
}

/// Whether an identity's object at this connection is how its workload reads its secret outputs.
pub(crate) fn reads_secrets(connection: &Name) -> bool {
    Kind::built_in(connection).is_some_and(|kind| kind.info().reads_secrets)
}

/// Whether some party's [lead output](Info::lead_output) has this name.
pub(crate) fn is_lead(field: &str) -> bool {
    Kind::VARIANTS.iter().any(|kind| kind.info().lead_output == Some(field))
}

/// How a user would find one of the objects that are recorded for a connection.
pub(crate) fn title(all: &Resources, object: &Resource) -> String {
    let kind = all.party.as_ref().and_then(|name| name.as_str().parse::<Kind>().ok());
    kind.map_or(object.id.clone(), |kind| (kind.checks().title)(object, all.server.as_deref()))
}

/// What is known of the party with this name. A later release's party has no outputs here.
pub(crate) fn info(party: &Name) -> Info {
    party.as_str().parse().map(Kind::info).unwrap_or_default()
}

fn typed<O: DeserializeOwned>(outputs: &BTreeMap<String, String>) -> Result<O> {
    serde_json::from_value(serde_json::json!(outputs)).map_err(|error| {
        let message = format!("the status lacks an output: {error}");
        Problem::new(Reason::NotFound, message, "`keywell status` says why")
    })
}
