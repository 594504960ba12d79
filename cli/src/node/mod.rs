//! A control plane node that rotates its own signing key.
//!
//! Each node has its own key. Its public half goes outward through the node's source, and to the
//! peers through the roster. `waits`, `plan`, `restart` and `obstacles` decide, `run` applies, and only `host`
//! and what it calls do I/O.

mod aws;
mod clock;
mod disk;
mod distribution;
mod enrol;
mod findings;
mod flags;
mod host;
mod init;
mod keys;
mod observed;
mod obstacles;
mod orders;
mod plan;
mod report;
mod restart;
mod run;
mod settings;
mod state;
mod systemd;
#[cfg(test)]
mod tests;
mod waits;

use std::fs::File;
use std::path::Path;

use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};
use keywell_shared::io::http::Http;

pub use self::distribution::Distribution;
use self::findings::waiting;
use self::host::Host;
pub use self::init::{Enrolment, Request};
use self::plan::Step;
pub use self::report::Report;
use self::report::describe_restart;
pub use self::restart::Pace;
use self::run::Machine;
pub use self::settings::Window;
use self::state::{Pending, State};
use crate::base::Progress;

const STATE_FOLDER: &str = "/var/lib/keywell";
const STATE_FILE: &str = "/var/lib/keywell/node.json";

/// This node, which no other run can change meanwhile.
///
/// An order only changes this value, and says what would follow. Nothing lasts before [`Self::run`].
pub struct Node<'a> {
    host: Host<'a>,
    state: State,
    /// Steps of an order that no plan would come to.
    first: Vec<Step>,
    _lock: Option<File>,
}

impl<'a> Node<'a> {
    pub fn open(http: &'a Http, progress: &'a dyn Progress) -> Result<Self> {
        let lock = disk::lock(Path::new(STATE_FOLDER), progress)?;
        let Some(mut state) = load()? else {
            let hint = "run `keywell node init`, as root on a control plane node";
            return Err(Problem::new(Reason::NotFound, "this node is not enrolled", hint));
        };
        let host = Host { settings: state.settings.clone(), http, progress };
        if !state.wrote(host.signer_on_disk()?.as_ref()) {
            let file = state.settings.distribution.key_files().signing;
            let message = format!("{} holds another key than {STATE_FILE} knows", file.display());
            let hint = "one of them was restored or edited; `keywell node init` goes on from what the API server signs with";
            return Err(Problem::new(Reason::CorruptState, message, hint));
        }
        state.clock.advance(host.uptime()?);
        Ok(Self { host, state, first: Vec::new(), _lock: lock })
    }

    /// Needs neither AWS nor the cluster, unless the original is to go too.
    pub async fn declare_leak(&mut self, with_original: bool) -> Result<Vec<String>> {
        let mut keys = self.state.own_keys();
        if with_original || !keys.is_disjoint(&self.state.originals) {
            keys.extend(self.state.leaked_originals(&self.host.observe(&self.state).await?)?);
        }
        let original =
            if keys.is_disjoint(&self.state.originals) { "" } else { ", the original among them" };
        let dropped = format!(
            "Every API server drops these keys{original}, and they are revoked: {}.",
            join(&keys)
        );
        self.state.declare_leaked(keys);
        Ok(vec![
            dropped,
            "This one restarts now with a new key, and the others within minutes, whatever the window.".into(),
            "Tokens of those keys are refused, so restart the pods. Workloads are signed out at the parties.".into(),
            "The new key's tokens are refused until a peer has restarted, or a verifier's cache has lapsed.".into(),
        ])
    }

    pub async fn drop_original(&mut self) -> Result<Vec<String>> {
        let observed = self.host.observe(&self.state).await?;
        self.state.drop_originals(&observed)?;
        let keeper = observed.roster.value.keeper_of_original();
        let reason =
            keeper.map(|keeper| format!("The original key is still accepted, since {keeper}."));
        let effects = [
            "Each API server drops it at its next turn, and refuses every token that it signed.",
            "New tokens in Secrets are refused too, since the controller manager signs them with it.",
        ];
        Ok(reason.into_iter().chain(effects.map(String::from)).collect())
    }

    pub async fn go_back(&mut self) -> Result<Vec<String>> {
        let hint = "put the same key pair in the distribution's own files on every node";
        let setup = self.host.original().map_err(|problem| problem.with_hint(hint))?;
        let observed = self.host.observe(&self.state).await?;
        let files = self.state.settings.distribution.original_files();
        let first = format!("This node goes back to signing with {}.", files.signing.display());
        self.state.go_back(setup, &observed)?;
        Ok(vec![
            first,
            "That key is published and accepted again, and so are its old tokens that have not expired.".into(),
            "Once every node has done so and their own keys' tokens have expired, each removes its flags, files and timer.".into(),
            "To take one node out of a cluster that goes on rotating, stop it, and pass --node on another.".into(),
        ])
    }

    pub async fn forget(&mut self, name: &str) -> Result<Vec<String>> {
        self.first = self.state.forget(name, &self.host.observe(&self.state).await?)?;
        Ok(vec![
            format!("Rotation no longer waits for {name}, and its source is retired."),
            "Its keys stay accepted until their tokens have expired. If its disk is not safe, then run `keywell node rotate --now` here.".into(),
        ])
    }

    /// What a run would do, with no change.
    pub async fn preview(mut self, pace: Pace) -> Result<Report> {
        let (observed, plan) = run::look(&self.host, &mut self.state, pace).await?;
        let planned = plan.restart.map(|setup| Pending { setup, is_undo: false });
        // A plan holds only for the cluster as it is, which these change.
        let (steps, restart) = match (self.first, self.state.pending.clone()) {
            (first, None) if first.is_empty() => (plan.steps, planned),
            earlier => earlier,
        };
        let restart = restart.map(|it| describe_restart(&self.state, &it));
        let steps = steps.iter().map(Step::to_string).chain(restart).collect();
        let problems = match self.state.pending {
            Some(_) => vec![waiting("the next run to finish a restart that was cut short")],
            None => plan.problems,
        };
        Ok(Report::new(&self.state, &observed, steps, problems))
    }

    pub async fn run(mut self, pace: Pace) -> Result<Report> {
        self.host.save(&self.state).map_err(|problem| problem.about("nothing was done"))?;
        for step in &self.first {
            self.host.apply(step).await?;
        }
        let outcome = run::run(&self.host, &mut self.state, pace).await;
        let mut report = outcome.map_err(|problem| match self.state.unrevoked.first() {
            Some(_) => problem
                .about("each run goes on with the leak, and `keywell keys revoke` needs no node"),
            None => problem,
        })?;
        report.steps.splice(..0, self.first.iter().map(Step::to_string));
        Ok(report)
    }
}

fn load() -> Result<Option<State>> {
    let Some(text) = disk::read(Path::new(STATE_FILE))? else { return Ok(None) };
    keywell_model::state::decode(STATE_FILE, text.as_bytes()).map(Some).map_err(|problem| match problem.reason {
        // The parser's own text may quote a private key.
        Reason::CorruptState => Problem::new(
            problem.reason,
            format!("{STATE_FILE} is damaged"),
            "delete it, and run `keywell node init` with all its flags: it goes on from what the API server signs with",
        ),
        _ => problem,
    })
}
