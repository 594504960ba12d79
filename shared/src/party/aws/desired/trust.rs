//! What a role's trust policy should be.

use std::collections::BTreeSet;

use keywell_model::iam::{Condition, Policy, Statement};
use keywell_model::state::Resource;

use super::{Target, audiences};
use crate::party::aws::policy::with_denies;
use crate::party::aws::trust::{self, Principal};

impl Target<'_> {
    pub(super) fn plan_trust(&mut self) {
        self.role.trust = self.trust();
        let principal = self.principal();
        let (mut own, mut restrictions) = (BTreeSet::new(), BTreeSet::new());
        for statement in self.role.trust.statements() {
            if !statement.allows() {
                restrictions.insert("Deny in the trust policy".to_owned());
            } else if !principal.is_alone_in(statement) {
                own.insert(caller(statement));
            } else {
                for test in principal.further_tests(statement) {
                    if self.is_own(&test) {
                        own.insert(condition(&test));
                    } else {
                        restrictions.insert(format!("trust condition on {}", test.key));
                    }
                }
            }
        }
        self.resource = Resource { own, restrictions, ..self.resource.clone() };
    }

    /// Where the trust policy both loses and gains callers: the one that only loses them.
    pub(crate) fn narrower_trust(&self) -> Option<Policy> {
        let (current, desired) = (&self.current.trust, &self.role.trust);
        let is_door =
            |&it: &Statement<'_>| self.principal().is_alone_in(it) && trust::lets_tokens_in(it);
        let old =
            current.statements().find(is_door).filter(|_| !trust::covers(current, desired))?;
        let cut = |new| if is_door(&new) { trust::common(old, new) } else { new.0.clone() };
        let policy = with_denies(&Policy::of(desired.statements().map(cut)), current.denies());
        (policy != *current && trust::covers(current, &policy)).then_some(policy)
    }

    fn trust(&self) -> Policy {
        let subjects = &self.pair.desired.subjects;
        let (pair, principal) = (self.pair, self.principal());
        let claims = pair.desired.grant.settings.claims.as_ref();
        let keeps_claims = pair.adopted().is_some() && claims.is_none();
        let audiences = audiences(pair, self.current);
        let plain = principal.statement(subjects, &audiences, &claims.cloned().unwrap_or_default());
        let present = self.current.trust.statements().filter(|&it| !trust::is_suspension(it));
        let (mut own, others): (Vec<_>, Vec<_>) =
            present.partition(|&it| principal.is_alone_in(it));
        // One for another caller must not become a way round the conditions on this one.
        let doors = own.iter().copied().filter(|&it| trust::lets_tokens_in(it));
        let fit = |&it: &Statement<'_>| {
            let [trusted, _] = principal.selection(it);
            (subjects.iter().any(|it| trusted.contains(it)), principal.further_tests(it).count())
        };
        let selection = doors.max_by_key(fit).map(|it| principal.selection(it));
        own.retain(|&it| !trust::lets_tokens_in(it) || Some(principal.selection(it)) == selection);
        let mut statements = Vec::from_iter(own.into_iter().map(|old| {
            let mut new = if pair.adopted().is_some() { old.0.clone() } else { plain.clone() };
            new["Condition"] = plain["Condition"].clone();
            for test in principal.further_tests(old).filter(|it| keeps_claims || !self.is_own(it)) {
                new["Condition"][test.operator][test.key] = test.values.into();
            }
            new
        }));
        statements.dedup();
        if !statements.iter().any(|it| trust::lets_tokens_in(Statement(it))) {
            statements.push(plain);
        }
        // An adopted role keeps the callers that it came with, and gains none by hand.
        let is_adoption = pair.adopted().is_some() && pair.recorded.is_none();
        let stays = |it: &Statement<'_>| !it.allows() || is_adoption || pair.has_set(&caller(*it));
        let others = others.into_iter().filter(stays).map(|it| it.0.clone());
        Policy::of(statements.into_iter().chain(others))
    }

    /// Whether a condition comes of `claims`, as they are or were. One that rules values out never does.
    fn is_own(&self, test: &Condition<'_>) -> bool {
        let mut stated = self.pair.desired.grant.settings.claims.iter().flatten();
        !test.operator.contains("Not")
            && (self.pair.has_set(&condition(test))
                || stated.any(|(claim, _)| self.principal().key(claim) == test.key))
    }

    fn principal(&self) -> Principal {
        Principal::new(&self.pair.shared.account, self.pair.scope.url)
    }
}

fn condition(test: &Condition<'_>) -> String {
    format!("condition {}", test.key)
}

fn caller(statement: Statement<'_>) -> String {
    format!("caller {}", statement.hash())
}
