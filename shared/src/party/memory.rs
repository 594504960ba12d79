//! Parties in memory. Their planners are the real ones, and only the servers stand in.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use keywell_model::event::{Access, Survey};
use keywell_model::manifest::Grant;
use keywell_model::state::Resource;
use keywell_model::{Problem, Reason, Result};

use super::contract::{self, Desired, Observed, Plan, Planner, Scope};
use super::{Call, Client, Kind, Observation, aws, tailscale, vault};
use crate::io::cache::Freshness;

/// One object, as a caller meets it.
#[derive(Debug, Clone)]
pub(crate) struct Door {
    /// The output by which a workload names it. It is also what `adopt` takes.
    pub name: String,
    /// Differs for one that is made again under that name.
    pub serial: String,
    pub subjects: Vec<String>,
    /// Whether it has the restriction that [`Console::restrict`] sets.
    pub is_restricted: bool,
}

/// What an administrator can see and do.
pub(crate) trait Console {
    fn doors(&self) -> Vec<Door>;

    /// Makes an object for the issuer at `url`, and returns its name.
    fn plant(&mut self, url: &str, subject: &str) -> String;

    /// Sets a limit for which the manifest has no field.
    fn restrict(&mut self, door: &str);

    fn trust(&mut self, door: &str, subject: &str);
}

pub(crate) trait Server: Console + Default + 'static {
    type Party: Planner;

    fn observe(&self, scope: &Scope<'_>) -> Observed<Self::Party>;

    fn deletes(write: &<Self::Party as Planner>::Write) -> bool;

    fn apply(&mut self, write: <Self::Party as Planner>::Write) -> Option<Resource>;
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Mood {
    #[default]
    Willing,
    Down,
    /// It takes this many writes, and refuses the rest.
    Refusing(u8),
    /// It deletes, and refuses all else.
    OnlyDeleting,
}

/// A server, and the ways to it.
pub(crate) struct Remote {
    pub client: Rc<dyn Client>,
    pub console: Rc<RefCell<dyn Console>>,
    pub mood: Rc<Cell<Mood>>,
}

impl Remote {
    pub(crate) fn new(kind: Kind) -> Self {
        match kind {
            Kind::Aws => Self::of::<aws::memory::Iam>(kind),
            Kind::Tailscale => Self::of::<tailscale::memory::Keys>(kind),
            Kind::Vault => Self::of::<vault::memory::Storage>(kind),
            Kind::Entra | Kind::Google | Kind::Grafana => unreachable!("{kind} is not in memory"),
        }
    }

    fn of<S: Server>(kind: Kind) -> Self {
        let (server, mood): (Rc<RefCell<S>>, Rc<Cell<Mood>>) = Default::default();
        let client = Rc::new(Session { kind, server: Rc::clone(&server), mood: Rc::clone(&mood) });
        Self { client, console: server, mood }
    }
}

struct Session<S> {
    kind: Kind,
    server: Rc<RefCell<S>>,
    mood: Rc<Cell<Mood>>,
}

struct Snapshot<S: Server> {
    session: Rc<Session<S>>,
    desired: Vec<Desired<S::Party>>,
    observed: Observed<S::Party>,
}

impl<S: Server> Client for Session<S> {
    fn check<'a>(&'a self, _: &'a [Grant]) -> LocalBoxFuture<'a, Result<Access>> {
        Box::pin(async { Ok(Access::default()) })
    }

    fn algorithms(&self) -> Option<Vec<&'static str>> {
        None
    }

    fn survey(&self) -> LocalBoxFuture<'_, Result<Survey>> {
        unreachable!("no stage surveys")
    }

    fn observe<'a>(
        self: Rc<Self>,
        scope: &'a Scope<'a>,
        _: Freshness,
    ) -> LocalBoxFuture<'a, Result<Box<dyn Observation>>> {
        Box::pin(async move {
            if self.mood.get() == Mood::Down {
                return Err(Problem::new(Reason::Unavailable, "no answer in time", "wait"));
            }
            let desired = contract::desired(scope, &self.kind.name())?;
            let observed = self.server.borrow().observe(scope);
            Ok(Box::new(Snapshot { session: self, desired, observed }) as Box<dyn Observation>)
        })
    }
}

impl<S: Server> Observation for Snapshot<S> {
    fn plan(&self, scope: &Scope<'_>) -> Plan<Call> {
        let party = Some(self.session.kind.name());
        let plan = Plan { party, ..contract::plan(scope, &self.desired, &self.observed) };
        plan.map(&|write| -> Call {
            let session = Rc::clone(&self.session);
            Box::new(move || Box::pin(async move { session.write(write) }))
        })
    }
}

impl<S: Server> Session<S> {
    fn write(&self, write: <S::Party as Planner>::Write) -> Result<Option<Resource>> {
        let refusal = Err(Problem::new(Reason::Refused, "400 Bad Request", "correct it"));
        match self.mood.get() {
            Mood::Refusing(0) => return refusal,
            Mood::Refusing(left) => self.mood.set(Mood::Refusing(left - 1)),
            Mood::OnlyDeleting if !S::deletes(&write) => return refusal,
            _ => {}
        }
        Ok(self.server.borrow_mut().apply(write))
    }
}
