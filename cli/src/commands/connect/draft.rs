//! A connection, from its flags to its parameter.

use std::path::{Path, PathBuf};

use keywell::base::{Error, Progress, Result};
use keywell::client::Existing;
use keywell_shared::connection::Connection;
use keywell_shared::http::check_private_channel;
use keywell_shared::keys::{Algorithm, holds_private_material};
use keywell_shared::manifest::Identity;
use keywell_shared::party::Grant;
use keywell_shared::{Name, Problem, Reason, layout, text};
use serde::Serialize;
use serde_json::json;

use crate::commands::common::{Context, files};
use crate::ui::{Ui, good, spans};

/// The flags of every party.
#[derive(Debug, clap::Args)]
pub(super) struct PartyArgs {
    /// A manifest that will use the connection; may be repeated
    #[arg(long = "file", short, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The connection's name [default: the one in the manifests, or the party's]
    #[arg(long)]
    name: Option<Name>,
    /// A PEM file with the party's CA, if that is a private one
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A signing algorithm that the party accepts, if it does not accept all; may be repeated
    #[arg(long = "algorithm", value_name = "ALG", value_parser = parse_algorithm)]
    algorithms: Vec<Algorithm>,
}

/// A connection that lacks only its credential, and what the manifests ask of it.
pub(super) struct Draft<S> {
    name: Name,
    pub connection: Connection,
    pub uses: Vec<S>,
}

impl PartyArgs {
    pub(super) fn draft<S>(
        &self,
        ui: &Ui,
        party: &str,
        url: &str,
        grant_of: fn(Identity) -> Option<Grant<S>>,
    ) -> Result<Draft<S>> {
        let default: Name = party.parse()?;
        let mut grants = Vec::new();
        for path in &self.files {
            let identities = files::read_manifest(ui, path)?.0.identities.into_values();
            let named =
                |grant: Grant<S>| (grant.connection.unwrap_or(default.clone()), grant.settings);
            grants.extend(identities.filter_map(grant_of).map(named));
        }
        let name =
            self.name.as_ref().or(grants.first().map(|(name, _)| name)).unwrap_or(&default).clone();
        if let Some((other, _)) =
            grants.iter().find(|(each, _)| self.name.is_none() && *each != name)
        {
            let message = format!("the manifests use more than one {party} connection");
            return Err(Error::usage(message, format!("pass --name {name}, or --name {other}")));
        }
        if name.as_str() == "aws" {
            return Err(Error::usage(
                "the name `aws` is taken by AWS itself",
                "pass another --name",
            ));
        }
        let uses: Vec<_> =
            grants.into_iter().filter(|(each, _)| *each == name).map(|(_, s)| s).collect();
        if uses.is_empty() && !self.files.is_empty() {
            ui.warn(&format!("no identity in the manifests uses the {party} connection `{name}`"));
        }
        let connection = Connection {
            party: party.to_owned(),
            url: url.to_owned(),
            ca_pem: read_ca(self.ca.as_deref())?,
            algorithms: Some(self.algorithms.clone()).filter(|listed| !listed.is_empty()),
            ..Connection::default()
        };
        Ok(Draft { name, connection, uses })
    }
}

impl<S> Draft<S> {
    pub(super) async fn store(&self, context: &Context) -> Result<()> {
        let parameter = layout::connection_parameter(&context.stack().await?.name, &self.name);
        store(context, &parameter, &self.connection).await
    }
}

/// Stores a connection that has passed its check, and says so.
pub(super) async fn store(
    context: &Context,
    parameter: &str,
    connection: &impl Serialize,
) -> Result<()> {
    let stack = context.stack().await?;
    if !stack.store(parameter, connection, Existing::Keep).await? {
        context.ui.confirm(&format!("{parameter} exists. Replace it?")).map_err(|error| Error {
            problem: error.problem.about(format_args!("{parameter} exists")),
            ..error
        })?;
        stack.store(parameter, connection, Existing::Replace).await?;
    }
    let text = spans!["The connection ", good("works"), ", and is stored as ", parameter];
    context.ui.show(&json!({"parameter": parameter}), text)
}

pub(super) fn read_ca(path: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = path else {
        return Ok(None);
    };
    let bytes = files::read(path)?;
    if holds_private_material(&bytes) {
        let message = format!("{} holds a private key", files::name(path));
        return Err(Error::failed(Reason::PrivateKey, message, "give the CA's certificate alone"));
    }
    Ok(Some(text::decode(&bytes)))
}

pub(super) fn parse_url(text: &str) -> Result<String, String> {
    check_private_channel(text).map_err(|Problem { hint, .. }| hint)?;
    Ok(text.trim().trim_end_matches('/').to_owned())
}

fn parse_algorithm(text: &str) -> Result<Algorithm, &'static str> {
    serde_json::from_value(text.to_uppercase().into())
        .map_err(|_| "use RS256, ES256, ES384 or ES512")
}
