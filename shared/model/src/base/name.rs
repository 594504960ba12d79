//! Names of issuers, identities and connections.

use std::borrow::Borrow;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::DeserializeFromStr;

use crate::hash::shorten;
use crate::text::one_line;
use crate::{Problem, Reason};

/// A DNS label. It is safe as it stands in an S3 key, an SSM name, an ARN and a URL.
#[derive(
    Debug,
    Clone,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    derive_more::Display,
    Serialize,
    DeserializeFromStr,
    JsonSchema,
)]
#[schemars(description = "", extend("pattern" = "^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"))]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// For a label written in the source.
    pub fn literal(label: &'static str) -> Self {
        debug_assert!(label.parse::<Self>().is_ok());
        Self(label.to_owned())
    }

    pub fn shortened(&self, max_len: usize) -> Self {
        Self(shorten(&self.0, max_len))
    }
}

impl FromStr for Name {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        let hyphen_at_an_end = text.starts_with('-') || text.ends_with('-');
        if (1..=63).contains(&text.len()) && text.bytes().all(allowed) && !hyphen_at_an_end {
            return Ok(Self(text.to_owned()));
        }
        Err(Problem::new(
            Reason::InvalidInput,
            format!("`{}` is not a valid name", one_line(text, 80)),
            "use up to 63 lowercase letters, digits and hyphens, with no hyphen at either end",
        ))
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dns_labels_are_names() {
        assert!("home-2".parse::<Name>().is_ok());
        for bad in ["", "Home", "-a", "a-", "a/b", "a.b", "é", &"a".repeat(64)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }
}
