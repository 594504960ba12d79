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
        let is_negated = allow.0.get("NotAction").is_some();
        for action in if is_negated { vec!["*".to_owned()] } else { allow.values("Action") } {
            let left = left_of(&action, &allow.values("Resource"), boundary);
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

fn left_of(action: &str, resources: &[String], boundary: &Policy) -> Share {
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
    let allowed = boundary
        .statements()
        .filter(|it| it.allows() && reaches(it))
        .map(|it| taken_in(it, action));
    let denied = boundary.denies().filter(applies).map(|it| taken_in(it, action));
    allowed.max().unwrap_or(Share::Nothing).min(denied.max().unwrap_or(Share::Nothing).rest())
}

/// How much of the pattern `action` a statement is about.
fn taken_in(statement: Statement<'_>, action: &str) -> Share {
    let action = action.to_lowercase();
    let listed = |member| {
        let shares = statement.values(member).into_iter().map(|pattern| {
            let pattern = pattern.to_lowercase();
            if covers(&pattern, &action) {
                Share::All
            } else if overlaps(&pattern.replace('?', "*"), &action.replace('?', "*")) {
                Share::Part
            } else {
                Share::Nothing
            }
        });
        shares.max().unwrap_or(Share::Nothing)
    };
    if statement.0.get("NotAction").is_some() {
        listed("NotAction").rest()
    } else {
        listed("Action")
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
        let left = |resource: &str| left_of("s3:GetObject", &[resource.to_owned()], &boundary);
        assert_eq!(["arn:aws:s3:::b/*", "*"].map(left), [Share::Nothing, Share::All]);
    }

    #[test]
    fn a_boundary_may_list_what_it_leaves_out() {
        let boundary =
            Policy::of([json!({"Effect": "Allow", "NotAction": "iam:*", "Resource": "*"})]);
        let shares = ["iam:PassRole", "*", "ec2:*"].map(|action| left_of(action, &[], &boundary));
        assert_eq!(shares, [Share::Nothing, Share::Part, Share::All]);
    }
}
