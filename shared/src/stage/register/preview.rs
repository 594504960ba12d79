//! What `register` would do, told without doing it.

use std::collections::BTreeMap;

use super::survey::Task;
use super::{Register, outputs};
use crate::preview::{Action, Change, Preview};
use crate::state::{Holdings, Purpose};

impl Register {
    pub(super) async fn describe(&self, task: &Task<'_>) -> Preview {
        let survey = self.survey(task).await;
        let unseen = survey.unseen();
        let mut preview = Preview::default();
        let mut expected = BTreeMap::new();
        for (connection, plan) in survey.plans {
            let plan = match plan {
                Ok(plan) => plan,
                Err(problem) => {
                    preview.problems.push(problem.about(&connection));
                    continue;
                }
            };
            let mut holdings = Holdings { shared: plan.shared.holding, ..Holdings::default() };
            preview.changes.extend(plan.shared.steps.into_iter().map(|step| step.change));
            preview.problems.extend(plan.shared.problem.map(|problem| problem.about(&connection)));
            for (name, track) in plan.identities {
                let changes = track
                    .steps
                    .into_iter()
                    .map(|step| Change { identity: Some(name.clone()), ..step.change });
                preview.changes.extend(changes);
                preview
                    .problems
                    .extend(track.problem.map(|problem| problem.about(&name).about(&connection)));
                holdings.identities.extend(track.holding.map(|holding| (name, holding)));
            }
            preview.changes.extend(plan.cleanup.into_iter().map(|step| step.change));
            expected.insert(connection, holdings);
        }

        let wanted = self.outputs(task, &expected);
        match self.observe_parameters(task, &wanted, survey.values).await {
            Ok(observed) => {
                for (name, output) in wanted.iter().filter(|(name, output)| {
                    output.value.is_none() && !observed.values.contains_key(*name)
                }) {
                    let value =
                        if output.is_secret { "(secret)" } else { "(known once it is created)" };
                    let change = outputs::change(Action::Create, name).field("value", "", value);
                    preview
                        .changes
                        .push(Change { identity: output.purpose.identity.clone(), ..change });
                }
                let is_unseen = |purpose: &Purpose| {
                    purpose.connection.as_ref().is_some_and(|name| unseen.contains(name))
                };
                let plan = outputs::plan(&wanted, &task.record.parameters, &observed, is_unseen);
                preview.changes.extend(plan.writes.into_iter().map(|write| write.change));
                preview.problems.extend(plan.problems);
            }
            Err(problem) => preview.problems.push(problem),
        }
        preview
    }
}
