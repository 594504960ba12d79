//! A connection, from its flags to its parameter.

use std::path::{Path, PathBuf};

use keywell::base::{Error, Progress, Result};
use keywell::client::Existing;
use keywell_model::keys::{Algorithm, holds_private_material};
use keywell_model::manifest::Grant;
use keywell_model::stack::layout;
use keywell_model::text::{decode, join};
use keywell_model::{Name, Problem, Reason};
use keywell_shared::io::http::check_private_channel;
use keywell_shared::party::{Connection, Kind};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::commands::common::{Context, files, manifests};
use crate::ui::{Ui, good, spans};

const MAX_CONNECTION_BYTES: usize = 8192;

/// The flags of every party.
#[derive(Debug, clap::Args)]
pub(super) struct NameArgs {
    /// A manifest that will use the connection, or a folder of them; may be repeated
    #[arg(long = "file", short, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The connection's name [default: the one in the manifests, or the party's]
    #[arg(long)]
    name: Option<Name>,
    /// Replace the connection although its objects are at another server, where they then stay
    #[arg(long)]
    abandon: bool,
}

/// Those of a party that is reached at an address.
#[derive(Debug, clap::Args)]
pub(super) struct PartyArgs {
    #[command(flatten)]
    name: NameArgs,
    /// A PEM file with the party's CA, if that is a private one
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A signing algorithm that the party accepts, if it does not accept all; may be repeated
    #[arg(long = "algorithm", value_name = "ALG", value_parser = parse_algorithm)]
    algorithms: Vec<Algorithm>,
}

/// What every party's connection has, and what the manifests ask of it.
pub(super) struct Draft<S> {
    party: Kind,
    name: Name,
    algorithms: Option<Vec<Algorithm>>,
    pub ca_pem: Option<String>,
    abandons: bool,
    pub uses: Vec<Grant<S>>,
}

impl PartyArgs {
    pub(super) fn draft<S: DeserializeOwned>(&self, ui: &Ui, party: Kind) -> Result<Draft<S>> {
        let draft = self.name.draft(ui, party)?;
        let algorithms = Some(self.algorithms.clone()).filter(|listed| !listed.is_empty());
        Ok(Draft { algorithms, ca_pem: read_ca(self.ca.as_deref())?, ..draft })
    }
}

impl NameArgs {
    pub(super) fn draft<S: DeserializeOwned>(&self, ui: &Ui, party: Kind) -> Result<Draft<S>> {
        let mut grants = Vec::new();
        for (manifest, _) in manifests::read(ui, &self.files, false)? {
            for (_, grant) in manifest.grants().filter(|(_, grant)| grant.party == party.name()) {
                grants.push((grant.connection().clone(), grant.parse::<S>()?));
            }
        }
        grants.retain(|(name, _)| Kind::built_in(name).is_none());
        let first = grants.first().map(|(name, _)| name);
        let name = self.name.as_ref().or(first).cloned().unwrap_or(party.name());
        let (own, others): (Vec<_>, Vec<_>) = grants.into_iter().partition(|(it, _)| *it == name);
        if let (None, Some((other, _))) = (&self.name, others.first()) {
            let message = format!("the manifests use more than one {party} connection");
            return Err(Error::usage(message, format!("pass --name {name}, or --name {other}")));
        }
        if let Some(owner) = Kind::built_in(&name).map(|kind| kind.to_string().to_uppercase()) {
            let message = format!("the name `{name}` is taken by {owner} itself");
            return Err(Error::usage(message, "pass another --name, such as --name prod"));
        }
        if own.is_empty() && !self.files.is_empty() {
            ui.warn(&format!("no identity in the manifests uses the {party} connection `{name}`"));
        }
        let uses = own.into_iter().map(|(_, grant)| grant).collect();
        Ok(Draft { party, name, algorithms: None, ca_pem: None, abandons: self.abandon, uses })
    }
}

impl<S> Draft<S> {
    pub(super) fn with<'a, C>(&self, settings: &'a C) -> Connection<&'a C> {
        Connection { party: self.party.to_string(), algorithms: self.algorithms.clone(), settings }
    }

    pub(super) async fn store(&self, context: &Context, settings: &impl Serialize) -> Result<()> {
        let (stack, name, connection) = (context.stack().await?, &self.name, self.with(settings));
        let parameter = layout::connection_parameter(&stack.name, name);
        // With --abandon there may be none to replace, if it was deleted with its objects in service.
        if !self.abandons && stack.store(&parameter, &connection, Existing::Keep).await? {
            return announce(context, &parameter);
        }
        let stranded = stack.stranded_by(name, &connection, &context.ui).await?;
        if !stranded.is_empty() {
            let message = format!(
                "{} made objects through `{name}` that this server does not show, and that would go on trusting unseen",
                join(&stranded),
            );
            if !self.abandons {
                let hint = "check the address, or pass another --name; if the old server is gone for good, pass --abandon";
                return Err(Error::failed(Reason::OtherServer, message, hint));
            }
            context.ui.warn(&message);
        }
        put(context, &parameter, &connection).await?;
        for issuer in &stranded {
            context.issuer(issuer).await?.abandon(name).await?;
        }
        announce(context, &parameter)
    }
}

/// Stores a connection that has passed its check.
pub(super) async fn put(
    context: &Context,
    parameter: &str,
    connection: &impl Serialize,
) -> Result<()> {
    let stack = context.stack().await?;
    if !stack.store(parameter, connection, Existing::Keep).await? {
        let answer = context.ui.confirm(&format!("{parameter} exists. Replace it?"));
        answer.map_err(|error| error.about(format_args!("{parameter} exists")))?;
        stack.store(parameter, connection, Existing::Replace).await?;
    }
    Ok(())
}

pub(super) fn announce(context: &Context, parameter: &str) -> Result<()> {
    let text = spans!["The connection ", good("works"), ", and is stored as ", parameter];
    context.ui.show(&json!({"parameter": parameter}), text)
}

pub(super) fn read_ca(path: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = path else {
        return Ok(None);
    };
    let bytes = files::read(path)?;
    check_ca(&files::name(path), &bytes)?;
    Ok(Some(files::decode(path, &bytes)?))
}

pub(super) fn check_ca(name: &str, ca: &[u8]) -> Result<()> {
    if holds_private_material(ca) {
        let message = format!("{name} holds a private key");
        return Err(Error::failed(Reason::PrivateKey, message, "give the CA's certificate alone"));
    }
    if decode(ca).len() > MAX_CONNECTION_BYTES {
        let message = format!("{name} has more than the 8 KB that SSM holds of a connection");
        return Err(Error::failed(
            Reason::LimitExceeded,
            message,
            "give only the server's own CA, as --ca; a public one needs none",
        ));
    }
    Ok(())
}

pub(super) fn parse_url(text: &str) -> Result<String, String> {
    check_private_channel(text).map_err(|Problem { hint, .. }| hint)?;
    Ok(text.trim().trim_end_matches('/').to_owned())
}

fn parse_algorithm(text: &str) -> Result<Algorithm, &'static str> {
    serde_json::from_value(text.to_uppercase().into())
        .map_err(|_| "use RS256, ES256, ES384 or ES512")
}
