//! Whether the role that is planned can do what its policies say.

use keywell_model::iam::Policy;
use keywell_model::state::Shortfall;
use keywell_model::{Problem, Reason, Result};

use super::Target;
use crate::party::aws::account::Account;
use crate::party::aws::boundary;
use crate::party::aws::policy::OUTPUTS_POLICY;

impl Target<'_> {
    /// Why a managed policy that the manifest names cannot be attached.
    pub(crate) fn missing_policy(&self) -> Option<Problem> {
        let account @ Account { partition, id, .. } = &self.pair.shared.account;
        Problem::merge((&self.role.attached - &self.current.attached).iter().filter_map(|arn| {
            let (message, hint) = match self.pair.shared.documents.get(arn) {
                _ if !account.can_attach(arn) => (
                    format!("the policy {arn} is in another partition or account"),
                    format!(
                        "begin it with arn:{partition}:iam::aws: or arn:{partition}:iam::{id}:"
                    ),
                ),
                Some(Ok(document)) if document.statements().next().is_none() => (
                    format!("IAM has no policy {arn}"),
                    "correct the ARN, with the policy's path, or create the policy".to_owned(),
                ),
                _ => return None,
            };
            Some(Problem::new(Reason::NotFound, message, hint))
        }))
    }

    /// What the stack's boundary cuts from the role as it is to be.
    pub(super) fn shortfall(&self) -> Option<Shortfall> {
        let arn = &self.pair.shared.account.boundary;
        // The finding would quote a policy that the caller has only named.
        let may_show = |arn: &&String| {
            !self.pair.scope.withholds
                || arn.contains(":iam::aws:")
                || self.current.attached.contains(*arn)
        };
        let shown = Vec::from_iter(self.role.attached.iter().filter(may_show));
        let is_whole = shown.len() == self.role.attached.len();
        let documents = [arn].into_iter().chain(shown).map(|arn| self.document(arn));
        let documents: Vec<_> = match documents.collect() {
            Ok(documents) => documents,
            Err(Problem { reason, .. }) if reason.is_transient() => {
                return self.pair.recorded?.shortfall.as_deref().cloned();
            }
            Err(problem) => {
                let problem = problem.about("not checked against the permissions boundary");
                return Some(Shortfall { problem, is_total: false });
            }
        };
        let (limit, managed) = documents.split_first()?;
        limit.statements().next()?;
        let inline = self.role.inline.iter().filter(|(name, _)| *name != OUTPUTS_POLICY);
        let cut = boundary::shortfall(arn, limit, managed.iter().chain(inline.map(|(_, it)| it)))?;
        let mut problem = cut.problem;
        if self.pair.shared.account.is_spoke {
            problem = problem.with_hint(format!(
                "if the workload needs that, set the spoke's RoleBoundaryArn to a policy that allows it; it is {arn}"
            ));
        }
        Some(Shortfall { problem, is_total: cut.is_total && is_whole })
    }

    /// Empty if it is not known.
    fn document(&self, arn: &str) -> Result<Policy> {
        match self.pair.shared.documents.iter().find(|(it, _)| it.eq_ignore_ascii_case(arn)) {
            Some((_, stated)) => stated.as_deref().cloned().map_err(Clone::clone),
            None => self.current.documents.get(arn).cloned().unwrap_or(Ok(Policy::default())),
        }
    }
}
