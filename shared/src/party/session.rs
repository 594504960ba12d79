//! Logged-in parties, with their types erased so that the stage can treat them alike.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures_util::future::LocalBoxFuture;
use secrecy::{ExposeSecret, SecretString};

use super::grant::Listed;
use super::{Assignment, Brief, Party, Plan, aws};
use crate::connection::{Access, Connection};
use crate::http::Http;
use crate::keys::Algorithm;
use crate::lambda::Environment;
use crate::memo::{Memo, Recency};
use crate::sdk::SdkResult;
use crate::state::Holding;
use crate::store::Secrets;
use crate::{Name, Problem, Reason, Result, layout};

/// What a party may use.
#[derive(Clone)]
pub(crate) struct Services {
    pub http: Http,
    /// `None` in the CLI, which only checks credentials.
    pub aws: Option<(Rc<Environment>, Rc<Secrets>)>,
}

impl Services {
    pub(super) fn aws(&self) -> Result<&(Rc<Environment>, Rc<Secrets>)> {
        self.aws.as_ref().ok_or_else(|| {
            let message = "only the register function has the AWS identity that this needs";
            Problem::new(Reason::InvalidConnection, message, "store the connection first")
        })
    }

    /// A token that proves `register`'s own AWS identity to a party.
    pub(super) async fn own_token(&self, audience: &str) -> Result<SecretString> {
        const DISABLED: &[&str] = &[
            "OutboundWebIdentityFederationDisabledException",
            "OutboundWebIdentityFederationDisabled",
        ];
        let request = aws_sdk_sts::Client::new(&self.aws()?.0.sdk).get_web_identity_token();
        let request = request.audience(audience).signing_algorithm("RS256").duration_seconds(300);
        let reply = Box::pin(request.send()).await.unless(DISABLED, "get an AWS identity token")?;
        reply.and_then(|reply| reply.web_identity_token).map(SecretString::from).ok_or_else(|| {
            Problem::new(
                Reason::Denied,
                "outbound identity federation is off in this AWS account",
                "run `aws iam enable-outbound-web-identity-federation`, or connect with a secret",
            )
        })
    }
}

/// A party's action, ready to run.
pub(crate) type Deferred = Box<dyn FnOnce() -> LocalBoxFuture<'static, Result<Option<Holding>>>>;

pub(crate) trait Session {
    fn access(&self) -> Access;

    /// Whether the party can verify tokens that are signed with `algorithm`.
    fn accepts(&self, algorithm: Algorithm) -> bool;

    /// Observes and plans.
    fn survey<'a>(
        self: Rc<Self>,
        brief: Brief<'a>,
        recency: Recency,
    ) -> LocalBoxFuture<'a, Result<Plan<Deferred>>>;
}

/// One run's sessions, each opened when it is first needed.
pub(crate) struct Sessions {
    services: Services,
    open: RefCell<BTreeMap<Name, Rc<Login>>>,
}

type Login = Memo<Rc<dyn Session>>;

impl Sessions {
    pub(crate) fn new(env: &Rc<Environment>, secrets: &Rc<Secrets>) -> Self {
        let aws = Some((Rc::clone(env), Rc::clone(secrets)));
        let services = Services { http: env.http.clone(), aws };
        Self { services, open: RefCell::default() }
    }

    pub(crate) async fn get(&self, name: &Name) -> Result<Rc<dyn Session>> {
        let memo = Rc::clone(self.open.borrow_mut().entry(name.clone()).or_default());
        let login =
            async { super::connect(&self.services, &self.connection(name, 0).await?).await };
        Ok(Rc::clone(&*memo.get(Recency::ThisRun, Box::pin(login)).await?))
    }

    /// For a connection that was written a moment ago, which SSM may not show yet.
    pub(crate) async fn await_new(&self, name: &Name) -> Result<Rc<dyn Session>> {
        super::connect(&self.services, &self.connection(name, 5).await?).await
    }

    async fn connection(&self, name: &Name, seconds_to_appear: usize) -> Result<Connection> {
        if *name == aws::connection_name() {
            return Ok(Connection { party: name.to_string(), ..Connection::default() });
        }
        let (env, secrets) = self.services.aws()?;
        let parameter = layout::connection_parameter(&env.stack.name, name);
        let read = || async {
            secrets.read(&parameter).await?.ok_or_else(|| {
                let message = format!("the connection {parameter} does not exist");
                Problem::new(Reason::InvalidConnection, message, "create it with `keywell connect`")
            })
        };
        let pause = ConstantBuilder::new().with_delay(Duration::from_secs(1));
        let json = (read.retry(pause.with_max_times(seconds_to_appear)))
            .when(|problem| problem.reason == Reason::InvalidConnection)
            .await?;
        Connection::parse(json.expose_secret()).map_err(|problem| problem.about(parameter))
    }
}

pub(super) async fn open<P: Party>(
    services: &Services,
    connection: &Connection,
) -> Result<Rc<dyn Session>> {
    let party = Box::pin(P::connect(services, connection)).await?;
    Ok(Rc::new(Open { party, algorithms: connection.algorithms.clone() }))
}

struct Open<P> {
    party: P,
    algorithms: Option<Vec<Algorithm>>,
}

impl<P: Party> Session for Open<P> {
    fn access(&self) -> Access {
        self.party.access()
    }

    fn accepts(&self, algorithm: Algorithm) -> bool {
        self.algorithms.as_ref().is_none_or(|accepted| accepted.contains(&algorithm))
    }

    fn survey<'a>(
        self: Rc<Self>,
        brief: Brief<'a>,
        recency: Recency,
    ) -> LocalBoxFuture<'a, Result<Plan<Deferred>>> {
        Box::pin(async move {
            check_party(&brief, P::Settings::PARTY)?;
            let assignment = Assignment::new(brief);
            let observed = self.party.observe(&assignment, recency).await?;
            Ok(P::plan(&assignment, &observed).map(&|action| -> Deferred {
                let session = Rc::clone(&self);
                Box::new(move || Box::pin(async move { session.party.apply(&action).await }))
            }))
        })
    }
}

/// Without this, a connection of the wrong kind would seem to have nothing wanted of it.
fn check_party(brief: &Brief<'_>, party: &str) -> Result<()> {
    let identities = brief.manifest.into_iter().flat_map(|manifest| manifest.identities.values());
    let mut grants = identities.flat_map(|identity| identity.grants.iter());
    match grants.find(|grant| &grant.connection == brief.connection && grant.party != party) {
        None => Ok(()),
        Some(grant) => Err(Problem::new(
            Reason::InvalidConnection,
            format!("the connection is to {party}, and the manifest uses it for {}", grant.party),
            "name another connection in the manifest",
        )),
    }
}
