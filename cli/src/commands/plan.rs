use std::path::PathBuf;

use keywell_model::change::{Action, Change, FieldChange};
use keywell_model::event::{Preview, PreviewRequest};
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::Status;
use keywell_model::{Name, Problem, Reason, text};
use serde::Serialize;
use serde_json::json;

use super::validate;
use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::files;
use crate::source::SourceArgs;
use crate::stack::{Stack, Stage};
use crate::ui::{Line, Span, Text, accent, bad, bold, caution, dim, good, spans};
use crate::upload::{Upload, changed_meanwhile};

const EXAMPLES: &str = "\
Examples:
  keywell plan home.yaml
  keywell plan home.yaml --context home   # with that cluster's keys
  keywell plan home.yaml --json           # in CI: exit code 3 means changes";

/// Show what applying a manifest would change, in order, and write nothing
///
/// The functions work it out, so you need no party's credential. Exits with 3 if there are
/// changes, and with 1 if something would be refused.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    proposal: ProposalArgs,
}

#[derive(Debug, clap::Args)]
pub(super) struct ProposalArgs {
    /// The manifest, or - for stdin
    file: PathBuf,
    /// Changes nothing, so that `-f FILE` works as it does for kubectl and `connect`
    #[arg(short = 'f', hide = true)]
    _before_file: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let Proposal { plan, .. } = Proposal::new(context, &args.proposal, Intent::Show).await?;
    context.ui.show(&plan, &plan.render())?;
    Ok(if plan.failure().is_some() {
        Exit::Failed
    } else if plan.changes.is_empty() {
        Exit::Fine
    } else {
        Exit::Changes
    })
}

/// What would be uploaded, and what would come of it.
pub(super) struct Proposal<'a> {
    pub manifest: Upload<'a>,
    pub keys: Option<Upload<'a>>,
    pub plan: Plan,
    /// As it was before the plan.
    status: Option<Status>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    Show,
    Apply,
}

impl<'a> Proposal<'a> {
    pub(super) async fn new(
        context: &Context,
        args: &'a ProposalArgs,
        intent: Intent,
    ) -> Result<Self> {
        let ProposalArgs { file, source, .. } = args;
        if files::is_stdin(file) && source.keys.as_deref().is_some_and(files::is_stdin) {
            let message = "stdin cannot hold both the manifest and the keys";
            return Err(Error::usage(message, "give one of them as a file"));
        }
        let (manifest, bytes) = validate::load(&context.ui, file)?;
        let issuer = manifest.name;
        if source.context.is_some() || source.keys.is_some() {
            crate::source::check_takes_uploads(&issuer, manifest.keys.source)?;
        }
        let keys = source.fetch(&context.ui).await?;
        let stack = context.stack().await?;
        let manifest_key = Input::Manifest.key(&issuer);
        let (mut status, stored) =
            tokio::try_join!(stack.status_if_any(&issuer), stack.read(&manifest_key))?;
        let judged = status.as_ref().and_then(|status| version_of(status, Input::Manifest));
        if intent == Intent::Apply
            && stored.as_ref().is_some_and(|new| Some(&*new.version_id) != judged)
        {
            // The plan would not show what it undoes of an upload that is still on its way.
            let _progress = context.ui.progress("letting an earlier upload take effect");
            if let Err(problem) = stack.reconcile(&issuer).await {
                context.ui.warn(problem.message);
            }
            status = stack.status_if_any(&issuer).await?;
        }

        let mut inputs = status.iter().flat_map(|status| status.inputs.keys());
        let has_keys = keys.is_some()
            || manifest.adopt
            || status.as_ref().is_some_and(|status| !status.keys.is_empty())
            || inputs.any(|path| matches!(Input::parse(path), Some(Input::Keys(_))));
        if manifest.keys.source == KeySource::Upload && !has_keys {
            context.ui.warn(format!(
                "{issuer} has no key, and nothing is published or trusted until it does: \
                 pass --context or --keys"
            ));
        }

        let request = PreviewRequest::Uploads {
            issuer: issuer.clone(),
            manifest: Some(text::decode(&bytes)),
            keys: keys.iter().map(|keys| (source.source.clone(), keys.to_json())).collect(),
        };
        let manifest = Upload::new(Input::Manifest, bytes).over(stored, status.as_ref());
        let keys = match keys {
            Some(keys) => Some(
                keys.prepare(stack, &issuer, status.as_ref(), &source.source, source.replace)
                    .await?,
            ),
            None => None,
        };
        let _progress = context.ui.progress("asking the functions for a plan");
        Ok(Self { manifest, keys, plan: Plan::ask(stack, issuer, &request).await?, status })
    }

    /// Fails if someone has done anything since the plan that it would have had to show.
    pub(super) async fn check_still_holds(&self, stack: &Stack) -> Result<()> {
        let issuer = &self.plan.issuer;
        for upload in [&self.manifest].into_iter().chain(&self.keys) {
            upload.check_basis(stack, issuer).await?;
        }
        match self.status.as_ref().zip(stack.status_if_any(issuer).await?) {
            Some((then, now)) if (&then.uid, then.lifecycle) != (&now.uid, now.lifecycle) => {
                let message =
                    format!("someone else has destroyed {issuer} since the plan, or is doing so");
                Err(Error::failed(
                    Reason::Conflict,
                    message,
                    "see `keywell status`, and plan again",
                ))
            }
            Some((then, now))
                if version_of(then, Input::Confirm) != version_of(&now, Input::Confirm) =>
            {
                Err(changed_meanwhile(Input::Confirm).into())
            }
            _ => Ok(()),
        }
    }
}

fn version_of<'a>(status: &'a Status, input: Input<'_>) -> Option<&'a str> {
    Some(&status.inputs.get(&input.to_string())?.version_id)
}

#[derive(Debug, Serialize)]
pub(super) struct Plan {
    pub issuer: Name,
    pub changes: Vec<Change>,
    /// What would not work, or not yet. The rest of the plan stands.
    pub problems: Vec<Problem>,
}

impl Plan {
    /// Fails if the uploads themselves would be refused.
    async fn ask(stack: &Stack, issuer: Name, request: &PreviewRequest) -> Result<Self> {
        let Preview { mut changes, mut problems, keyring, .. } = accepted(stack, request).await?;
        if let Some(keyring) = keyring {
            let event = json!({"plan": PreviewRequest::Keyring(keyring)});
            let later: [Preview; 2] = tokio::try_join!(
                stack.invoke(Stage::Publish, &event),
                stack.invoke(Stage::Register, &event)
            )?
            .into();
            for preview in later {
                changes.extend(preview.changes);
                for problem in preview.problems {
                    if !problems.contains(&problem) {
                        problems.push(problem);
                    }
                }
            }
        }
        Ok(Self { issuer, changes, problems })
    }

    pub(super) fn failure(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| is_failure(problem))
    }

    pub(super) fn held_removal(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.reason == Reason::RemovalHeld)
    }

    pub(super) fn render(&self) -> Text {
        let mut text = Text::default();
        for Change { action, object, identity, fields, note } in &self.changes {
            let owner = identity.as_ref().map(|name| format!(" (for {name})")).unwrap_or_default();
            text.push(spans![heading(*action), " ", object, dim(owner)]);
            text.table(4, fields.iter().flat_map(|field| field_rows(*action, field)));
            if let Some(note) = note {
                text.push(spans!["    ", caution("note"), ": ", note]);
            }
        }
        for problem in &self.problems {
            text.gap();
            let label = if is_failure(problem) { bad("problem") } else { caution("note") };
            text.push(spans![label, ": ", &problem.message]);
            text.push(spans![accent("hint"), ": ", &problem.hint]);
        }
        text.gap();
        text.push(spans![bold(&self.issuer), ": ", self.summary()]);
        text
    }

    fn summary(&self) -> String {
        let kinds = [Action::Create, Action::Update, Action::Delete, Action::Release];
        let counts = kinds.into_iter().filter_map(|action| {
            let count = self.changes.iter().filter(|change| change.action == action).count();
            (count > 0).then(|| format!("{count} to {}", verb(action)))
        });
        counts
            .reduce(|all, next| format!("{all}, {next}"))
            .unwrap_or_else(|| "no changes".to_owned())
    }
}

/// `rotate`'s preview of uploads that it would accept.
pub(super) async fn accepted(
    stack: &Stack,
    request: &PreviewRequest,
) -> keywell_model::Result<Preview> {
    let preview: Preview = stack.invoke(Stage::Rotate, &json!({"plan": request})).await?;
    match preview.refusals.first() {
        Some(refusal) => Err(refusal.clone()),
        None => Ok(preview),
    }
}

fn is_failure(problem: &Problem) -> bool {
    !matches!(problem.reason, Reason::RemovalHeld | Reason::NoKeys | Reason::Pending)
}

fn heading(action: Action) -> Span {
    let verb = verb(action);
    match action {
        Action::Create => good(format_args!("+ {verb}")),
        Action::Update => caution(format_args!("~ {verb}")),
        Action::Delete => bad(format_args!("- {verb}")),
        Action::Release => accent(format_args!("< {verb}")),
    }
}

fn verb(action: Action) -> &'static str {
    match action {
        Action::Create => "create",
        Action::Update => "update",
        Action::Delete => "delete",
        Action::Release => "release",
    }
}

/// Only an update needs to tell the old value from the new.
fn field_rows(action: Action, FieldChange { field, from, to }: &FieldChange) -> Vec<Line> {
    let values = [(bad("-"), from), (good("+"), to)].into_iter();
    let values = values.filter_map(|(sign, value)| Some((sign, value.as_ref()?)));
    let labels = [field.as_str(), ""].into_iter();
    let rows = labels.zip(values).map(|(label, (sign, value))| match action {
        Action::Update => spans![dim(label), sign, value],
        _ => spans![dim(label), value],
    });
    rows.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(changes: serde_json::Value, problems: Vec<Problem>) -> Plan {
        Plan {
            issuer: "home".parse().unwrap(),
            changes: serde_json::from_value(changes).unwrap(),
            problems,
        }
    }

    #[test]
    fn every_kind_of_change() {
        let changes = json!([
            {"action": "create", "object": "Tailscale identity", "identity": "operator", "fields": [
                {"field": "subject", "to": "system:serviceaccount:tailscale:operator"},
                {"field": "scopes", "to": "auth_keys, devices:core"}]},
            {"action": "update", "object": "IAM role keywell-home-backup", "identity": "backup", "fields": [
                {"field": "subject", "from": "system:serviceaccount:a:b", "to": "system:\u{1b}[2J"},
                {"field": "policies", "from": "arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess"}]},
            {"action": "delete", "object": "Vault mount keywell-home", "fields": [],
             "note": "this revokes every token that was issued through it"},
            {"action": "release", "object": "IAM role kept", "identity": "old", "fields": []},
        ]);
        let problems = vec![
            Problem::new(Reason::RemovalHeld, "it removes 6 identities", "pass --allow-removal"),
            Problem::new(Reason::Unavailable, "grafana: no answer in time", "check the address"),
        ];
        insta::assert_snapshot!(plan(changes, problems).render());
    }

    #[test]
    fn an_empty_plan_says_so() {
        assert_eq!(plan(json!([]), Vec::new()).render().to_string(), "home: no changes\n");
    }
}
