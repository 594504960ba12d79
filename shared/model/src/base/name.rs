//! Names of issuers, identities and connections.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::hash::shorten;
use crate::text::one_line;
use crate::{Problem, Reason};

/// A DNS label. It is safe as it stands in an S3 key, an SSM name, an ARN and a URL.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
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

impl TryFrom<String> for Name {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self, Problem> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        let hyphen_at_an_end = text.starts_with('-') || text.ends_with('-');
        if (1..=63).contains(&text.len()) && text.bytes().all(allowed) && !hyphen_at_an_end {
            return Ok(Self(text));
        }
        Err(Problem::new(
            Reason::InvalidInput,
            format!("`{}` is not a valid name", one_line(&text, 80)),
            "use up to 63 lowercase letters, digits and hyphens, with no hyphen at either end",
        ))
    }
}

impl FromStr for Name {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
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
