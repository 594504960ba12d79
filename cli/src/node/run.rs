//! One run: observe, plan and apply, until nothing is left to do for now.

use keywell_model::{Problem, Reason, Result};

use super::clock::Uptime;
use super::keys::{KeyPair, Setup};
use super::observed::Observed;
use super::plan::{Plan, Step, plan};
use super::report::{Report, describe_restart};
use super::restart::Pace;
use super::state::{Next, Pending, State};

/// A restart is followed by its announcement, and that by a look at the result.
const MAX_PASSES: usize = 6;

/// A node's disk, its API server, its cluster and AWS. Each write is whole or absent, and may be
/// repeated.
pub(super) trait Machine {
    fn uptime(&self) -> Result<Uptime>;
    fn new_key(&self) -> Result<KeyPair>;
    fn save(&self, state: &State) -> Result<()>;
    /// The server reads them only when it starts.
    fn write_key_files(&self, setup: &Setup) -> Result<()>;
    /// Succeeds once a new process is seen to run with exactly this.
    async fn restart(&self, setup: &Setup) -> Result<()>;
    async fn is_serving(&self) -> bool;
    async fn observe(&self, state: &State) -> Result<Observed>;
    async fn apply(&self, step: &Step) -> Result<()>;
}

/// What a run would do first. It changes nothing but `state`.
pub(super) async fn look(
    machine: &impl Machine,
    state: &mut State,
    pace: Pace,
) -> Result<(Observed, Plan)> {
    let observed = machine.observe(state).await?;
    state.clock.advance(machine.uptime()?);
    state.take_in(&observed);
    if state.lacks_next() {
        state.next = Some(Next { key: machine.new_key()?, seen: None });
    }
    let plan = plan(state, &observed, pace);
    Ok((observed, plan))
}

pub(super) async fn run(
    machine: &impl Machine,
    state: &mut State,
    mut pace: Pace,
) -> Result<Report> {
    let (mut log, mut sent, mut outage) = (Vec::new(), Vec::new(), None);
    let mut passes = 1..=MAX_PASSES;
    'pass: loop {
        if state.pending.is_some() {
            pace = if state.installed.is_some() { Pace::Spent } else { pace };
            see_through(machine, state, &mut log).await?;
        }
        // Before all else, since a server that lacks its files cannot be observed.
        state.installed.iter().try_for_each(|setup| machine.write_key_files(setup))?;
        let (observed, Plan { mut steps, restart, problems }) = look(machine, state, pace).await?;
        machine.save(state)?;
        // The stack takes a moment to show what was sent, and an outage lasts longer than a run.
        steps.retain(|step| !step.is_outward() || (outage.is_none() && !sent.contains(step)));
        if (steps.is_empty() && restart.is_none()) || passes.next().is_none() {
            return Ok(Report::new(state, &observed, log, outage.into_iter().chain(problems)));
        }
        for step in steps {
            match machine.apply(&step).await {
                Ok(()) => log.push(step.to_string()),
                Err(problem) if step.is_outward() => outage = Some(problem),
                Err(problem) if problem.reason == Reason::Conflict => continue 'pass,
                Err(problem) => return Err(problem),
            }
            if step == Step::Unenrol {
                return Ok(Report::of_departure(state, log));
            }
            sent.push(step);
        }
        if let Some(setup) = restart {
            state.pending = Some(Pending { setup, is_undo: false });
            machine.save(state)?;
        }
    }
}

/// Finishes the pending restart, or undoes it. After a kill it starts over, since the files and
/// the process may each be on either side of it.
async fn see_through(
    machine: &impl Machine,
    state: &mut State,
    log: &mut Vec<String>,
) -> Result<()> {
    while let Some(pending) = state.pending.clone() {
        log.push(describe_restart(state, &pending));
        let mut outcome = machine.write_key_files(&pending.setup);
        if outcome.is_ok() && state.installed.is_some() {
            outcome = machine.restart(&pending.setup).await;
        }
        state.clock.advance(machine.uptime()?);
        match outcome {
            Ok(()) => state.complete(pending),
            Err(problem) if !pending.is_undo => state.undo(&pending.setup, problem),
            // It never went down, or something else has its flags. More restarts would not help.
            Err(_) if machine.is_serving().await => state.pending = None,
            Err(problem) => {
                let message =
                    format!("the API server has not come back with its old keys either: {problem}");
                let hint = "read its log, or raise --restart-timeout; each run tries again, and no other node restarts meanwhile";
                return Err(Problem::new(Reason::Refused, message, hint));
            }
        }
        machine.save(state)?;
    }
    Ok(())
}
