//! An issuer's values, picked out of its status and filled into what other tools read.

mod api_server;
mod ci;
mod distribution;
mod grants;
mod identity;
mod pod_identity;
mod pods;
mod quote;
mod variables;
mod workload;

use keywell_model::manifest::KeySource;
use keywell_model::state::{ConditionType, Status};
use keywell_model::{Problem, Reason};

pub use self::api_server::{IssuerChange, Phase};
pub use self::distribution::Distribution;
pub use self::identity::Workload;
pub use self::pod_identity::PolicyVersion;
pub use self::quote::{systemd as systemd_word, yaml};
pub use self::variables::Variables;
use crate::base::{Error, Result};

/// Text for another program, and what the user must see to besides.
#[derive(Debug)]
pub struct Snippet {
    pub text: String,
    pub warnings: Vec<Problem>,
}

impl From<String> for Snippet {
    fn from(text: String) -> Self {
        Self { text, warnings: Vec::new() }
    }
}

pub fn api_server(status: &Status, change: &IssuerChange) -> Result<Snippet> {
    let (name, sources) = (&status.name, [KeySource::Upload, KeySource::Url]);
    require_source(status, &sources, "signed by an API server of yours")?;
    let url =
        status.url.as_deref().ok_or(Error::pending(name, format!("{name} has no URL yet")))?;
    let served = change.cluster.map_or(&[][..], |cluster| &cluster.keys);
    if !served.is_empty()
        && !status.keys.is_empty()
        && !status.keys.iter().any(|key| served.contains(&key.fingerprint))
    {
        let message = format!(
            "{name} has none of this cluster's keys, so it may be another cluster's issuer"
        );
        return Err(Error::failed(
            Reason::Refused,
            message,
            "check --context, or first run `keywell keys push`",
        ));
    }
    let mut snippet = Snippet::from(change.render(name, url)?);
    if !status.conditions.iter().any(|it| it.kind == ConditionType::Published && it.status) {
        let message = format!("{name} is not published yet, so no party can verify its tokens");
        snippet.warnings.push(Error::pending(name, message).problem);
    }
    if !change.current.is_empty() && !change.distribution.lists_old_issuers() {
        let hint = "see that the cluster's own configuration lists those issuers";
        snippet.warnings.push(Problem::new(
            Reason::InvalidInput,
            "this form has no use for --current-issuer",
            hint,
        ));
    }
    Ok(snippet)
}

pub fn pod_identity(
    status: &Status,
    version: PolicyVersion,
    region: &str,
    label: Option<&(String, String)>,
) -> Result<String> {
    let sources = [KeySource::Upload, KeySource::Url, KeySource::External];
    require_source(status, &sources, "signed by a cluster")?;
    Ok(pod_identity::render(version, region, label))
}

/// A unit that runs `keys push --watch` with those of `flags` that have a value.
pub fn systemd(status: &Status, flags: &[(&str, Option<&str>)]) -> Result<String> {
    require_source(status, &[KeySource::Upload], "verified with uploaded keys")?;
    let flags: Vec<_> =
        flags.iter().filter_map(|&(name, value)| Some(format!("--{name}={}", value?))).collect();
    let mut words = vec!["/usr/local/bin/keywell", "keys", "push", status.name.as_str(), "--watch"];
    words.extend(flags.iter().map(String::as_str));
    Ok(workload::systemd_unit(&status.name, &words))
}

fn require_source(status: &Status, sources: &[KeySource], how: &str) -> Result<()> {
    if status.key_source.is_none_or(|source| sources.contains(&source)) {
        return Ok(());
    }
    let message = format!("the tokens of {} are not {how}", status.name);
    Err(Error::usage(message, "this snippet is for an issuer with another `keys.source`"))
}
