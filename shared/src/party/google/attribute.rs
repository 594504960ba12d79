//! An identity, as one attribute in the provider's mapping. All CEL that keywell writes is made here.
//!
//! ```text
//! ["<provider>","no","<marker>","<account>"][assertion.sub.matches("^(<subjects>)$") ? 0 : 1]
//! ```
//!
//! A token gets the first value or the second. The others are there because nothing else at Google
//! can hold an identity's marker, or lead to the service account on which it is a member.

use std::collections::BTreeSet;

use keywell_model::Name;
use keywell_model::hash::{short_hash, shorten};
use keywell_model::text::join;
use serde_json::{Deserializer, json};

use super::settings::Account;

/// Google's limit on a provider's own attributes.
pub(super) const MAX_ATTRIBUTES: usize = 50;
pub(super) const WHEN_FULL: &str =
    "put the rest on a second connection to the project, which gives them a pool of their own";
/// Google's 2,048 for an expression, less all but the subjects at its longest.
const MAX_PATTERN: usize = 1_800;
/// With this, the keys of a full mapping fit the 4,096 characters of a condition.
const MAX_KEY: usize = 48;
const PREFIX: &str = "id_";
const NO: &str = "no";
const GATE_START: &str = r#"assertion.sub != """#;
/// `?:` binds more loosely than anything that could be put after it, so no addition opens the gate.
const GATE_END: &str = " ? false : ";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Attribute {
    pub(super) marker: String,
    pub(super) account: Option<Account>,
    /// None for one that is closed, since Google takes no token with an empty subject.
    pub(super) subjects: BTreeSet<String>,
}

impl Attribute {
    pub(super) fn expression(&self, provider: &str) -> String {
        let values = json!([provider, NO, self.marker, join(&self.account)]);
        format!("{values}[assertion.sub.matches({}) ? 0 : 1]", pattern(&self.subjects))
    }

    /// An expression that keywell would not write may let any subject in.
    pub(super) fn parse(expression: &str, provider: &str) -> Self {
        let values = Deserializer::from_str(expression).into_iter::<[String; 4]>().next();
        let [_, _, marker, account] = values.and_then(Result::ok).unwrap_or_default();
        let subjects = subjects(expression).unwrap_or_default();
        let read = Self { marker, account: account.parse().ok(), subjects };
        if read.expression(provider) == expression {
            return read;
        }
        Self { subjects: ["*".to_owned()].into(), ..read }
    }

    pub(super) fn closed(&self) -> Self {
        Self { subjects: BTreeSet::new(), ..self.clone() }
    }
}

/// Differs by account, so that an identity can have the old one and the new for a while.
pub(super) fn key(identity: &str, account: Option<&Account>) -> String {
    let hash = account.map(|it| format!("_{}", short_hash(&it.to_string(), 6))).unwrap_or_default();
    let name = shorten(identity, MAX_KEY - PREFIX.len() - hash.len());
    format!("{PREFIX}{name}{hash}").replace('-', "_")
}

pub(super) fn is_key(text: &str) -> bool {
    text.strip_prefix(PREFIX).is_some_and(|name| name.replace('_', "0").parse::<Name>().is_ok())
        && !text.contains('-')
}

pub(super) fn title(pool: &str, key: &str) -> String {
    format!("Google attribute {key} in {pool}")
}

pub(super) fn has_room_for(subjects: &[String]) -> bool {
    pattern(subjects).len() <= MAX_PATTERN
}

/// A provider's condition: a token must have one of these attributes, and then meet `restriction`.
pub(super) fn condition<'a>(
    keys: impl Iterator<Item = &'a str>,
    restriction: Option<&str>,
) -> String {
    let lacks_all = String::from_iter(keys.map(|key| format!(r#" && attribute.{key} == "{NO}""#)));
    format!("{GATE_START}{lacks_all}{GATE_END}{}", restriction.unwrap_or("true"))
}

/// What others ask of a token: the condition without keywell's gate, wherever they have put that.
pub(super) fn restriction(condition: &str) -> Option<String> {
    let is_own = |term: &str| {
        let key = term
            .strip_prefix("attribute.")
            .and_then(|it| it.strip_suffix(&format!(r#" == "{NO}""#)));
        key.is_some_and(is_key)
    };
    let ungated = condition.split_once(GATE_START).and_then(|(before, rest)| {
        let (terms, after) = rest.split_once(GATE_END)?;
        terms.split(" && ").skip(1).all(is_own).then(|| format!("{before}{after}"))
    });
    Some(ungated.as_deref().unwrap_or(condition).trim().to_owned())
        .filter(|it| !matches!(it.as_str(), "" | "true"))
}

/// Whether a token must have one of the provider's attributes, whatever else the condition says.
pub(super) fn is_gated(condition: &str) -> bool {
    condition.starts_with(GATE_START) && restriction(condition).as_deref() != Some(condition)
}

/// A CEL string. Nothing of a subject that could mean something there, or in RE2, stays as it is.
fn pattern<'a>(subjects: impl IntoIterator<Item = &'a String>) -> String {
    let escape = |c: char| match c {
        '*' => ".*".to_owned(),
        _ if c.is_ascii_alphanumeric() || ":/_-".contains(c) => c.to_string(),
        _ => format!(r"\\x{{{:x}}}", u32::from(c)),
    };
    let each = subjects.into_iter().map(|subject| String::from_iter(subject.chars().map(escape)));
    format!(r#""^({})$""#, Vec::from_iter(each).join("|"))
}

/// Undoes [`pattern`].
fn subjects(expression: &str) -> Option<BTreeSet<String>> {
    let (alternatives, _) = expression.rsplit_once(r#""^("#)?.1.rsplit_once(r#")$""#)?;
    let unescape = |escaped: &str| {
        let escaped = escaped.replace(".*", "*");
        let mut pieces = escaped.split(r"\\x{");
        let mut subject = pieces.next()?.to_owned();
        for piece in pieces {
            let (number, rest) = piece.split_once('}')?;
            subject.push(char::from_u32(u32::from_str_radix(number, 16).ok()?)?);
            subject.push_str(rest);
        }
        Some(subject)
    };
    alternatives.split_terminator('|').map(unescape).collect()
}

#[cfg(test)]
mod tests {
    use keywell_model::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn any_subject_stays_text_and_is_read_back(
            texts in prop::collection::vec(prop::collection::vec(any::<char>(), 1..20), 0..4),
        ) {
            let subjects = BTreeSet::from_iter(texts.into_iter().map(String::from_iter));
            let text = pattern(&subjects);
            let inner = text[3..text.len() - 3].replace(r"\\x{", "").replace(".*", "");
            let is_plain = inner.chars().all(|c| c.is_ascii_alphanumeric() || ":/_-|}".contains(c));
            prop_assert!(is_plain, "{text}");
            let attribute = Attribute { subjects, ..Attribute::default() };
            prop_assert_eq!(Attribute::parse(&attribute.expression("p"), "p"), attribute);
        }
    }

    #[test]
    fn a_changed_expression_keeps_its_marker_and_may_let_anyone_in() {
        let own = Attribute { marker: "mine".into(), account: None, subjects: ["a".into()].into() };
        let read = Attribute::parse(&own.expression("p").replace(": 1]", ": 0]"), "p");
        assert_eq!(read, Attribute { subjects: ["*".into()].into(), ..own });
    }

    #[test]
    fn the_longest_mapping_fits_googles_limits() {
        let long = |length| "x".repeat(length);
        let account = format!("{0}@{0}.iam.gserviceaccount.com", long(32)).parse().ok();
        let keys = vec![key(&long(63), account.as_ref()); MAX_ATTRIBUTES];
        assert!(is_key(&keys[0]) && condition(keys.iter().map(String::as_str), None).len() <= 4096);
        let fullest =
            Attribute { marker: long(50), account, subjects: [long(MAX_PATTERN - 6)].into() };
        assert!(fullest.expression(&long(20)).len() <= 2048);
    }

    #[test]
    fn what_others_add_to_the_condition_is_told_from_keywells_own() {
        let own = condition(["id_a"].into_iter(), None);
        assert_eq!(restriction(&own), None);
        for (edited, theirs) in [
            (format!("{own} && x"), "true && x"),
            (format!("({own}) && x"), "(true) && x"),
            ("x ? false : y".to_owned(), "x ? false : y"),
        ] {
            assert_eq!(restriction(&edited).unwrap(), theirs);
            assert_eq!(
                restriction(&condition(["id_b"].into_iter(), Some(theirs))).unwrap(),
                theirs
            );
        }
    }
}
