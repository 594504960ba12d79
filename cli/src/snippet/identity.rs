//! Which identity a workload's snippet is for, and that identity's values.

use std::collections::BTreeMap;

use keywell_model::manifest::Manifest;
use keywell_model::state::Status;
use keywell_model::text::join;
use keywell_model::{Name, Period, Problem, Reason, pattern};
use keywell_shared::party::Kind;
use keywell_shared::party::aws::AwsOutputs;
use keywell_shared::party::grafana::GrafanaSettings;
use keywell_shared::party::tailscale::{TailscaleOutputs, TailscaleSettings};
use serde::de::DeserializeOwned;
use strum::VariantArray;

use super::Snippet;
use super::variables::has_all_outputs;
use super::workload::{self, Operator, Role, Store};
use crate::base::{Error, Result, ServiceAccount, Wiring, is_in_place, suggest, unknown_parties};

/// What the Tailscale operator's chart calls its service account.
const OPERATOR_ACCOUNT: &str = "operator";
const USUAL_REFRESH: Period = Period::from_secs(600);

/// The workload that a snippet is for.
pub struct Workload<'a> {
    pub status: &'a Status,
    /// `None` if the last upload was refused.
    pub manifest: Option<&'a Manifest>,
    pub region: &'a str,
    /// Needed if several would do.
    pub identity: Option<&'a Name>,
    /// Needed if the identity has a pattern or none.
    pub account: Option<&'a ServiceAccount>,
    /// Needed if the identity has several to one party.
    pub connections: &'a [Name],
}

impl Workload<'_> {
    pub fn tailscale_operator(&self) -> Result<Snippet> {
        let status = self.status;
        let usual = status.outputs.keys().find(|name| name.as_str() == "tailscale-operator");
        let (identity, (connection, TailscaleOutputs { client_id, audience })) =
            self.only_at(Kind::Tailscale, self.identity.or(usual))?;
        // The chart's own tags would be used in the place of those that are left out.
        let settings: TailscaleSettings = self.settings(identity, &connection)?;
        let tags = settings.tags.unwrap_or_default();
        let owned = settings.tag_owners.iter();
        let owned =
            owned.filter(|(tag, owners)| !tags.contains(*tag) && !owners.is_disjoint(&tags));
        let proxy_tags = Vec::from_iter(owned.map(|(tag, _)| tag.as_str()));

        let subject = status.subjects.get(identity).map_or("", String::as_str);
        let account = self.account(identity).ok().or(ServiceAccount::of_subject(subject));
        let namespace = account.map(|it| it.namespace).filter(|it| it.parse::<Name>().is_ok());
        let operator = Operator {
            namespace: namespace.as_deref(),
            client_id: &client_id,
            audience: &audience,
            tags: &tags,
            proxy_tags: &proxy_tags,
        };
        let warnings =
            doubts(&operator, subject).into_iter().map(|it| it.about(identity)).collect();
        Ok(Snippet { text: workload::tailscale_operator(&operator), warnings })
    }

    pub fn aws_pod(&self) -> Result<String> {
        let (identity, (_, outputs)) = self.only_at(Kind::Aws, self.identity)?;
        Ok(workload::aws_pod(identity, &self.account(identity)?, &self.role_of(outputs)))
    }

    pub fn service_account(&self) -> Result<String> {
        let has_one = |identity: &Name| {
            let connections = self.status.parameters.get(identity)?.keys();
            connections.filter_map(|it| Kind::of(self.status, it)).find_map(Wiring::of)
        };
        let (identity, _) = choose(self.status, self.identity, "a cloud", has_one)?;
        // One that is left out would be taken off the account by `kubectl apply`.
        if !has_all_outputs(self.status, identity) {
            return Err(Error::pending(
                &self.status.name,
                format!("{identity} is not registered everywhere yet"),
            ));
        }
        let mut annotations = BTreeMap::new();
        for &kind in Kind::VARIANTS {
            if let Some(wiring) = Wiring::of(kind)
                && let Some((_, outputs)) = self.at(kind, identity)?
            {
                annotations.extend(
                    wiring.annotate(&outputs).into_iter().map(|(name, it)| (name, it.to_owned())),
                );
            }
        }
        Ok(workload::service_account(&self.account(identity)?, &annotations))
    }

    /// `store` names a ClusterSecretStore to use instead of the identity's own role.
    pub fn external_secrets(&self, store: Option<&str>) -> Result<String> {
        let is_meant = |name: &Name| match self.connections {
            [] => Kind::of(self.status, name) != Some(Kind::Aws),
            meant => meant.contains(name),
        };
        let copyable = |identity: &Name| {
            let connections = self.status.parameters.get(identity)?.iter();
            let meant: Vec<_> = connections.filter(|(name, _)| is_meant(name)).collect();
            if meant.is_empty() { None } else { Some(meant) }
        };
        let what = self.connections.first().map_or("a party other than AWS", Name::as_str);
        let (identity, connections) = choose(self.status, self.identity, what, copyable)?;
        let [(connection, fields)] = connections[..] else {
            let names = join(connections.iter().map(|(name, _)| name));
            let hint = format!("pass --connection with one of {names}");
            return Err(Error::usage(format!("{identity} has several connections"), hint));
        };
        // The Tailscale operator's `Tailnet` resource reads `client_id`.
        let parameters =
            fields.iter().map(|(field, name)| (field.replace('-', "_"), name.clone())).collect();
        let store = match store {
            Some(store) => Store::Shared(store),
            None => Store::Own(self.role_in_stack(identity).ok_or_else(|| {
                let hint = "give it a role in the stack's account with an `aws` block, or name a ClusterSecretStore with --store";
                Error::usage(format!("{identity} has no role to read SSM with"), hint)
            })?),
        };
        let mut refresh = USUAL_REFRESH;
        if Kind::of(self.status, connection) == Some(Kind::Grafana) {
            // A replaced token works for half of `rotateEvery`. One refresh in that time may fail.
            let settings: GrafanaSettings = self.settings(identity, connection)?;
            refresh = refresh.min(Period::from_secs((settings.rotate_every.as_secs() / 5).max(1)));
        }
        Ok(workload::external_secrets(
            identity,
            &self.account(identity)?,
            &store,
            &parameters,
            refresh,
        ))
    }

    pub(super) fn settings<S: DeserializeOwned>(
        &self,
        identity: &Name,
        connection: &Name,
    ) -> Result<S> {
        let issuer = &self.status.name;
        let grant = self.manifest.and_then(|it| it.grant(identity, connection));
        let message = format!(
            "the uploaded manifest of {issuer} is not the one in force, and these values depend on it"
        );
        Ok(grant.ok_or(Error::pending(issuer, message))?.parse()?.settings)
    }

    pub(super) fn account(&self, identity: &Name) -> Result<ServiceAccount> {
        let subjects = self.status.subjects_of(identity);
        if let Some(account @ ServiceAccount { namespace, name }) = self.account {
            if subjects.is_empty() || pattern::any_matches(subjects, &account.subject()) {
                return Ok(account.clone());
            }
            let message = format!(
                "{identity} trusts {}, and {namespace}/{name} does not fit",
                join(subjects)
            );
            return Err(Error::usage(message, "name an account that does, or change the manifest"));
        }
        match subjects {
            [only]
                if !only.contains('*')
                    && let Some(account) = ServiceAccount::of_subject(only) =>
            {
                Ok(account)
            }
            _ => Err(Error::usage(
                format!("{identity} does not name exactly one service account"),
                "pass --service-account NAMESPACE/NAME",
            )),
        }
    }

    pub(super) fn role(&self, identity: &Name) -> Result<Option<Role<'_>>> {
        Ok(self.at(Kind::Aws, identity)?.map(|(_, outputs)| self.role_of(outputs)))
    }

    /// A role of another account cannot read the stack's parameters.
    fn role_in_stack(&self, identity: &Name) -> Option<Role<'_>> {
        let mut all = Kind::Aws.outputs(self.status, identity).into_iter();
        all.find(|(connection, _)| Kind::built_in(connection).is_some())
            .map(|(_, it)| self.role_of(it))
    }

    pub(super) fn role_of(&self, AwsOutputs { role_arn, audience }: AwsOutputs) -> Role<'_> {
        Role { arn: role_arn, audience, region: self.region }
    }

    /// The identity that was asked for, or else the only one at `party`, with its outputs there.
    pub(super) fn only_at<O: DeserializeOwned>(
        &self,
        party: Kind,
        asked: Option<&Name>,
    ) -> Result<(&Name, (Name, O))> {
        let (identity, found) =
            choose(self.status, asked, party.into(), |it| self.at(party, it).transpose())?;
        Ok((identity, found?))
    }

    /// An identity's outputs at the one connection to `party` that is meant. To guess among several
    /// could set a workload up for the wrong account.
    pub(super) fn at<O: DeserializeOwned>(
        &self,
        party: Kind,
        identity: &Name,
    ) -> Result<Option<(Name, O)>> {
        let known = || self.status.parties.keys();
        if let Some(typo) = self.connections.iter().find(|&it| known().all(|known| known != it)) {
            let hint = suggest(typo.as_str(), known()).unwrap_or("leave out --connection".into());
            return Err(Error::usage(
                format!("{} has no connection `{typo}`", self.status.name),
                hint,
            ));
        }
        let named = self.connections.iter().filter(|it| Kind::of(self.status, it) == Some(party));
        let named = Vec::from_iter(named);
        let mut all = party.outputs(self.status, identity);
        all.retain(|(connection, _)| named.is_empty() || named.contains(&connection));
        if all.len() > 1 {
            let hint =
                format!("pass --connection with one of {}", join(all.iter().map(|(name, _)| name)));
            return Err(Error::usage(
                format!("{identity} has several connections to {party}"),
                hint,
            ));
        }
        Ok(all.pop())
    }
}

/// Where the chart's defaults do not fit an identity that trusts `subject`.
fn doubts(operator: &Operator, subject: &str) -> Vec<Problem> {
    let mut doubts = Vec::new();
    let namespace = operator.namespace.unwrap_or("*");
    if !pattern::matches(subject, &ServiceAccount::new(namespace, OPERATOR_ACCOUNT).subject()) {
        let message =
            format!("it trusts {subject}, and the chart calls its account `{OPERATOR_ACCOUNT}`");
        let hint =
            format!("write `serviceAccount: {namespace}/{OPERATOR_ACCOUNT}` in the manifest");
        doubts.push(Problem::new(Reason::InvalidManifest, message, hint));
    }
    if operator.proxy_tags.is_empty() {
        let message = "its tags own no other in `tagOwners`, so proxies get the chart's tag:k8s";
        let hint = "add the proxies' tag to `tagOwners`, with the operator's tag as its owner";
        doubts.push(Problem::new(Reason::InvalidManifest, message, hint));
    }
    doubts
}

/// The identity that was asked for, or else the only one that has `values` at `party`.
pub(super) fn choose<'a, T>(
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
        0 if is_in_place(status) => {
            Err(Error::failed(Reason::NotFound, lacks, "add that to the manifest, and apply it"))
        }
        0 => Err(Error::pending(issuer, format!("{lacks} yet"))),
        _ => Err(Error::usage(
            format!("{issuer} has several identities at {party}"),
            format!("pass --identity with one of {}", join(fitting.iter().map(|(name, _)| name))),
        )),
    }
}
