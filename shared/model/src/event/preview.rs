//! The read-only requests that the CLI sends to the stages, and their replies.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::state::Keyring;
use crate::{Name, Problem, Result};

/// Through this alias a stage gives previews and nothing else. IAM cannot tell events apart.
pub const PLAN_ALIAS: &str = "plan";

/// The value of an event's `plan` member.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PreviewRequest {
    /// For `rotate`: as if these were uploaded. `keys` maps a source to its key file.
    Uploads { issuer: Name, manifest: Option<String>, keys: BTreeMap<String, String> },
    /// For `publish` and `register`: the keyring from `rotate`'s preview.
    Keyring(Box<Keyring>),
}

/// What a stage would do, in order.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Preview {
    pub changes: Vec<Change>,
    /// Why `rotate` would refuse the uploads themselves.
    pub refusals: Vec<Problem>,
    /// What else would fail or could not be seen. A held removal is listed here, and the changes
    /// are then those that follow its confirmation.
    pub problems: Vec<Problem>,
    /// What would work only in part.
    #[serde(default)]
    pub warnings: Vec<Problem>,
    /// From `rotate` alone.
    pub keyring: Option<Box<Keyring>>,
}

/// `register`'s reply to `{"check": "<connection>"}`: `{"Ok": …}` or `{"Err": …}`.
pub type CheckReply = Result<Access>;

/// The value of an event's `replace` member. Both are stored connections.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replacement {
    pub connection: Name,
    pub with: Name,
}

/// `register`'s reply to that: the issuers whose objects the replacement would strand.
pub type ReplaceReply = Result<BTreeSet<Name>>;

/// What is not secret about a connection that a party has just accepted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Access {
    /// Whose server it leads to.
    pub party: String,
    /// The credential's. Empty where the party has no such notion.
    pub scopes: Vec<String>,
    pub tags: Vec<String>,
    /// The API's root: Tailscale's ends in `/api/v2`, Vault's in `/v1`.
    pub url: String,
    pub ca_pem: Option<String>,
    pub namespace: Option<String>,
}
