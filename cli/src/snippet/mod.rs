//! An issuer's values, picked out of its status and filled into what other tools read.

mod api_server;
mod quote;
mod workload;

use keywell_model::manifest::{KeySource, Manifest};
use keywell_model::state::Status;
use keywell_model::text::join;
use keywell_model::{Name, Reason, pattern};
use keywell_shared::party::Kind;
use keywell_shared::party::aws::AwsOutputs;
use keywell_shared::party::tailscale::{TailscaleOutputs, TailscaleSettings};

pub use self::api_server::{Distribution, Phase};
pub use self::quote::yaml;
use self::workload::{Role, Store};
use crate::base::{Error, Result, ServiceAccount, suggest, unknown_parties};

/// `current` lists the API server's issuers today, the one that signs first.
pub fn api_server(
    status: &Status,
    distribution: Distribution,
    phase: Option<Phase>,
    current: &[String],
) -> Result<String> {
    let (name, sources) = (&status.name, [KeySource::Upload, KeySource::Url]);
    require_source(status, &sources, "signed by an API server of yours")?;
    let url =
        status.url.as_deref().ok_or(Error::pending(name, format!("{name} has no URL yet")))?;
    let mut current = current.iter().map(String::as_str);
    let old = current.next().or(distribution.default_issuer()).ok_or(Error::usage(
        "on Talos the issuer today is the control plane's endpoint, and it must stay accepted",
        "pass it as --current-issuer; `kubectl get --raw /.well-known/openid-configuration` shows it",
    ))?;
    let more: Vec<_> = current.collect();
    // An API server with the same issuer twice does not start.
    let mut all = [&[url, old], &more[..]].concat();
    all.sort_unstable();
    if let Some(pair) = all.windows(2).find(|pair| pair[0] == pair[1]) {
        let hint = "give --current-issuer each issuer from before keywell's, once";
        return Err(Error::usage(format!("{} would be listed twice", pair[0]), hint));
    }
    Ok(api_server::render(distribution, phase, url, old, &more))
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

/// The workload that a snippet is for.
pub struct Workload<'a> {
    pub status: &'a Status,
    pub region: &'a str,
    /// Needed if several would do.
    pub identity: Option<&'a Name>,
    /// Needed if the identity has a pattern or none.
    pub account: Option<&'a ServiceAccount>,
}

impl Workload<'_> {
    pub fn tailscale_operator(&self, manifest: Option<&Manifest>) -> Result<String> {
        let status = self.status;
        let usual = status.outputs.keys().find(|name| name.as_str() == "tailscale-operator");
        let outputs = |name: &Name| Kind::Tailscale.outputs(status, name).into_iter().next();
        let (identity, (connection, TailscaleOutputs { client_id, audience })) =
            choose(status, self.identity.or(usual), Kind::Tailscale.into(), outputs)?;
        let grant = manifest.and_then(|it| it.grant(identity, &connection));
        let grant = grant.and_then(|grant| grant.parse::<TailscaleSettings>().ok());
        let tags: Vec<_> =
            grant.iter().flat_map(|it| &it.settings.tags).flatten().map(String::as_str).collect();
        Ok(workload::tailscale_operator(self.subject(identity), &client_id, &audience, &tags))
    }

    pub fn aws_pod(&self) -> Result<String> {
        let role = |name: &Name| self.role(name);
        let (identity, role) = choose(self.status, self.identity, Kind::Aws.into(), role)?;
        Ok(workload::aws_pod(identity, &self.account(identity)?, &role))
    }

    /// `store` names a ClusterSecretStore to use instead of the identity's own role.
    pub fn external_secrets(
        &self,
        connection: Option<&Name>,
        store: Option<&str>,
    ) -> Result<String> {
        let is_meant = |name: &Name| match connection {
            Some(meant) => meant == name,
            None => Kind::of(self.status, name) != Some(Kind::Aws),
        };
        let copyable = |identity: &Name| {
            let connections = self.status.parameters.get(identity)?.iter();
            let meant: Vec<_> = connections.filter(|(name, _)| is_meant(name)).collect();
            if meant.is_empty() { None } else { Some(meant) }
        };
        let what = connection.map_or("a party other than AWS", Name::as_str);
        let (identity, connections) = choose(self.status, self.identity, what, copyable)?;
        let [(_, fields)] = connections[..] else {
            let names = join(connections.iter().map(|(name, _)| name));
            let hint = format!("pass --connection with one of {names}");
            return Err(Error::usage(format!("{identity} has several connections"), hint));
        };
        // The Tailscale operator's `Tailnet` resource reads `client_id`.
        let parameters =
            fields.iter().map(|(field, name)| (field.replace('-', "_"), name.clone())).collect();
        let store = match store {
            Some(store) => Store::Shared(store),
            None => Store::Own(self.role(identity).ok_or_else(|| {
                let hint = "give it an `aws` block, or name a ClusterSecretStore with --store";
                Error::usage(format!("{identity} has no role to read SSM with"), hint)
            })?),
        };
        Ok(workload::external_secrets(identity, &self.account(identity)?, &store, &parameters))
    }

    fn account(&self, identity: &Name) -> Result<ServiceAccount> {
        let subject = self.subject(identity);
        if let Some(account @ ServiceAccount { namespace, name }) = self.account {
            if subject.is_empty() || pattern::matches(subject, &account.subject()) {
                return Ok(account.clone());
            }
            let message =
                format!("{identity} trusts {subject}, and {namespace}/{name} does not fit");
            return Err(Error::usage(message, "name an account that does, or change the manifest"));
        }
        match ServiceAccount::of_subject(subject) {
            Some(account) if !subject.contains('*') => Ok(account),
            _ => Err(Error::usage(
                format!("{identity} does not name exactly one service account"),
                "pass --service-account NAMESPACE/NAME",
            )),
        }
    }

    fn role(&self, identity: &Name) -> Option<Role<'_>> {
        let (_, outputs) = Kind::Aws.outputs(self.status, identity).into_iter().next()?;
        let AwsOutputs { role_arn, audience } = outputs;
        Some(Role { arn: role_arn, audience, region: self.region })
    }

    fn subject(&self, identity: &Name) -> &str {
        self.status.subjects.get(identity).map_or("", String::as_str)
    }
}

/// The identity that was asked for, or else the only one that has `values` at `party`.
fn choose<'a, T>(
    status: &'a Status,
    asked: Option<&Name>,
    party: &str,
    values: impl Fn(&Name) -> Option<T>,
) -> Result<(&'a Name, T)> {
    let issuer = &status.name;
    if let Some(asked) = asked.filter(|asked| !status.subjects.contains_key(*asked)) {
        let hint = suggest(asked.as_str(), status.subjects.keys())
            .unwrap_or_else(|| "add it to the manifest".into());
        return Err(Error::usage(format!("{issuer} has no identity `{asked}`"), hint));
    }
    let names = status.subjects.keys().filter(|name| asked.is_none_or(|asked| asked == *name));
    let mut fitting: Vec<_> = names.filter_map(|name| Some((name, values(name)?))).collect();
    let lacks = match asked {
        Some(asked) => format!("{issuer} has not registered `{asked}` at {party}"),
        None => format!("{issuer} has no identity at {party}"),
    };
    match fitting.len() {
        1 => Ok(fitting.remove(0)),
        0 if let Some((_, problem)) = unknown_parties(status).next() => Err(problem.into()),
        0 if status.ready => {
            Err(Error::failed(Reason::NotFound, lacks, "add that to the manifest, and apply it"))
        }
        0 => Err(Error::pending(issuer, format!("{lacks} yet"))),
        _ => Err(Error::usage(
            format!("{issuer} has several identities at {party}"),
            format!("pass --identity with one of {}", join(fitting.iter().map(|(name, _)| name))),
        )),
    }
}

fn require_source(status: &Status, sources: &[KeySource], how: &str) -> Result<()> {
    if status.key_source.is_none_or(|source| sources.contains(&source)) {
        return Ok(());
    }
    let message = format!("the tokens of {} are not {how}", status.name);
    Err(Error::usage(message, "this snippet is for an issuer with another `keys.source`"))
}
