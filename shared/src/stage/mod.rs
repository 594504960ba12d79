//! The three stages, and the loop that runs each of them.
//!
//! An event only names issuers. A stage reads the present state, so events may come twice, late
//! or out of order.

mod event;
pub mod publish;
pub mod register;
pub mod rotate;
mod sweep;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use lambda_runtime::{LambdaEvent, service_fn};
use serde_json::{Value, json};
use tokio::time::Instant;

use self::event::Event;
use self::sweep::Summary;
use crate::lambda::{self, Environment};
use crate::preview::{CheckReply, Preview, PreviewRequest};
use crate::store::{Control, Lease};
use crate::{Name, Problem, Reason, Result};

/// One step from the uploads to the outputs. A value serves one invocation.
trait Stage {
    const NAME: &'static str;
    /// The part of the control bucket whose changes this stage follows.
    const FOLLOWS: &'static str;

    /// What the control bucket holds for one issuer.
    type Inputs;

    fn new(env: &Rc<Environment>) -> Self;

    fn control(&self) -> &Control;

    async fn issuers(&self) -> Result<BTreeSet<Name>> {
        self.control().issuers(Self::FOLLOWS).await
    }

    /// `None` if there is nothing to work from.
    async fn read(&self, issuer: &Name) -> Result<Option<Self::Inputs>>;

    /// Changes whenever what the stage follows does.
    fn revision(inputs: &Self::Inputs) -> String;

    /// Observes and plans without the lease, and writes nothing. `None` if there is work to do.
    async fn idle(&self, inputs: Self::Inputs) -> Result<Option<Health>>;

    /// Observes afresh, plans and applies. The caller holds the lease.
    async fn converge(&self, inputs: Self::Inputs) -> Result<Health>;

    async fn preview(&self, request: PreviewRequest) -> Result<Preview>;

    async fn check(&self, _connection: &Name) -> CheckReply {
        Err(event::misdirected("check"))
    }

    /// Sees to objects under [`FOLLOWS`](Self::FOLLOWS) that belong to no issuer.
    async fn tend_strays(&self) -> Result<()> {
        Ok(())
    }

    async fn after_sweep(&self, _summary: &Summary) {}
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Health {
    Fine,
    NotReady,
}

impl Health {
    fn of(is_fine: bool) -> Self {
        if is_fine { Self::Fine } else { Self::NotReady }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Unchanged(Health),
    Changed(Health),
    /// Another run holds the lease, and will read the input again when it is done.
    Busy,
}

async fn serve<S: Stage>(env: Environment) -> Result<(), lambda::Error> {
    /// Kept back for the sweep record and the reply.
    const MARGIN: Duration = Duration::from_secs(2);
    let env = &Rc::new(env);
    lambda_runtime::run(service_fn(|event: LambdaEvent<Value>| async move {
        let time_left =
            event.context.deadline().duration_since(SystemTime::now()).unwrap_or_default();
        let deadline = Instant::now() + time_left - MARGIN.min(time_left / 4);
        handle(&S::new(env), event.payload, deadline).await
    }))
    .await
}

async fn handle<S: Stage>(stage: &S, event: Value, deadline: Instant) -> Result<Value> {
    match Event::parse(event, S::FOLLOWS)? {
        Event::Sweep => sweep::run(stage, deadline).await?.into_reply(),
        Event::Issuers(issuers) => {
            let summary =
                sweep::visit(stage, &Vec::from_iter(issuers.iter().flatten().cloned()), deadline)
                    .await;
            if issuers.contains(&None) {
                stage.tend_strays().await?;
            }
            summary.into_reply()
        }
        Event::Preview(request) => Ok(json!(Box::pin(stage.preview(request)).await?)),
        Event::Check(connection) => Ok(json!(stage.check(&connection).await)),
    }
}

async fn reconcile<S: Stage>(stage: &S, issuer: &Name) -> Result<Outcome> {
    let mut outcome = Ok(Outcome::Unchanged(Health::Fine));
    let mut worked_from = None;
    // A run that found the lease taken has stopped, so its holder reads once more after release.
    while let Some(inputs) = stage.read(issuer).await? {
        if worked_from == Some(S::revision(&inputs)) {
            break;
        }
        worked_from = Some(S::revision(&inputs));
        if let Some(health) = Box::pin(stage.idle(inputs)).await? {
            return Ok(match outcome {
                Ok(Outcome::Changed(_)) => Outcome::Changed(health),
                _ => Outcome::Unchanged(health),
            });
        }
        let Some(lease) = Lease::take(stage.control(), S::NAME, issuer).await? else {
            return outcome.and(Ok(Outcome::Busy));
        };
        let work = async {
            let Some(inputs) = stage.read(issuer).await? else {
                return Ok(Health::Fine);
            };
            worked_from = Some(S::revision(&inputs));
            stage.converge(inputs).await
        };
        outcome = lease.hold(Box::pin(work)).await.map(Outcome::Changed);
    }
    outcome
}

fn out_of_time() -> Problem {
    Problem::new(
        Reason::Unavailable,
        "the function ran out of time",
        "the next run goes on from here",
    )
}
