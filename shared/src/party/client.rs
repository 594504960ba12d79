//! Logged-in parties, with their types erased so that the stage can treat them alike.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures_util::future::LocalBoxFuture;
use keywell_model::event::{Access, Survey};
use keywell_model::keys::Algorithm;
use keywell_model::manifest::Grant;
use keywell_model::stack::layout;
use keywell_model::state::Resource;
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::VariantArray;

use super::Kind;
use super::contract::{self, Cloud, Desired, Observed, Party, Plan, Query, Scope, Services};
use crate::io::cache::{Cache, Freshness};
use crate::io::http::Http;
use crate::io::store::Secrets;
use crate::io::{Environment, connection};

/// How `register` reaches a party, as SSM holds it. `C` is the party's own part.
#[derive(Debug, Serialize, Deserialize)]
pub struct Connection<C> {
    pub party: String,
    /// The signing algorithms that the party accepts, if not all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub algorithms: Option<Vec<Algorithm>>,
    #[serde(flatten)]
    pub settings: C,
}

/// Logs in with a connection that holds a secret. One that holds none needs `register`'s own AWS
/// identity, so only that function can check it.
pub async fn check(http: &Http, connection: &Connection<impl Serialize>) -> Result<Access> {
    let services = Services { http: http.clone(), cloud: None };
    connect(&services, &json!(connection).to_string()).await?.check(&[]).await
}

/// A party's write, ready to be sent.
pub(crate) type Call = Box<dyn FnOnce() -> LocalBoxFuture<'static, Result<Option<Resource>>>>;

pub(crate) trait Client {
    fn check<'a>(&'a self, grants: &'a [Grant]) -> LocalBoxFuture<'a, Result<Access>>;

    /// The signing algorithms that the party can verify, if it verifies any and not all.
    fn algorithms(&self) -> Option<Vec<&'static str>>;

    fn survey(&self) -> LocalBoxFuture<'_, Result<Survey>>;

    /// Fails with [`Reason::OtherServer`] if the recorded objects are elsewhere.
    fn observe<'a>(
        self: Rc<Self>,
        scope: &'a Scope<'a>,
        freshness: Freshness,
    ) -> LocalBoxFuture<'a, Result<Box<dyn Observation>>>;
}

/// What one issuer wants at one connection, and what is there.
pub(crate) trait Observation {
    fn plan(&self, scope: &Scope<'_>) -> Plan<Call>;
}

/// One run's clients, each logged in when it is first needed.
pub(crate) struct Clients {
    services: Services,
    logins: RefCell<BTreeMap<Name, Rc<Login>>>,
}

type Login = Cache<Rc<dyn Client>>;

impl Clients {
    pub(crate) fn new(env: &Rc<Environment>, secrets: &Rc<Secrets>) -> Self {
        let cloud = Some(Cloud { env: Rc::clone(env), secrets: Rc::clone(secrets) });
        Self { services: Services { http: env.http.clone(), cloud }, logins: RefCell::default() }
    }

    pub(crate) async fn get(&self, name: &Name) -> Result<Rc<dyn Client>> {
        let login = Rc::clone(self.logins.borrow_mut().entry(name.clone()).or_default());
        let log_in = async { self.log_in(name, &self.read(name).await?).await };
        Ok(Rc::clone(&*login.get(Freshness::Cached, Box::pin(log_in)).await?))
    }

    /// For a connection that was written a moment ago, which SSM may not show yet.
    pub(crate) async fn await_new(&self, name: &Name) -> Result<Rc<dyn Client>> {
        let pause = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(5);
        let is_absent = |problem: &Problem| problem.reason == Reason::InvalidConnection;
        self.log_in(name, &(|| self.read(name)).retry(pause).when(is_absent).await?).await
    }

    async fn read(&self, name: &Name) -> Result<SecretString> {
        if let Some(kind) = Kind::built_in(name) {
            return Ok(json!({"party": kind.name(), "builtIn": true}).to_string().into());
        }
        let parameter = self.parameter(name)?;
        self.services.cloud()?.secrets.read(&parameter).await?.ok_or_else(|| {
            let message = format!("the connection {parameter} does not exist");
            let hint = "correct its name, or create it with `keywell connect`";
            Problem::new(Reason::InvalidConnection, message, hint)
        })
    }

    async fn log_in(&self, name: &Name, json: &SecretString) -> Result<Rc<dyn Client>> {
        match connect(&self.services, json.expose_secret()).await {
            Err(problem) if problem.reason == Reason::InvalidConnection => {
                Err(problem.about(self.parameter(name)?))
            }
            outcome => outcome,
        }
    }

    fn parameter(&self, name: &Name) -> Result<String> {
        Ok(layout::connection_parameter(&self.services.cloud()?.env.stack.name, name))
    }
}

async fn connect(services: &Services, json: &str) -> Result<Rc<dyn Client>> {
    let Connection::<()> { party, .. } = parse(json)?;
    let kind: Kind = party.parse().map_err(|_| {
        let hint = format!("set `party` to one of {}", join(Kind::VARIANTS));
        Problem::new(Reason::InvalidConnection, format!("`{party}` is not a party"), hint)
    })?;
    kind.connect(services, json).await
}

pub(super) async fn open<P: Party>(
    kind: Kind,
    services: &Services,
    json: &str,
) -> Result<Rc<dyn Client>> {
    // Read apart, since serde places an error in a flattened part at the end of the whole.
    let Connection::<()> { algorithms, .. } = parse(json)?;
    let (party, access) = Box::pin(P::connect(services, parse(json)?)).await?;
    let access = Access { party: kind.to_string(), ..access };
    Ok(Rc::new(LoggedIn { kind, party, access, algorithms }))
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    connection::parse(json, "`party`, `url` and the credential")
}

struct LoggedIn<P> {
    kind: Kind,
    party: P,
    access: Access,
    algorithms: Option<Vec<Algorithm>>,
}

impl<P: Party> Client for LoggedIn<P> {
    fn check<'a>(&'a self, grants: &'a [Grant]) -> LocalBoxFuture<'a, Result<Access>> {
        Box::pin(async {
            let grants = grants.iter().map(Grant::parse).collect::<Result<Vec<_>>>()?;
            self.party.check(&grants).await.map(|()| self.access.clone())
        })
    }

    fn algorithms(&self) -> Option<Vec<&'static str>> {
        match &self.algorithms {
            _ if !P::INFO.federates => None,
            Some(stated) => Some(stated.iter().map(|it| it.as_str()).collect()),
            None => Some(P::INFO.algorithms.to_vec()).filter(|own| !own.is_empty()),
        }
    }

    fn survey(&self) -> LocalBoxFuture<'_, Result<Survey>> {
        Box::pin(self.party.survey())
    }

    fn observe<'a>(
        self: Rc<Self>,
        scope: &'a Scope<'a>,
        freshness: Freshness,
    ) -> LocalBoxFuture<'a, Result<Box<dyn Observation>>> {
        Box::pin(async move {
            let party = self.kind.name();
            contract::check_party(scope, &party)?;
            let desired = contract::desired(scope, &party)?;
            let observed =
                self.party.observe(&Query { scope, desired: &desired, freshness }).await?;
            contract::check_server(scope, self.party.server().as_deref(), &observed)?;
            Ok(Box::new(Snapshot { client: self, desired, observed }) as Box<dyn Observation>)
        })
    }
}

struct Snapshot<P: Party> {
    client: Rc<LoggedIn<P>>,
    desired: Vec<Desired<P>>,
    observed: Observed<P>,
}

impl<P: Party> Observation for Snapshot<P> {
    fn plan(&self, scope: &Scope<'_>) -> Plan<Call> {
        let (party, server) = (Some(self.client.kind.name()), self.client.party.server());
        let plan = Plan { party, server, ..contract::plan(scope, &self.desired, &self.observed) };
        plan.map(&|write| -> Call {
            let client = Rc::clone(&self.client);
            Box::new(move || Box::pin(async move { client.party.apply(&write).await }))
        })
    }
}

#[cfg(test)]
impl Clients {
    /// Settles what logging in to a connection gives.
    pub(crate) async fn stand_in(&self, name: &Name, client: Result<Rc<dyn Client>>) {
        let login = Rc::clone(self.logins.borrow_mut().entry(name.clone()).or_default());
        login.get(Freshness::Cached, async { client }).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::party::tailscale::TailscaleConnection;

    #[test]
    fn neither_an_error_nor_debug_shows_a_secret() {
        let read = |json| format!("{:?}", parse::<Connection<TailscaleConnection>>(json));
        let misplaced = read(r#"{"party":"tailscale","url":"https://t","editPolicy":"hunter2"}"#);
        assert!(misplaced.starts_with("Err") && !misplaced.contains("hunter2"));
        let good = read(r#"{"party":"tailscale","url":"https://t","clientSecret":"hunter2"}"#);
        assert!(good.starts_with("Ok") && !good.contains("hunter2"));
    }
}
