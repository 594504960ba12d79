//! What a permissions boundary leaves of a role's policies. A limit that turns on a condition, or
//! on only some of the resources, is taken to leave the action.

use std::collections::BTreeSet;

use keywell_model::iam::{Policy, Statement};
use keywell_model::pattern::{covers, overlaps};
use keywell_model::state::Shortfall;
use keywell_model::text::join;
use keywell_model::{Problem, Reason};

const LISTED: usize = 25;

/// From the least to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Share {
    Nothing,
    Part,
    All,
}

/// `None` if the boundary, whose ARN is `arn`, cuts nothing.
pub(super) fn shortfall<'a>(
    arn: &str,
    boundary: &Policy,
    policies: impl IntoIterator<Item = &'a Policy>,
) -> Option<Shortfall> {
    let (mut cut, mut trimmed, mut is_total) = (BTreeSet::new(), BTreeSet::new(), true);
    for allow in policies.into_iter().flat_map(Policy::statements).filter(|it| it.allows()) {
        let limits = Limits::new(boundary, &allow.values("Resource"));
        let is_negated = allow.0.get("NotAction").is_some();
        for action in if is_negated { vec!["*".to_owned()] } else { allow.values("Action") } {
            let left = limits.left_of(&action);
            is_total &= left == Share::Nothing;
            match left {
                Share::Nothing => cut.insert(action),
                Share::Part => trimmed.insert(action),
                Share::All => false,
            };
        }
    }
    let what = match (cut.is_empty(), trimmed.is_empty()) {
        (true, true) => return None,
        (false, true) if is_total => format!("all that the role is allowed: {}", some_of(&cut)),
        (false, true) => some_of(&cut),
        (true, false) => format!("part of {}", some_of(&trimmed)),
        (false, false) => format!("{}, and part of {}", some_of(&cut), some_of(&trimmed)),
    };
    let problem = Problem::new(
        Reason::CutByBoundary,
        format!("the permissions boundary cancels {what}"),
        format!(
            "if the workload needs that, set the stack's RoleBoundaryArn to a policy that allows it; it is {arn}"
        ),
    );
    Some(Shortfall { problem, is_total })
}

/// The statements of a boundary that bear on some resources.
struct Limits {
    allowed: Vec<Actions>,
    denied: Vec<Actions>,
}

impl Limits {
    fn new(boundary: &Policy, resources: &[String]) -> Self {
        let applies = |deny: &Statement<'_>| {
            let denied = deny.values("Resource");
            let is_denied = |resource: &str| denied.iter().any(|wide| covers(wide, resource));
            deny.conditions().next().is_none()
                && (is_denied("*")
                    || (!resources.is_empty() && resources.iter().all(|it| is_denied(it))))
        };
        let reaches = |allow: &Statement<'_>| {
            let allowed = allow.values("Resource");
            let may_meet = |one: &String, other: &String| {
                [one, other].iter().any(|it| it.contains(['$', '?'])) || overlaps(one, other)
            };
            allowed.is_empty()
                || resources.is_empty()
                || allowed.iter().any(|one| resources.iter().any(|other| may_meet(one, other)))
        };
        let allows = boundary.statements().filter(|it| it.allows() && reaches(it));
        Self {
            allowed: allows.map(Actions::of).collect(),
            denied: boundary.denies().filter(applies).map(Actions::of).collect(),
        }
    }

    fn left_of(&self, action: &str) -> Share {
        let action = Pattern::new(action);
        let most = |all: &[Actions]| {
            all.iter().map(|it| it.share_of(&action)).max().unwrap_or(Share::Nothing)
        };
        most(&self.allowed).min(most(&self.denied).rest())
    }
}

/// A statement's `Action` or `NotAction`.
struct Actions {
    listed: Vec<Pattern>,
    is_negated: bool,
}

impl Actions {
    fn of(statement: Statement<'_>) -> Self {
        let is_negated = statement.0.get("NotAction").is_some();
        let listed = statement.values(if is_negated { "NotAction" } else { "Action" });
        Self { listed: listed.iter().map(|it| Pattern::new(it)).collect(), is_negated }
    }

    /// How much of `action` the statement is about.
    fn share_of(&self, action: &Pattern) -> Share {
        let met = self.listed.iter().filter(|it| overlaps(&it.widened, &action.widened));
        let shares =
            met.map(|it| if covers(&it.text, &action.text) { Share::All } else { Share::Part });
        let listed = shares.max().unwrap_or(Share::Nothing);
        if self.is_negated { listed.rest() } else { listed }
    }
}

/// A pattern of actions, in lower case.
struct Pattern {
    text: String,
    /// With `*` for each `?`.
    widened: String,
}

impl Pattern {
    fn new(text: &str) -> Self {
        let text = text.to_lowercase();
        Self { widened: text.replace('?', "*"), text }
    }
}

impl Share {
    fn rest(self) -> Self {
        match self {
            Self::Nothing => Self::All,
            Self::Part => Self::Part,
            Self::All => Self::Nothing,
        }
    }
}

fn some_of(actions: &BTreeSet<String>) -> String {
    let first = join(actions.iter().take(LISTED));
    match actions.len().saturating_sub(LISTED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cut(actions: Value, resource: &str) -> Option<(String, bool)> {
        let boundary = Policy::of([
            json!({"Effect": "Allow", "Action": ["s3:Get*", "s3:PutObject", "sqs:*"], "Resource": "*"}),
            json!({"Effect": "Deny", "Action": "sqs:DeleteQueue", "Resource": "*"}),
            json!({"Effect": "Deny", "Action": "s3:*", "Resource": "arn:aws:s3:::control/*"}),
            json!({"Effect": "Deny", "Action": "*", "Resource": "*", "Condition": {"Null": {"k": false}}}),
        ]);
        let policy =
            Policy::of([json!({"Effect": "Allow", "Action": actions, "Resource": resource})]);
        let Shortfall { problem, is_total } = shortfall("arn", &boundary, &[policy])?;
        Some((problem.message.replace("the permissions boundary cancels ", ""), is_total))
    }

    #[test]
    fn what_is_cut_is_named() {
        assert_eq!(cut(json!(["S3:getObject", "s3:GetBucket*", "sqs:SendMessage"]), "*"), None);
        assert_eq!(cut(json!([]), "*"), None);
        let partly = cut(json!(["s3:GetObject", "ec2:Run*", "s3:*", "sqs:Delete*"]), "*");
        assert_eq!(partly, Some(("ec2:Run*, and part of s3:*, sqs:Delete*".into(), false)));
    }

    #[test]
    fn a_role_with_nothing_left_cannot_work() {
        assert!(cut(json!(["ec2:*", "sqs:DeleteQueue"]), "*").unwrap().1);
        assert!(cut(json!("s3:GetObject"), "arn:aws:s3:::control/a").unwrap().1);
        assert!(!cut(json!("*"), "*").unwrap().1);
    }

    #[test]
    fn a_boundary_may_allow_other_resources() {
        let boundary = Policy::of([
            json!({"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::a/*"}),
        ]);
        let left =
            |resource: &str| Limits::new(&boundary, &[resource.to_owned()]).left_of("s3:GetObject");
        assert_eq!(["arn:aws:s3:::b/*", "*"].map(left), [Share::Nothing, Share::All]);
    }

    #[test]
    fn a_boundary_may_list_what_it_leaves_out() {
        let boundary =
            Policy::of([json!({"Effect": "Allow", "NotAction": "iam:*", "Resource": "*"})]);
        let shares = ["iam:PassRole", "*", "ec2:*"]
            .map(|action| Limits::new(&boundary, &[]).left_of(action));
        assert_eq!(shares, [Share::Nothing, Share::Part, Share::All]);
    }
}
