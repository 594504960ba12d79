//! Who can get in at a party, whoever set that up.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Problem;

/// `register`'s reply to `{"survey": "<connection>"}`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Survey {
    pub trusts: Vec<Trust>,
    /// The ARNs of IAM's OIDC providers, each with its issuer.
    #[serde(default)]
    pub providers: BTreeMap<String, String>,
    /// What could not be read, and so may let anyone in.
    pub unread: Vec<Problem>,
}

impl From<Problem> for Survey {
    fn from(problem: Problem) -> Self {
        Self { unread: vec![problem], ..Self::default() }
    }
}

/// Whether what names `issuer`, or with an empty one names none, may take the tokens of `meant`.
pub fn concerns(issuer: &str, meant: Option<&str>) -> bool {
    issuer.is_empty() || meant.is_none_or(|meant| meant == issuer)
}

/// One way in for an issuer's tokens.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    /// The object's title, as plans and statuses have it.
    pub object: String,
    pub issuer: String,
    /// By claim, `sub` and `aud` included: the values or patterns of which a token must fit one.
    pub claims: BTreeMap<String, Vec<String>>,
    pub rights: Vec<String>,
    /// Whether it has keywell's marker.
    pub managed: bool,
    /// Whether the marker is in its name, and so stays after a release.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub marked_for_good: bool,
    /// Whether keywell has made it refuse every token.
    pub closed: bool,
    /// Whether the object itself shows that keywell has let go of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub released: bool,
    /// Its last use, or else its creation. Only IAM tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_since: Option<Timestamp>,
}
