//! What a status says to whoever waits on an upload.

use super::{Condition, ConditionType, Status};
use crate::{Problem, Reason};

impl Status {
    /// Whether it tells of this version of the input at `path`.
    pub fn has_judged(&self, path: &str, version_id: &str) -> bool {
        self.inputs.get(path).is_some_and(|input| input.version_id == version_id)
    }

    /// Why the input at `path` was refused, if it was.
    pub fn refusal(&self, path: &str) -> Option<Problem> {
        let input = self.inputs.get(path).filter(|input| !input.accepted)?;
        let message = input.message.as_deref().unwrap_or("no cause was given");
        Some(Problem::new(
            input.reason.unwrap_or(Reason::Other),
            format!("{path} was refused: {message}"),
            input.hint.as_deref().unwrap_or_default(),
        ))
    }

    /// What holds a teardown up, besides the time that it takes.
    pub fn teardown_obstacle(&self) -> Option<(ConditionType, Problem)> {
        let mut failures = self.conditions.iter().filter_map(|it| Some((it.kind, it.problem()?)));
        failures.rfind(|(kind, problem)| {
            matches!(kind, ConditionType::Published | ConditionType::Registered)
                && !matches!(
                    problem.reason,
                    Reason::Destroying
                        | Reason::NoManifest
                        | Reason::NoKeys
                        | Reason::Pending
                        | Reason::Conflict
                )
        })
    }
}

impl Condition {
    /// Why it is false, if it is.
    pub fn problem(&self) -> Option<Problem> {
        let reason = serde_json::from_value(self.reason.as_str().into()).unwrap_or(Reason::Other);
        (!self.status)
            .then(|| Problem::new(reason, &self.message, self.hint.as_deref().unwrap_or_default()))
    }
}
