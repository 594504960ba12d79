//! What IAM would refuse in a role's inline policy.

use std::collections::BTreeSet;

use keywell_model::iam::Statement;
use keywell_model::json::one_or_many;
use keywell_model::manifest::Flaw;
use keywell_model::text::{join, one_line};
use serde_json::{Map, Value};

const DOCUMENT: [&str; 3] = ["Version", "Id", "Statement"];
const STATEMENT: [&str; 7] =
    ["Sid", "Effect", "Action", "NotAction", "Resource", "NotResource", "Condition"];
const VERSIONS: [&str; 2] = ["2012-10-17", "2008-10-17"];
const COMPARISONS: [&str; 6] =
    ["Equals", "NotEquals", "LessThan", "LessThanEquals", "GreaterThan", "GreaterThanEquals"];
const MATCHES: [&str; 4] = ["Equals", "NotEquals", "Like", "NotLike"];

/// Paths are from the document's root.
pub(super) fn check(document: &Map<String, Value>) -> Vec<Flaw> {
    let mut flaws = unknown_members(document, &DOCUMENT);
    if document.get("Version").is_some_and(|it| !VERSIONS.iter().any(|known| it == known)) {
        flaws.push(Flaw::error(&["Version"], "IAM has no such version", "write 2012-10-17"));
    }
    if let Some(c) = Value::from(document.clone()).to_string().chars().find(|&c| c > '\u{ff}') {
        let message = format!("IAM takes no character beyond Latin-1, such as `{c}`");
        flaws.push(Flaw::error(&[], message, "replace it; in a resource, `?` matches it"));
    }
    let Some(statements) = document.get("Statement") else {
        flaws.push(Flaw::error(
            &[],
            "the policy has no `Statement`",
            "write an IAM policy document",
        ));
        return flaws;
    };
    let mut sids = BTreeSet::new();
    for (index, statement) in one_or_many(statements).iter().enumerate() {
        let mut own = check_statement(statement);
        if Statement(statement).sid().is_some_and(|sid| !sids.insert(sid)) {
            own.push(Flaw::error(&["Sid"], "another statement has it", "give each its own"));
        }
        let path = ["Statement", &index.to_string()];
        let path = if statements.is_array() { &path[..] } else { &path[..1] };
        flaws.extend(own.into_iter().map(|flaw| flaw.within(path)));
    }
    flaws
}

fn check_statement(statement: &Value) -> Vec<Flaw> {
    let Some(members) = statement.as_object() else {
        return vec![Flaw::error(
            &[],
            "a statement is a map",
            "give it Effect, Action and Resource",
        )];
    };
    let mut flaws = unknown_members(members, &STATEMENT);
    // What is missing is most likely there, under a wrong name.
    if !flaws.is_empty() {
        return flaws;
    }
    if statement["Effect"] != "Allow" && statement["Effect"] != "Deny" {
        flaws.push(Flaw::error(
            &["Effect"],
            "it must be `Allow` or `Deny`",
            "write one, with its capital",
        ));
    }
    let is_sid =
        |sid: &Value| sid.as_str().is_some_and(|it| it.chars().all(|c| c.is_ascii_alphanumeric()));
    if !members.get("Sid").is_none_or(is_sid) {
        flaws.push(Flaw::error(
            &["Sid"],
            "IAM takes only text of letters and digits",
            "remove the rest",
        ));
    }
    flaws.extend(check_list(
        members,
        "Action",
        is_action,
        "write it like s3:GetObject, or s3:Get*",
    ));
    flaws.extend(check_list(
        members,
        "Resource",
        is_resource,
        "write an ARN such as arn:aws:s3:::bucket/*, or \"*\"",
    ));
    let resources = Statement(statement).values("Resource");
    flaws.extend(resources.iter().filter(|it| is_resource(it)).filter_map(|it| unfinished(it)));
    flaws.extend(members.get("Condition").into_iter().flat_map(check_condition));
    flaws
}

/// A statement has `name`, or else its negation.
fn check_list(
    members: &Map<String, Value>,
    name: &str,
    is_right: fn(&str) -> bool,
    hint: &str,
) -> Vec<Flaw> {
    let negation = format!("Not{name}");
    let (member, items) = match (members.get(name), members.get(&negation)) {
        (Some(items), None) => (name, one_or_many(items)),
        (None, Some(items)) => (&*negation, one_or_many(items)),
        (None, None) => return vec![Flaw::error(&[], format!("`{name}` is missing"), hint)],
        _ => {
            return vec![Flaw::error(&[], format!("it has `{name}` and `{negation}`"), "keep one")];
        }
    };
    if items.is_empty() {
        return vec![Flaw::error(&[member], "it is empty", hint)];
    }
    let wrong = items.iter().enumerate().filter(|(_, item)| !item.as_str().is_some_and(is_right));
    let flaw = |(index, item): (usize, &Value)| {
        let message = format!("IAM does not take {}", one_line(&item.to_string(), 100));
        Flaw::error(&[member, &index.to_string()], message, hint)
    };
    wrong.map(flaw).collect()
}

fn check_condition(condition: &Value) -> Vec<Flaw> {
    const FORM: &str = "write it like {StringEquals: {aws:RequestedRegion: eu-west-1}}";
    let Some(tests) = condition.as_object() else {
        return vec![Flaw::error(&["Condition"], "it is not a map of operators", FORM)];
    };
    let is_plain = |value: &Value| !value.is_null() && !value.is_object() && !value.is_array();
    let is_values = |values: &Value| !values.is_null() && one_or_many(values).iter().all(is_plain);
    let flaw = |(operator, keys): (&String, &Value)| {
        let message = if !is_operator(operator) {
            "IAM has no such operator"
        } else if !keys.as_object().is_some_and(|keys| keys.values().all(is_values)) {
            "it is not a map of keys and their values"
        } else {
            return None;
        };
        Some(Flaw::error(&["Condition", operator], message, FORM))
    };
    tests.iter().filter_map(flaw).collect()
}

fn unknown_members(members: &Map<String, Value>, known: &[&str]) -> Vec<Flaw> {
    let unknown = members.keys().filter(|name| !known.contains(&name.as_str()));
    let flaw = |name: &String| {
        let hint = match known.iter().find(|it| it.eq_ignore_ascii_case(name.trim_end_matches('s')))
        {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if name.ends_with("Principal") => {
                "remove it: the identity's subject says who".to_owned()
            }
            None => format!("use one of: {}", join(known)),
        };
        Flaw::error(
            &[name],
            format!("a role's policy has no member `{}`", one_line(name, 80)),
            hint,
        )
    };
    unknown.map(flaw).collect()
}

fn is_action(action: &str) -> bool {
    let is_word = |word: &str, others: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
    };
    action == "*"
        || action
            .split_once(':')
            .is_some_and(|(service, name)| is_word(service, "-") && is_word(name, "*?-_"))
}

fn is_resource(resource: &str) -> bool {
    let is_blank =
        |field: &str| field.contains(['<', ' ']) || field.replace("${", "").contains('$');
    let mut fields = resource.split(':');
    resource == "*"
        || (fields.next() == Some("arn")
            && fields.next().is_some_and(|partition| partition.starts_with(['a', '*']))
            && !fields.take(3).any(is_blank))
}

/// IAM takes a blank that an add-on's manual left to be filled in, and an ARN with too few fields.
fn unfinished(resource: &str) -> Option<Flaw> {
    let is_variable = |rest: &str| {
        let name = rest.split_once('}').map_or("", |(name, _)| name);
        ["*", "?", "$"].contains(&name) || (name.contains(':') && !name.contains("::"))
    };
    let (what, hint) = if resource.contains(":<") || !resource.split("${").skip(1).all(is_variable)
    {
        ("has a blank that is not filled in", "put your own name or ID in its place")
    } else if resource.split(':').count() < 6 && !resource.ends_with('*') {
        ("has too few fields", "write it as arn:partition:service:region:account:name")
    } else {
        return None;
    };
    Some(Flaw::warning(&["Resource"], format!("`{}` {what}", one_line(resource, 100)), hint))
}

fn is_operator(operator: &str) -> bool {
    let plain = ["ForAllValues:", "ForAnyValue:"].iter().find_map(|it| operator.strip_prefix(it));
    let plain = plain.unwrap_or(operator);
    let base = plain.strip_suffix("IfExists").unwrap_or(plain);
    let is_of =
        |family, tests: &[&str]| base.strip_prefix(family).is_some_and(|it| tests.contains(&it));
    is_of("String", &MATCHES)
        || is_of("String", &["EqualsIgnoreCase", "NotEqualsIgnoreCase"])
        || is_of("Arn", &MATCHES)
        || is_of("Numeric", &COMPARISONS)
        || is_of("Date", &COMPARISONS)
        || ["Bool", "BinaryEquals", "IpAddress", "NotIpAddress", "Null"].contains(&base)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn paths(changes: Value) -> Vec<String> {
        let mut statement = json!({"Effect": "Allow", "Action": "s3:Get*", "Resource": "*"});
        statement.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let document = json!({"Statement": [statement]});
        check(document.as_object().unwrap()).iter().map(|flaw| flaw.path.join(".")).collect()
    }

    #[test]
    fn what_iam_takes_passes() {
        for changes in [
            json!({"Sid": "", "Action": ["*", "execute-api:Invoke", "S3:get?bject"]}),
            json!({"Resource": ["arn:aws:s3:::b/${aws:userid}/*", "arn:*:ec2:*:*:*"]}),
            json!({"Resource": "arn:aws:sqs:*:${aws:PrincipalAccount}:jobs"}),
            json!({"Condition": {"ForAnyValue:StringNotLikeIfExists": {"k": ["a", 1]}}}),
            json!({"Condition": {"Null": {"k": false}, "DateLessThanEquals": {"k": "2030"}}}),
        ] {
            assert_eq!(paths(changes.clone()), [""; 0], "{changes}");
        }
    }

    #[test]
    fn each_flaw_has_its_place() {
        for (changes, place) in [
            (json!({"actions": []}), ".actions"),
            (json!({"Effect": "allow"}), ".Effect"),
            (json!({"Sid": "read all"}), ".Sid"),
            (json!({"NotAction": "*"}), ""),
            (json!({"Action": []}), ".Action"),
            (json!({"Action": ["s3:Get*", {"s3": "List*"}]}), ".Action.1"),
            (json!({"Action": "s3:Get*, s3:List*"}), ".Action.0"),
            (json!({"Resource": "arn:${AWS_PARTITION}:s3:::b"}), ".Resource.0"),
            (json!({"Resource": "arn:${AWS::Partition}:sqs:*:*:jobs"}), ".Resource.0"),
            (json!({"Resource": "arn:aws:iam::$ACCOUNT:role/a"}), ".Resource.0"),
            (json!({"Resource": "arn:aws:s3:::${BUCKET}/*"}), ".Resource"),
            (json!({"Resource": "arn:aws:s3:::<bucket>/*"}), ".Resource"),
            (json!({"Resource": "arn:aws:s3:bucket"}), ".Resource"),
            (json!({"Resource": "arn:aws:sqs:*:<account>:jobs"}), ".Resource.0"),
            (json!({"Condition": {"StringEqual": {"k": "v"}}}), ".Condition.StringEqual"),
            (json!({"Condition": {"Bool": {"aws": {"k": true}}}}), ".Condition.Bool"),
        ] {
            assert_eq!(paths(changes), [format!("Statement.0{place}")]);
        }
    }
}
